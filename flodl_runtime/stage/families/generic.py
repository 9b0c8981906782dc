"""The generic family: any decoder-only model that transformers knows, in its own layers. See `..generic`."""

from __future__ import annotations

from collections.abc import Mapping

from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.precision import Precision

from ..backends import Backend
from ..layers import Stage
from ..stored import StoredTensor
from ..weights import Progress


class Generic:
    def load(
        self,
        arch: Architecture,
        layers: tuple[int, int],
        found: Mapping[str, StoredTensor],
        precision: Precision,
        backend: Backend,
        progress: Progress,
    ) -> Stage:
        from ..generic.load import load_stage  # a tuned stage has no memory to spare for transformers

        assert isinstance(arch, Description)
        return load_stage(arch, layers, found, precision, backend, progress)
