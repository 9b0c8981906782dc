"""Packs units with the runtime's own code, which needs the numpy of its environment."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping

from . import commands
from .findings import Refusal, refuse
from .layout import Layout

_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); "
    "from flodl_runtime.pipeline.formats.pack import main; main()"
)


@dataclass(frozen=True)
class Packer:
    python: Path
    app: Path
    precision: str
    stall: float

    @classmethod
    def of(cls, layout: Layout, *, app: str, environment: str, precision: str, stall: float) -> Packer:
        """`app` is the zipapp's path in the host's own folder."""
        return cls(layout.envs / environment / "bin" / "python", layout.root / app, precision, stall)

    def pack(self, files: Mapping[Path, Path]) -> None:
        """Write each target from its source."""
        paths = [str(path) for target, source in files.items() for path in (source, target)]
        command = [str(self.python), "-I", "-c", _PROGRAM, str(self.app), self.precision, *paths]
        ended = commands.run(command, stall=self.stall, env={**os.environ, "OPENBLAS_NUM_THREADS": "1"})
        if ended.ok:
            return
        try:
            refusal = Refusal.from_json(json.loads(ended.output.rpartition("\n")[2]))
        except (ValueError, LookupError, TypeError):
            cause = f"Packing the weights at {self.precision} failed with status {ended.status}."
            refusal = refuse(
                "packing-failed", cause, "See the log, and check the host's memory.", log=ended.output
            )
        raise refusal
