"""Matches a checkpoint's tensors to a model's parameters, by transformers' own conversion mapping."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from flodl_modules.module_utils.model.logical import Logical

from .skeleton import Model

# How a model reads a matrix: as [outputs, inputs], as [inputs, outputs], or as an embedding or a head.
BY_ROWS, BY_COLUMNS, AS_TABLE = "rows", "columns", "table"


def pattern_of(name: str) -> str:
    """The name with # for each number, so the same in every layer."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name)


@dataclass
class Source:
    """The checkpoint's tensors that make the parameter `target`, and any that are split off with it."""

    target: str
    converter: Any  # a WeightConverter, or None for one tensor that is at most renamed
    inputs: dict[str, list[str]] = field(default_factory=dict)  # by the converter's pattern, in order

    @property
    def names(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    def convert(self, model: Model, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters that these tensors make."""
        if self.converter is None:
            return {self.target: tensors[self.names[0]]}
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.inputs.items():
            for name in names:
                converter.add_tensor(self.target, name, pattern, tensors[name])
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}

    def as_stored(
        self, tensors: Mapping[str, Logical], shape: tuple[int, ...], use: str | None
    ) -> list[list[str]] | None:
        """Where a matrix's stored tensors can be multiplied as they are: for each expert, its runs of rows.

        Their values and their size are then kept. One tensor may hold all experts.
        """
        first = tensors[self.names[0]]
        if use is None or (use == BY_COLUMNS) != bool(first.encoding and first.encoding.is_transposed):
            return None
        steps = [(type(one), getattr(one, "dim", None)) for one in getattr(self.converter, "operations", ())]
        if not steps or (
            steps == [(loading.Transpose, None)] and first.shape == shape and self._may_keep_order()
        ):
            return [self.names[:1]]
        inputs = [self.inputs[one] for one in self.converter.source_patterns if one in self.inputs]
        stacked = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
        if len(first.shape) == 2 and steps in (stacked[:1], stacked):
            return list(map(list, zip(*inputs, strict=True)))
        if len(first.shape) == 2 and steps == [(loading.Concatenate, 0)]:
            return [[name for names in inputs for name in names]]
        return None

    def _may_keep_order(self) -> bool:
        """Whether its one step transposes only a tensor that does not have the parameter's shape yet."""
        return bool(self.converter.operations[0].check_dims)


def match_tensors(model: Model, names: Iterable[str]) -> tuple[list[Source], dict[str, str]]:
    """Match tensors as `from_pretrained` would. Also gives the model's name for each that has no place."""
    mapping, prefix, places = get_model_conversion_mapping(model), model.base_model_prefix, model.state_dict()
    renamings = [one for one in mapping if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in mapping if isinstance(one, loading.WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    sources: dict[str, Source] = {}
    unplaced = {}
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, places)
        if target not in places and name in places:
            target, pattern = name, None
        if target in places:
            source = sources.setdefault(target, Source(target, by_pattern[pattern] if pattern else None))
            if source.converter or not source.inputs:
                source.inputs.setdefault(pattern or name, []).append(name)
        else:
            unplaced[name] = target
    return list(sources.values()), unplaced


def ties_of(model: Model, stored: Iterable[str]) -> dict[str, str]:
    """For each parameter that is not `stored` and is tied to one that is, that one.

    transformers uses a stored head whatever the config says, unless it equals the embedding. So do we.
    """
    groups: dict[str, list[str]] = {}
    for name, origin in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        groups.setdefault(origin, [origin]).append(name)
    stored = set(stored)
    return {
        name: origin
        for names in groups.values()
        if (origin := next(filter(stored.__contains__, names), None))
        for name in names
        if name not in stored
    }
