"""Checks a checkpoint's headers against its model, and groups its tensors into units by who reads them."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.model.description import Names, Unit
from flodl_modules.module_utils.model.logical import Logical
from flodl_modules.module_utils.model.sizes import Size
from flodl_modules.module_utils.model.tensors import ITEM_BYTES, require_tensors

from .checkpoint import BY_COLUMNS, Source, match_tensors, pattern_of, ties_of
from .load import role_of
from .skeleton import Model

Shape = tuple[int, ...]


class Checkpoint:
    """What a checkpoint gives a model. Make it while the model's parameters are still on the meta device."""

    def __init__(self, model: Model, tensors: Mapping[str, Logical]) -> None:
        self.tensors, self._places = tensors, model.state_dict()
        sources, self.unplaced = match_tensors(model, tensors)
        self._sources = {source.target: source for source in sources}
        self._parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        known: dict[object, Shape] = {}
        self._made = {name: self._shapes(model, source, known) for name, source in self._sources.items()}
        self._owners = {name: target for target, made in self._made.items() for name in made}
        self._ties = ties_of(model, self._owners)
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        self._ends = {
            self._ties.get(f"{name}.weight", f"{name}.weight"): unit
            for unit, end in (("head", ends[1]), ("embed", ends[0]))
            for name, module in model.named_modules()
            if module is end
        }

    def _shapes(self, model: Model, source: Source, known: dict[object, Shape]) -> dict[str, Shape]:
        """Of the parameters that a source makes. Layers are alike, and stacking their experts takes long."""
        shapes = {name: self.tensors[name].shape for name in source.names}
        key = pattern_of(source.target), *shapes.values()
        if key in known:
            return {source.target: known[key]}
        try:
            made = source.convert(
                model, {name: torch.empty(one, device="meta") for name, one in shapes.items()}
            )
        except Exception as error:  # torch and transformers raise several kinds
            cause = f"The checkpoint's tensors for {source.target} do not fit each other: {error}"[:400]
            fix = "Use a whole checkpoint with the config.json that it was saved with."
            raise refuse("tensor-shape", cause, fix, permanent=True) from None
        if list(made) == [source.target]:
            known[key] = tuple(made[source.target].shape)
        return {name: tuple(one.shape) for name, one in made.items() if name in self._places}

    def __contains__(self, name: str) -> bool:
        return name in self._owners or name in self._ties

    def require(self, names: Iterable[str]) -> None:
        """Refuse unless it has these parameters. transformers would make up those that are missing."""
        wanted, found = {}, {}
        for name in sorted(name for name in names if name in self._parameters or name in self):
            wanted[name], origin = tuple(self._places[name].shape), self._ties.get(name, name)
            if origin in self._owners:
                target = self._owners[origin]
                kind = self.tensors[self._sources[target].names[0]].dtype
                is_read = kind in ITEM_BYTES and not self._places[name].is_floating_point()
                found[name] = "F32" if is_read else kind, self._made[target][origin]
        require_tensors(wanted, found)

    def units(
        self, needs: Sequence[set[str]], uses: Mapping[str, str]
    ) -> tuple[dict[str, Unit], list[tuple[str, ...]]]:
        """The units, and those that each layer needs, from the parameters that each needs."""
        readers: dict[str, set[int]] = collections.defaultdict(set)
        for index, names in enumerate(needs):
            for name in filter(self.__contains__, names):
                readers[self._owners[self._ties.get(name, name)]].add(index)
        members: dict[str, list[Source]] = {f"layer-{index}": [] for index in range(len(needs))}
        layers = [{unit: None} for unit in members]
        shared: dict[tuple[int, ...], str] = {}
        for source in filter(lambda one: one.target in readers, self._sources.values()):
            indexes = tuple(sorted(readers[source.target]))
            unit = self._ends.get(source.target) or f"layer-{indexes[0]}"
            if indexes[1:] and source.target not in self._ends:
                unit = shared.setdefault(indexes, f"shared-{len(shared)}")
            members.setdefault(unit, []).append(source)
            for index in indexes:
                layers[index][unit] = None
        order = dict.fromkeys(unit for layer in layers for unit in layer)
        return {unit: self._unit(unit, members[unit], uses) for unit in order}, list(map(tuple, layers))

    def _unit(self, unit: str, sources: Sequence[Source], uses: Mapping[str, str]) -> Unit:
        sizes: collections.Counter[Size] = collections.Counter()
        loading = 0
        for source in sources:
            use, tensors = uses.get(pattern_of(source.target)), [self.tensors[name] for name in source.names]
            if source.as_stored(self.tensors, self._made[source.target][source.target], use):
                sizes.update(
                    Size(role_of(use), one.dtype, one.shape, one.bits, one.kept_bytes) for one in tensors
                )
                loading = max(loading, *(4 * math.prod(one.shape[-2:]) * bool(one.lora) for one in tensors))
                continue
            kind = "F32" if any(one.bits or one.lora for one in tensors) else tensors[0].dtype
            copies = 3 if source.converter or tensors[0].bits or tensors[0].lora else 1
            loading = max(loading, copies * ITEM_BYTES[kind] * sum(math.prod(one.shape) for one in tensors))
            for name, shape in self._made[source.target].items():
                use = uses.get(pattern_of(name))
                if use is None:
                    shape = (math.prod(shape) * max(4, self._places[name].itemsize) // 4,)
                elif use == BY_COLUMNS:
                    shape = (*shape[:-2], shape[-1], shape[-2])
                sizes[Size(role_of(use), kind, shape, 0, 0)] += 1
        shapes = {name: self.tensors[name].shape for source in sources for name in source.names}
        counted = sorted(size._replace(copies=count) for size, count in sizes.items())
        return Unit(_patterns(shapes, unit.rpartition("-")[2]), tuple(counted), loading)


def _patterns(shapes: Mapping[str, Shape], number: str) -> tuple[Names, ...]:
    """The names, with one entry for all experts' tensors of a kind."""
    groups: dict[tuple[str, Shape], list[str]] = {}
    for name, shape in shapes.items():
        name = re.sub(rf"(?<![^.]){number}(?=\.)", "#", name, count=1) if number.isdigit() else name
        groups.setdefault((re.sub(r"\.\d+\.", ".*.", name, count=1), shape), []).append(name)
    found = []
    for (pattern, shape), names in groups.items():
        if set(names) == {pattern.replace("*", str(index)) for index in range(len(names))}:
            found.append(Names(pattern, len(names), shape))
        else:
            found += [Names(name, 1, shape) for name in names]
    return tuple(found)
