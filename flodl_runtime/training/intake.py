"""A host's part in `fdl-deploy run`: it stages the source and arguments, and later takes them up."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.owned import named_in
from flodl_modules.module_utils.script.archive import NEEDS_DEPLOY, contents_of, index_of, sent_listing
from flodl_modules.module_utils.script.prepare import Preparation
from flodl_modules.module_utils.script.record import Record, Script, ScriptStore
from flodl_modules.module_utils.source.order import Folder, Order, Origin, Source
from flodl_modules.module_utils.versions.pin import join_service

_CODE = ("path", "signature", "tree", "cwd", "args", "commit")  # the fields of a Script that need no deploy


class Intake:
    """A staged script changes nothing that the host offers, so one host's failure leaves all as they were."""

    def __init__(self, layout: Layout, key: str, stall: float) -> None:
        self._store, self._key, self._stall = ScriptStore(layout), key, stall
        self._staged: tuple[str, Preparation | None, Record] | None = None
        self._saved: Sequence[str] | None = None  # what had been set aside when the last request was taken
        self.request = ""  # the id of that request

    def digests(self) -> list[str]:
        """Of the contents that need not be sent again."""
        return list(contents_of(sent_listing(Folder(self._store.root))).values())

    def stage(self, request: str, stream: IO[bytes]) -> None:
        deployed = self._store.read(self._key)
        if deployed is None:
            raise refuse(NEEDS_DEPLOY, "No deploy has prepared the script.", "Run `fdl-deploy up`.")
        with zipfile.ZipFile(stream) as archive:
            index = index_of(archive)
            preparation = self._preparation(index, deployed.script)
            if preparation is None:  # a deploy has just fetched it
                args = deployed.script.args if index["args"] is None else index["args"]
                self._staged = request, None, replace(deployed, script=replace(deployed.script, args=args))
                return
            if index["listing"] is not None:
                preparation.receive(archive)
        script = preparation.look(check=False)
        if script is None or _needs(script) != _needs(deployed.script):
            raise refuse(NEEDS_DEPLOY, "The script's requirements have changed.", "Run `fdl-deploy up`.")
        record = replace(deployed, script=script)
        preparation.stage(record)
        self._staged = request, preparation, record

    def _preparation(self, index: Mapping[str, Any], deployed: Script) -> Preparation | None:
        service = join_service(self._store.layout)
        env = service["env"] if service else {}
        launcher = next(iter(service["settings"].get("launcher", ())), None) if service else None
        if index["listing"] is not None:
            source, folder = Source(**index["source"]), Folder(self._store.root)
            order = Order(folder, source, Origin(source.from_), {}, "", (), env, self._stall, None)
            return Preparation(
                self._store,
                self._key,
                order,
                env,
                self._stall,
                index["args"],
                digest(index["listing"]),
                launcher,
            )
        if deployed.tree:
            return None
        return Preparation(
            self._store, self._key, Path(deployed.path), env, self._stall, index["args"], launcher=launcher
        )

    def take(self, request: str) -> None:
        if self._staged and self._staged[0] == request:
            (_, preparation, record), self._staged = self._staged, None
            if preparation:
                preparation.install(record)
            else:
                self._store.write(self._key, record)
            self.request, self._saved = request, named_in(self._store.layout.saved)

    def notes(self) -> list[str]:
        """For the run's log, once: the files that have made way for those of the last request."""
        before, self._saved = self._saved, None
        now = [] if before is None else named_in(self._store.layout.saved)
        return [
            f"Set aside, as the source has a file of its name: {one}"
            for one in now
            if one not in (before or ())
        ]


def _needs(script: Script) -> dict[str, Any]:
    return {name: value for name, value in asdict(script).items() if name not in _CODE}
