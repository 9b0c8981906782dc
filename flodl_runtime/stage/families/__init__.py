"""Model families: what a stage computes. To add one, write its module and list it in `FAMILIES`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from flodl_modules.module_utils.model.architecture import CLASSES, Architecture
from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.precision import Precision

from ..backends import Backend
from ..layers import Stage
from ..stored import StoredTensor
from ..weights import Progress
from .generic import Generic
from .llama import Llama


class ModelFamily(Protocol):
    """Its units and their sizes come from `module_utils.model`, which the planner reads too."""

    def load(
        self,
        arch: Architecture,
        layers: tuple[int, int],
        found: Mapping[str, StoredTensor],
        precision: Precision,
        backend: Backend,
        progress: Progress,
    ) -> Stage:
        """The forward pass and the cache of these layers, from the tensors that their files hold."""


# By `Architecture.family`.
FAMILIES: dict[str, ModelFamily] = {**dict.fromkeys(CLASSES, Llama()), Description.family: Generic()}
