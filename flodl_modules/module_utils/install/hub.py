"""Puts a node's units together from ranges of the hub's files, and checks them where a hash is known.

The control node works the ranges out, so a host needs no environment and no knowledge of formats. The hub
hashes whole files only, so the plan says how much a range leaves unchecked.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from ..base.download import Denied, hub_out_of_reach, read_range
from ..base.files import BLOCK, read_json, remove, size_of, write_json
from ..base.findings import Refusal, refuse
from ..base.layout import read_stored

NOTE_EVERY = 64 << 20  # bytes of a download; at most so many are lost with the process


@dataclass(frozen=True)
class Downloader:
    """Each unit grows in `folder` under its key. Beside it, a note has the hash of what is safely there."""

    folder: Path
    authorization: str | None
    stall: float

    def run(self, order: Mapping[str, Any]) -> dict[str, str]:
        """Download the order's `units` and check its `files`. The units that are then `ready` are renamed.

        The result has their new names, which are their SHA-256, by their keys.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        for unit in order["units"]:
            self._download(**unit)
        for file in order["files"]:
            self._check(**file)
        hashes = {key: read_json(self._note(key))["sha256"] for key in order["ready"]}
        for key, sha256 in hashes.items():
            (self.folder / key).replace(self.folder / sha256)
            remove(self._note(key))
        return hashes

    def _download(self, key: str, name: str, sha256: str | None, pieces: Sequence[Sequence[Any]]) -> None:
        """A piece is a range of a URL, or of a file that the control node has sent to the folder."""
        hasher, done = self._resumed(key)
        with (self.folder / key).open("ab") as stream:
            stream.truncate(done)

            def note() -> int:
                stream.flush()
                write_json(self._note(key), {"format": 1, "size": done, "sha256": hasher.hexdigest()})
                return done

            skipped = noted = done
            try:
                for origin, start, stop in pieces:
                    for block in self._read(origin, start + skipped, stop):
                        done += stream.write(block)
                        hasher.update(block)
                        noted = note() if done - noted >= NOTE_EVERY else noted
                    skipped = max(0, skipped - (stop - start))
            finally:
                note()
        for origin in {origin for origin, _, _ in pieces if not _is_url(origin)}:
            remove(self.folder / origin)
        if sha256 and hasher.hexdigest() != sha256:
            raise self._corrupt(name, [key])

    def _resumed(self, key: str) -> tuple[Any, int]:
        """The hasher and the size of what an earlier run left, if that is still as it was noted."""
        note, hasher = read_stored(self._note(key), {"size": int, "sha256": str}), hashlib.sha256()
        if note and 0 < note["size"] <= size_of(self.folder / key):
            for block in self._read(key, 0, note["size"]):
                hasher.update(block)
            if hasher.hexdigest() == note["sha256"]:
                return hasher, note["size"]
        return hashlib.sha256(), 0

    def _check(self, name: str, sha256: str, pieces: Sequence[Sequence[Any]]) -> None:
        """Hash one of the hub's files, from the units that hold parts of it and from the hub for the rest."""
        hasher = hashlib.sha256()
        for origin, start, stop in pieces:
            for block in self._read(origin, start, stop):
                hasher.update(block)
        if hasher.hexdigest() != sha256:
            raise self._corrupt(name, [origin for origin, _, _ in pieces if not _is_url(origin)])

    def _read(self, origin: str, start: int, stop: int) -> Iterator[bytes]:
        if not _is_url(origin):
            with (self.folder / origin).open("rb") as stream:
                stream.seek(start)
                for at in range(start, stop, BLOCK):
                    yield stream.read(min(BLOCK, stop - at))
            return
        headers = {"User-Agent": "flodl-deploy"}
        headers.update({"Authorization": self.authorization} if self.authorization else {})
        try:
            yield from read_range(origin, start, stop, headers=headers, stall=self.stall)
        except Denied:
            raise
        except Refusal as refusal:
            raise Refusal([hub_out_of_reach(refusal.findings[0].cause)]) from None

    def _corrupt(self, name: str, keys: Sequence[str]) -> Refusal:
        for key in set(keys):
            remove(self.folder / key)
            remove(self._note(key))
        cause = f"{name} did not arrive from the hub with its SHA-256."
        return refuse("download-corrupt", cause, "Check the proxy or mirror in between, then run again.")

    def _note(self, key: str) -> Path:
        return self.folder / f"{key}.json"


def _is_url(origin: str) -> bool:
    return "://" in origin
