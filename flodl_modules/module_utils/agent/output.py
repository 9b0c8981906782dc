"""Reads what a host's ranks print, line by line, and keeps its end."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import selectors
import threading
from dataclasses import dataclass
from typing import Any, Callable, Iterable, List, Optional

from .secrets import Masking

TAIL_LINES, TAIL_CHARS = 50, 4000
LINE_CHARS = 4000  # a longer line is cut into pieces
UNFINISHED_WAIT = 1.0  # of silence, after which the start of a line counts as one
KILLED = "forcefully exiting"  # torchrun's words when it kills a rank that has outlasted a signal
_TORCHRUNS_OWN = re.compile(rf"[WEI]\d{{4}} \S+ \d+ \S*torch/distributed/(?!.*{KILLED})")
_RANKS_TRACEBACK = re.compile(r"\[rank\d+\]:.*Traceback")  # torch marks it so, on whichever pipe
_RANK = re.compile(rb"\0rank (\d{1,9})\n")  # rank_hook.py writes it
_LINE_END = re.compile(rb"\r*\n|\r+")  # a progress bar never ends its line

Sink = Callable[[Optional[int], List[str]], None]  # gets a rank, or None for the launcher, and its lines


@dataclass
class _Pipe:
    reader: int
    writer: int
    rank: int | None = None
    rest: bytes = b""


class Output:
    """The launcher writes to `shared`. Each Python rank turns to a pipe of its own, which names it."""

    def __init__(self, ranks: int, sink: Sink, secrets: Iterable[str] = ()) -> None:
        self._pipes = [_Pipe(*os.pipe()) for _ in range(ranks + 1)]
        self._sink, self._masking = sink, Masking(secrets)
        self._tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self.shows_failure = False  # a rank has printed a traceback, or torchrun has killed one
        self.shared = self._pipes[-1].writer
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def for_hook(self) -> dict[str, Any]:
        pipes = [(pipe.writer, os.fstat(pipe.writer).st_ino) for pipe in self._pipes]
        return {"pipes": pipes[:-1], "shared": pipes[-1][1]}

    def close(self) -> str:
        """For when the ranks have ended. Returns their last lines, which hold any traceback."""
        for pipe in self._pipes:
            os.close(pipe.writer)
        self._reader.join(5)
        return "\n".join(self._tail.copy())[-TAIL_CHARS:]

    def _read(self) -> None:
        with selectors.DefaultSelector() as selector:
            for pipe in self._pipes:
                selector.register(pipe.reader, selectors.EVENT_READ)
            while selector.get_map():
                ready = {key.fd for key, _ in selector.select(UNFINISHED_WAIT)}
                for pipe in self._pipes:  # the launcher's is last, as it says how a rank has ended
                    block = os.read(pipe.reader, 1 << 16) if pipe.reader in ready else None
                    launcher_speaks = self._pipes[-1].reader in ready and pipe is not self._pipes[-1]
                    self._take(pipe, block or b"", flush=launcher_speaks or not ready, last=block == b"")
                    if block == b"":
                        selector.unregister(pipe.reader)
        for pipe in self._pipes:
            os.close(pipe.reader)

    def _take(self, pipe: _Pipe, block: bytes, *, flush: bool, last: bool = False) -> None:
        if named := _RANK.search(block):
            pipe.rank, block = int(named[1]), _RANK.sub(b"", block)
        data = pipe.rest + block
        *whole, pipe.rest = _LINE_END.split(data.lstrip(b"\r") if not pipe.rest else data)
        if pipe.rest and (last or flush or len(pipe.rest) > 16 * LINE_CHARS):
            shown, pipe.rest = (pipe.rest, b"") if last else self._masking.split(pipe.rest)
            whole += filter(None, [shown])
        if whole:
            self._emit(pipe.rank, [self._masking.hide(line).decode(errors="replace") for line in whole])

    def _emit(self, rank: int | None, lines: list[str]) -> None:
        self._tail.extend(line for line in lines if line.strip() and not _TORCHRUNS_OWN.match(line))
        if any(_is_failure(rank, line) for line in lines):
            self.shows_failure = True
        self._sink(
            rank, [one[at : at + LINE_CHARS] for one in lines for at in range(0, len(one) or 1, LINE_CHARS)]
        )
        with contextlib.suppress(OSError):
            os.write(1, "".join(f"{line}\n" for line in lines).encode())


def _is_failure(rank: int | None, line: str) -> bool:
    """A launcher's own traceback is none: many answer SIGTERM with one, however well their ranks end."""
    if rank is None:
        return KILLED in line or bool(_RANKS_TRACEBACK.search(line))
    return "Traceback" in line
