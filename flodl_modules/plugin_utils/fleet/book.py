"""The control node's copy of a roster, with the ssh settings that only this machine may act on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...module_utils.account import service_account
from ...module_utils.files import digest, remove, write_json
from ...module_utils.layout import FORMAT, read_stored
from ..config import Cluster
from ..control import control_home
from .roster import Roster


class Book:
    """Unrelated clusters often share a name, so the file, overlay and inventories tell them apart."""

    def __init__(self, cluster: Cluster, inventories: Sequence[str]) -> None:
        sources = {os.path.realpath(one) if os.path.exists(one) else one for one in inventories}
        file, overlay = os.path.realpath(cluster.path), os.environ.get("FDL_ENV", "").strip()
        name = f"roster-{digest([cluster.name, file, overlay, sorted(sources - {file})])}.json"
        self._file, usual = (
            home / "clusters" / cluster.name / "control" / name
            for home in (control_home(cluster), service_account(None).flodl_home(None))
        )
        # deploy.home moves this copy too, so a link that does not move leads to the last one.
        self._link = Path.home() / ".ansible" / "flodl" / name
        self._is_usual = self._file == usual
        self._older = {one.resolve() for one in (usual, self._link) if os.path.exists(one)}
        self._older.discard(self._file.resolve())
        self.roster, self.ways = Roster(), dict[str, Any]()
        for record in filter(None, map(read_stored, [*self._older, self._file])):
            self.roster.merge(Roster.parse(record.get("roster"), "this control node"))
            self.ways.update(record.get("ways", {}))

    def save(self) -> None:
        ways = {entry.key: self.ways[entry.key] for entry in self.roster if entry.key in self.ways}
        record = {"format": FORMAT, "roster": self.roster.text(), "ways": ways}
        if record != read_stored(self._file):
            write_json(self._file, record, 0o600)
        with contextlib.suppress(OSError):
            if self._is_usual or self._link.resolve() != self._file.resolve():
                remove(self._link)
            if not (self._is_usual or self._link.is_symlink()):
                self._link.parent.mkdir(parents=True, exist_ok=True)
                self._link.symlink_to(self._file)
            for file in self._older:
                remove(file)

    def discard(self) -> None:
        for file in (self._file, self._link, *self._older):
            remove(file)
        with contextlib.suppress(OSError):
            for folder in self._file.parents[:3]:
                folder.rmdir()
