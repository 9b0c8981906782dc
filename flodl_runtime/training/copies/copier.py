"""One host's part in restoring and copying a cohort's checkpoints. All of it happens in threads."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.diffs import some
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.isolate import as_refusal

from ...process import spawn
from ...protocol import Message
from .files import BROKEN, CLEAN, Stamp
from .folder import ASIDE, COPY, NEW, PARTIAL, STATE, Changed, Folder, name_of
from .leader import Leader
from .peers import Answer, Peers


def is_needed(root: Path, orders: Message) -> bool:
    """A host that is alone has nobody to copy to, but may hold the copies of those that are lost."""
    return len(orders["hosts"]) > 1 or (root / STATE).exists()


class Copier:
    """`orders` has the `key` and `hosts` for `Peers`, the `run`, the `cohort` and this host's `place`."""

    def __init__(
        self,
        root: Path,
        identity: str,
        listener: socket.socket,
        orders: Message,
        stall: float,
        say: Callable[[str], None],
    ) -> None:
        self.is_restored = False  # the ranks may start
        self.fault: str | None = None  # why they may not
        self._leader: Leader | None = None
        self._place, self._say, self._ending = orders["place"], say, ""
        self._ended, self._closed = threading.Event(), threading.Event()
        self._recorded, self._finished = threading.Event(), threading.Event()
        spawn("copies", self._run, root, identity, listener, orders, stall)

    def end(self, *, clean: bool) -> None:
        """The ranks have ended. `clean`: they were not cut off, so all that they wrote is complete."""
        spawn("copies", self._record_end, CLEAN if clean else BROKEN)

    @property
    def is_done(self) -> bool:
        """Whether nothing is left to do after `end`."""
        return self._recorded.is_set() and (self._ending == BROKEN or self._finished.is_set())

    @property
    def why_not_copying(self) -> str:
        """Empty while all is well."""
        return self.fault or (self._leader.fault if self._leader else "")

    def close(self) -> None:
        self._closed.set()
        self._ended.set()

    def _run(self, root: Path, identity: str, listener: socket.socket, orders: Message, stall: float) -> None:
        try:
            self._folder = Folder(root, identity)
            self._folder.discard((NEW, PARTIAL))
            self._peers = Peers(orders["key"], orders["hosts"], stall, self._closed)
            spawn("copies", self._peers.serve, listener, self._handle)
            if self._place == 0:
                self._leader = leader = Leader(self._peers, len(orders["hosts"]), self._tell)
                leader.restore(orders["run"], orders["cohort"])
                leader.follow(self._ended)
            else:
                self._closed.wait()
        except Exception as error:  # copies must never end the job
            why = as_refusal(error)
            self.fault = f"Checkpoints cannot be {'copied' if self.is_restored else 'restored'}. {why}"
            self._tell(self.fault)
        finally:
            self._finished.set()

    def _tell(self, text: str) -> None:
        if not self._closed.is_set():
            self._say(text)

    def _record_end(self, ending: str) -> None:
        with contextlib.suppress(Refusal, OSError):
            if self.is_restored:
                self._folder.record(ended=ending, left=self._folder.listing())
        self._ending = ending
        self._ended.set()
        self._recorded.set()

    def _handle(self, request: Message) -> Answer:
        folder, kind = self._folder, request["do"]
        if kind == "look":
            ended = self._ending  # first, so that no file is older than this word
            return vars(folder.view()) | {"ended": ended, "state": folder.state if request["state"] else {}}
        if kind == "read":
            yield from folder.read(request["path"], request["version"])
        elif kind in ("fetch", "hold"):
            return (yield from self._get(NEW if kind == "fetch" else COPY, request["files"]))
        elif kind == "place":
            self._put_in_place(request)
        elif kind == "record":
            folder.record(**request["state"])
            folder.prune()
        elif kind == "delete":
            folder.delete(request["files"])
        elif kind == "rename":
            folder.rename(request["folders"])
        elif kind == "finish":
            self._finished.set()
        return None

    def _get(self, kind: str, files: Sequence[Sequence[Any]]) -> Answer:
        """Each file is a path, a version and the host that has it. Returns the paths that have changed."""
        folder, changed = self._folder, []
        files = [one for one in files if not (folder.root / name_of(kind, *one[:2])).exists()]
        size = sum(Stamp.of(version).size for _, version, _ in files)
        folder.require_space(2 * size if kind == COPY else size)  # the script's next checkpoint comes first
        for path, version, host in files:
            if host == self._place:
                blocks = folder.read(path, version)
            else:
                blocks = self._peers.ask(host, do="read", path=path, version=version)
            try:
                yield from folder.write(name_of(kind, path, version), blocks)
            except Changed:
                if kind == NEW:
                    raise
                changed.append(path)
            yield None
        return changed

    def _put_in_place(self, request: Message) -> None:
        folder = self._folder
        if folder.set_aside_if_damaged():
            self._tell(f"{folder.root / STATE} was damaged. It and its copies are set aside as {ASIDE}*.")
        if folder.state:  # should this break off, what it has moved must not pass for the user's doing
            folder.record(left=None)
        if aside := folder.place(request["files"], request["unwanted"]):
            self._tell(
                f"Set aside as {folder.root / ASIDE}*, being in no complete checkpoint: {some(aside)}."
            )
        base = folder.listing() | request["files"]
        folder.record(**request["state"], base=base, first=self._place == 0, ended="", left=None)
        folder.prune()
        self.is_restored = True
