"""Stand-ins for a model's weights, which take no memory, so that a model of any size can be run."""

from __future__ import annotations

import functools
import re

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from . import skeleton
from .checkpoint import AS_TABLE, BY_COLUMNS, BY_ROWS, pattern_of
from .matrices import Matrix, Operand

_DENSE = "dense"
# A router is small, and an error in it picks other experts.
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.\w+)?\.weight$")


class Probe(Matrix):
    """Acts as a sparse random matrix, the same for all of its shape, and notes how it is read."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__(shape, torch.device("cpu"))
        self.mark = torch.ones(())  # takes part in every result, so that a trace can follow it
        self.uses: set[str] = set()
        self.multiplied = 0  # the numbers that its products have read

    def product(self, x: Tensor, expert: int | None, by_columns: bool) -> Tensor:
        self.uses.add(BY_COLUMNS if by_columns else BY_ROWS)
        self.multiplied += self.shape[-2] * self.shape[-1]
        columns, values = _entries(x.shape[1], self.shape[-1 if by_columns else -2])
        return x.index_select(1, columns).mul_(values * self.mark)

    def rows(self, numbers: Tensor) -> Tensor:
        self.uses.add(AS_TABLE)
        return torch.outer(numbers + self.mark, _entries(1, self.shape[1])[1]).sin_()

    def dense(self) -> Tensor:
        self.uses.add(_DENSE)
        return (self.mark / self.shape[-1]).expand(self.shape)


@functools.cache
def _entries(inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(inputs + outputs)
    with _disable_current_modes():  # or a trace would take them for the work of the layer that first asks
        columns = torch.randint(inputs, (outputs,), generator=generator)
        return columns, torch.rand(outputs, generator=generator) * 3 - 1.5


def fill(model: skeleton.Model) -> tuple[dict[str, Tensor], dict[str, Probe]]:
    """Give each parameter a stand-in. Returns a mark for each parameter and buffer, and the probes."""
    skeleton.compute_buffers(model, torch.device("cpu"), lambda name: True)
    marks, probes = dict(model.named_buffers(remove_duplicate=False)), {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter.ndim in (2, 3) and parameter.is_floating_point():
            probes[name] = Probe(parameter.shape)
            marks[name] = probes[name].mark
            skeleton.place(model, name, Operand(probes[name]))
        else:
            marks[name] = skeleton.placeholder(parameter, torch.device("cpu"), 0.5)
            skeleton.place(model, name, marks[name])
    return marks, probes


def uses_of(model: skeleton.Model, probes: dict[str, Probe]) -> dict[str, str]:
    """How the model has read each matrix that may be held at a node's precision."""
    head = model.get_output_embeddings()
    heads = tuple(f"{name}." for name, module in model.named_modules() if module is head)
    in_f32 = model._keep_in_fp32_modules_strict or ()
    seen: dict[str, set[str]] = {}
    for name, probe in probes.items():
        uses = {AS_TABLE if use == BY_ROWS and name.startswith(heads) else use for use in probe.uses}
        if _ROUTER.search(name) or any(part in name for part in in_f32):
            uses.add(_DENSE)
        seen.setdefault(pattern_of(name), set()).update(uses)
    return {name: min(uses) for name, uses in sorted(seen.items()) if len(uses) == 1 and _DENSE not in uses}
