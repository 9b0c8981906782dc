"""Reads some layers' weights into a model of transformers, at a node's precision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import transformers
from torch import Tensor

from flodl_modules.module_utils.model.description import (
    MATRIX,
    PLAIN_TENSOR,
    TABLE,
    Description,
    precision_for,
)
from flodl_modules.module_utils.model.logical import FLOAT_TYPES, Logical
from flodl_modules.module_utils.model.precision import STORED, Precision
from flodl_modules.module_utils.model.tensors import require_tensors

from ..backends import Backend
from ..formats.compose import rounded
from ..formats.decode import read
from ..formats.quantized import Quantized, Weight, widened
from ..stored import StoredTensor
from ..weights import Progress, load_tensors
from . import batching, encoder, skeleton
from .checkpoint import AS_TABLE, BY_COLUMNS, Source, match_tensors, pattern_of, ties_of
from .matrices import Absent, Matrix, Operand
from .slices import Slices
from .stage import GenericStage

Pulse = Callable[[], None]  # says that loading goes on
_ROUNDED_ROWS = 64
_CPU = torch.device("cpu")


def role_of(use: str | None) -> str:
    return PLAIN_TENSOR if use is None else TABLE if use == AS_TABLE else MATRIX


class Held(Matrix):
    """A loaded matrix. `experts` has, for each expert or for the whole, runs of [outputs, inputs]."""

    def __init__(
        self, shape: torch.Size, experts: Sequence[Sequence[Weight]], by_columns: bool, backend: Backend
    ) -> None:
        super().__init__(shape, backend.device)
        self._experts = experts
        self._by_columns, self._backend = by_columns, backend
        self._products = [functools.partial(_times, backend, runs) for runs in self._experts]

    def product(self, x: Tensor, expert: int | None, by_columns: bool) -> Tensor:
        if by_columns != self._by_columns:
            return x @ self._wide(expert or 0)
        return batching.product(self._products[expert or 0], x, expert)

    def rows(self, numbers: Tensor) -> Tensor:
        if not 0 <= numbers.min() <= numbers.max() < self.shape[0]:
            raise IndexError("a token is outside the vocabulary")
        found = torch.empty(len(numbers), self.shape[1], device=self.device)
        for run in self._experts[0]:
            if (inside := (numbers >= 0) & (numbers < run.shape[0])).any():
                found[inside] = self._backend.rows(run, numbers[inside].tolist())
            numbers = numbers - run.shape[0]
        return found

    def dense(self) -> Tensor:
        whole = torch.stack(list(map(self._wide, range(len(self._experts)))))
        return (whole.mT if self._by_columns else whole).reshape(self.shape)

    def _wide(self, expert: int) -> Tensor:
        return torch.cat(list(map(widened, self._experts[expert])))


def _times(backend: Backend, runs: Sequence[Weight], x: Tensor) -> Tensor:
    """x times the runs. A GPU multiplies in its weights' 16 bits, as widening them takes longer."""
    parts = [
        backend.linear(x.to(one.dtype) if isinstance(one, Tensor) and not x.is_cpu else x, one)
        for one in runs
    ]
    return (torch.cat(parts, -1) if parts[1:] else parts[0]).to(x.dtype)


