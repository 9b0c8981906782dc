"""Reads what floDl's agent prints. Its exit status is 0 even when every rank has failed.

The launcher cannot tell either: it lists dead members, and exits 0 too.
"""

from __future__ import annotations

import re
import time

from ..base.runs import CLEAN, DEGRADED, FAILED, LINE_CHARS, LINES_KEPT, RUNNING, Run

PREFIX = "cluster agent: "
_OF_RANK = re.compile(r"\[\S+:\d+:r(\d+)\] ")
_JOINED = re.compile(r"joined as rank\(s\) \[([\d, ]+)\]")
_EXITED = re.compile(r"rank (\d+) of .* exited with (exit status|signal): (\d+)")
_REJECTED = "join REJECTED by the controller: "
_HUNG_UP = "controller closed the connection before replying"


class Transcript:
    """One start of the binary."""

    def __init__(self) -> None:
        self.last_words = ""  # of floDl's agent; empty unless the binary got that far
        self.ranks: list[int] = []  # empty until it is admitted
        self.started = False  # the window has closed, and the run has begun
        self.rejection: str | None = None
        self.hung_up = False
        self._ending = ("", "")  # the outcome and its cause
        self._exits: dict[int, int] = {}
        self._lines: dict[int, list[str]] = {}

    def hear(self, line: str) -> None:
        if rank := _OF_RANK.match(line):  # first, so that nothing which a rank prints passes for the agent's
            if int(rank[1]) in self.ranks:
                self.started = True
                kept = self._lines.setdefault(int(rank[1]), [])
                kept[:] = [*kept, line[:LINE_CHARS]][-LINES_KEPT:]
        elif PREFIX in line:
            text = line.partition(PREFIX)[2].strip()
            self.last_words = text[:LINE_CHARS]
            self._hear_agent(text)

    def _hear_agent(self, text: str) -> None:
        if joined := _JOINED.match(text):
            self.ranks = [int(rank) for rank in joined[1].replace(",", " ").split()]
        elif text.startswith(_REJECTED):
            self.rejection = text[len(_REJECTED) :][: 2 * LINE_CHARS]
        elif text.startswith(_HUNG_UP):
            self.hung_up = True
        elif exited := _EXITED.match(text):
            self._exits[int(exited[1])] = -int(exited[3]) if exited[2] == "signal" else int(exited[3])
        elif text.endswith(" finished cleanly"):
            self._ending = CLEAN, ""
        elif " finished DEGRADED" in text:
            self._ending = DEGRADED, f"{len(self._exits)} of its {len(self.ranks)} rank(s) failed"
        elif " torn down: " in text or text.startswith("spawn "):
            self._ending = FAILED, text[:LINE_CHARS]
        self.started |= bool(self.ranks and (self._exits or self._ending[0]))

    def run(self, number: int, host: str, end: str | None) -> Run:
        """`end` says how the binary has ended, or is None while it runs."""
        outcome, cause = self._ending if self._ending[0] else (FAILED, end) if end else (RUNNING, "")
        default = 0 if outcome in (CLEAN, DEGRADED) else None  # only a rank that fails gets a line
        shown = [rank for rank in self.ranks if rank in self._exits] or self.ranks
        return {
            "run": number,
            "host": host,
            "outcome": outcome,
            "at": time.time(),
            "cause": cause,
            "ranks": [{"rank": rank, "exit": self._exits.get(rank, default)} for rank in self.ranks],
            "lines": [line for rank in shown for line in self._lines.get(rank, ())],
        }
