"""Sends files to a host over Ansible's own connection: resumable, checked by hash, with progress.

The bytes travel on standard input, so they need neither rsync nor sftp, pass through sudo and
bastions, and show in no log or process list.
"""

from __future__ import annotations

import inspect
import json
import math
import os
import shlex
import time
from collections.abc import Callable, Sequence
from typing import Any

from flodl_deploy.login import python_command, reply_in
from flodl_deploy.supply.upload import Upload

from ..module_utils.base import receiver
from ..module_utils.base.files import explain_os_error
from ..module_utils.base.findings import Refusal, refuse

SMALLEST_BATCH = 1 << 20
LARGEST_BATCH = 32 << 20
BATCH_SECONDS = 2.0

# Runs a shell command on the host with this standard input; gives rc, stdout and stderr.
Execute = Callable[[str, bytes], dict[str, Any]]


class Uploader:
    def __init__(self, execute: Execute, *, python: str, user: str, stall: float) -> None:
        self._execute = execute
        self._command = shlex.join(python_command(inspect.getsource(receiver), python))
        self._common = {"user": user, "stall": math.ceil(stall)}
        self._batch = 4 * SMALLEST_BATCH

    def read(self, path: str) -> str:
        """A small file's text."""
        return str(self._ask({"read": path}, b"", path)["text"])

    def held(self, folder: str, sizes: dict[str, int]) -> dict[str, int]:
        """How many bytes the host has of each file, by SHA-256."""
        return dict(self._ask({"folder": folder, "sizes": sizes, "pieces": []}, b"", folder)["held"])

    def send(
        self,
        folder: str,
        uploads: Sequence[Upload],
        advance: Callable[[int], None] = lambda size: None,
        held: dict[str, int] | None = None,
    ) -> None:
        """Leave each upload in `folder` under its SHA-256. `held` saves asking what is there already."""
        by_hash = {upload.sha256: upload for upload in uploads}
        sizes = {sha256: upload.size for sha256, upload in by_hash.items()}
        held = self.held(folder, sizes) if held is None else {sha256: held.get(sha256, 0) for sha256 in sizes}
        advance(sum(held.values()))
        damaged: list[str] = []
        idle = 0
        while pieces := self._next_pieces(sizes, held):
            data = b"".join(by_hash[sha256].read(offset, length) for sha256, offset, length in pieces)
            started = time.monotonic()
            reply = self._ask({"folder": folder, "sizes": sizes, "pieces": pieces}, data, folder)
            quick = time.monotonic() - started < BATCH_SECONDS
            self._batch = (
                min(LARGEST_BATCH, self._batch * 4) if quick else max(SMALLEST_BATCH, self._batch // 2)
            )
            for sha256 in reply["damaged"]:
                if sha256 in damaged:
                    raise _corrupt(by_hash[sha256])
                damaged.append(sha256)
            idle = idle + 1 if reply["held"] == held else 0
            if idle > 2:
                raise refuse("stalled", f"The files in {folder} do not grow.", "Check that disk.")
            held = reply["held"]
            advance(len(data))

    def _next_pieces(self, sizes: dict[str, int], held: dict[str, int]) -> list[tuple[str, int, int]]:
        pieces, left = [], self._batch
        for sha256, size in sizes.items():
            if length := min(left, size - held[sha256]):
                pieces.append((sha256, held[sha256], length))
                left -= length
        return pieces

    def _ask(self, request: dict[str, Any], data: bytes, place: str) -> dict[str, Any]:
        ended = self._execute(self._command, json.dumps({**request, **self._common}).encode() + b"\n" + data)
        try:
            reply: dict[str, Any] = reply_in(ended["stdout"])
        except ValueError:
            cause = f"The transfer to {place} failed, or made no progress for {self._common['stall']} s."
            fix = "Check the host's disk and network, and run again; the transfer resumes."
            raise refuse("transfer-failed", cause, fix, log=ended["stderr"][-1500:].strip()) from None
        if "errno" in reply:
            raise explain_os_error(OSError(reply["errno"], os.strerror(reply["errno"]), place))
        return reply


def _corrupt(upload: Upload) -> Refusal:
    sources = sorted({str(part.path) for part in upload.parts if not isinstance(part, bytes)})
    cause = f"{upload.name} arrived twice with the wrong SHA-256."
    fix = f"Check the host's disk. Or the control node's copy is damaged: replace {', '.join(sources)}."
    return refuse("transfer-corrupt", cause, fix)