def load_stage(
    arch: Description,
    layers: tuple[int, int],
    found: Mapping[str, StoredTensor],
    precision: Precision,
    backend: Backend,
    progress: Progress,
) -> GenericStage:
    transformers.logging.set_verbosity_error()
    wanted = {name: shape for unit in arch.stage_units(*layers) for name, shape in arch.tensors[unit].items()}
    require_tensors(wanted, {name: ("F32", one.shape) for name, one in found.items()})  # of any type
    config = skeleton.read_config(arch.config)
    model = skeleton.build_encoder(config) if arch.embedding else skeleton.build(config, arch.has_towers)
    if arch.embedding and backend.device != _CPU:
        encoder.repeat_grouped_keys()
    places, own = model.state_dict(), tuple(f"{arch.stack}.{index}." for index in range(*layers))
    sources, reader = match_tensors(model, wanted)[0], _Reader(arch, model, found, precision, backend)
    skeleton.compute_buffers(
        model, backend.device, lambda name: name.startswith(own) or not name.startswith(arch.stack + ".")
    )
    values: dict[str, object] = {}
    total = arch.weight_bytes(*layers, precision)
    for index, source in enumerate(sources):
        values |= reader.read(
            source, places, functools.partial(progress, total * index // len(sources), total)
        )
    values |= {name: values[origin] for name, origin in ties_of(model, values).items()}
    for name in set(arch.outer) - set(values):
        is_matrix = pattern_of(name) in arch.uses
        absent = Absent(places[name].shape, backend.device)
        values[name] = Operand(absent) if is_matrix else skeleton.placeholder(places[name], backend.device, 1)
    for name, value in values.items():
        skeleton.place(model, name, value)
    progress(total, total)
    slices = Slices(model, arch.stack, [layer.outputs for layer in arch.layer_list])
    stage = GenericStage(arch, layers, precision, backend.device, model, slices)
    stage.kernel = f"transformers on {backend.name}"
    return stage


class _Reader:
    def __init__(
        self,
        arch: Description,
        model: skeleton.Model,
        found: Mapping[str, StoredTensor],
        precision: Precision,
        backend: Backend,
    ) -> None:
        self._uses, self._model, self._found = arch.uses, model, found
        self._precision, self._backend = precision, backend
        self._logical = {
            name: one.logical or Logical(one.dtype, one.shape, name) for name, one in found.items()
        }

    def read(self, source: Source, places: Mapping[str, Tensor], pulse: Pulse) -> dict[str, object]:
        """The parameters that a source makes."""
        shape, use = places[source.target].shape, self._uses.get(pattern_of(source.target))
        if names := source.as_stored(self._logical, tuple(shape), use):
            held = precision_for(role_of(use), self._precision)
            loaded = self._load(source.names, held, self._backend.device, pulse)
            experts = [[loaded[name] for name in runs] for runs in names]
            if len(self._found[names[0][0]].shape) == 3:
                experts = [[one] for one in _unstacked(experts[0][0], shape[0])]
            return {source.target: self._operand(shape, experts, use)}
        made = source.convert(self._model, {name: self._whole(name, pulse) for name in source.names})
        return {name: self._held(name, tensor, places[name], pulse) for name, tensor in made.items()}

    def _load(
        self, names: list[str], held: Precision, device: torch.device, pulse: Pulse
    ) -> dict[str, Weight]:
        return load_tensors(
            self._found, {name: self._found[name].shape for name in names}, held, device, lambda *_: pulse()
        )

    def _whole(self, name: str, pulse: Pulse) -> Tensor:
        """A tensor with its exact values, in the model's shape."""
        stored, encoding = self._found[name], self._logical[name].encoding
        if not stored.logical:
            return read(stored)
        assert stored.dtype in FLOAT_TYPES
        wide = widened(self._load([name], STORED, _CPU, pulse)[name])
        if encoding and encoding.is_transposed:
            return wide.reshape(encoding.shape).mT
        return wide.reshape(stored.shape)

    def _held(self, name: str, tensor: Tensor, place: Tensor, pulse: Pulse) -> object:
        use, device = self._uses.get(pattern_of(name)), self._backend.device
        if use is None:
            return tensor.to(device, place.dtype)
        kind = {torch.float16: "F16", torch.bfloat16: "BF16"}.get(tensor.dtype, "F32")
        held = precision_for(role_of(use), self._precision).for_type(kind, tensor.shape)
        experts = []
        stack = tensor if tensor.ndim == 3 else tensor[None]
        for matrix in stack.mT if use == BY_COLUMNS else stack:
            shape = len(matrix), matrix.shape[1]
            experts.append([rounded(name, functools.partial(_runs, matrix), shape, held, device)])
            pulse()
        return self._operand(place.shape, experts, use)

    def _operand(self, shape: torch.Size, experts: list[list[Weight]], use: str | None) -> Operand:
        held = [[self._backend.hold_alone(one, self._precision) for one in runs] for runs in experts]
        return Operand(Held(shape, held, use == BY_COLUMNS, self._backend))


def _runs(matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for top in range(0, len(matrix), _ROUNDED_ROWS):
        rows = slice(top, min(top + _ROUNDED_ROWS, len(matrix)))
        yield rows, matrix[rows].float()


def _unstacked(stack: Weight, count: int) -> list[Weight]:
    """Each expert's matrix, from a stack or from one tall matrix."""
    if isinstance(stack, Quantized):
        rows = stack.shape[0] // count
        return [stack.part(range(top, top + rows)) for top in range(0, stack.shape[0], rows)]
    return list(stack.view(count, -1, stack.shape[-1]))
