"""The stored record of a run, which outlives the controller's process."""

from __future__ import annotations

import re
import signal
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from flodl_modules.module_utils.base.files import digest, write_json
from flodl_modules.module_utils.base.findings import Finding, refuse
from flodl_modules.module_utils.base.layout import ABSENT, FINDING, FORMAT, exactly, has_shape, read_stored
from flodl_modules.module_utils.base.runs import CLEAN, FAILED, LINE_CHARS, LINES_KEPT, Run
from flodl_modules.module_utils.versions.pin import UNNAMED_RUN

from .messages import HostHello

# What a rank says when it is another that has failed.
_BYSTANDER = re.compile(
    r"Connection (closed|reset) by|DistNetworkError|DistStoreError|ncclRemoteError"
    r"|remote process exited|Broken pipe"
)
# The last line of agent/torchrun.py, for the rank that failed first.
_FIRST_FAILURE = re.compile(r"Rank (\d{1,6}) (?:exited with status (\d{1,3})|was killed by (\w+))\.$")


@dataclass
class Participant:
    """One host's place in a cohort."""

    host: str
    identity: str
    ranks: int
    version: str  # changes when a deploy changes anything there
    fate: Literal["running", "finished", "failed", "stopped", "lost"] = "running"
    log: str = ""


def version_of(hello: HostHello) -> str:
    return digest([hello.release, hello.signature, hello.edition])


@dataclass
class RunTerms:
    """The version that a run began with, which every host of it must offer."""

    id: str = ""  # empty until the run has begun
    signature: str = ""  # empty: not to be compared
    files: dict[str, str] = field(default_factory=dict)
    shared: list[str] = field(default_factory=list)  # those of its first hosts
    upgraded: bool = False  # its latest cohort was formed by agents that cannot dial this controller
    inherited_ranks: int = 0  # of the run that `up --force` ended for it, so it needs no operator
    cancelled: bool = False  # it is `done` once its ranks have ended, however they do


_SEAT = exactly(host=str, identity=str, ranks=int, version=str, fate=str, log=str)
_RUN = {"number": int, "phase": str, "epoch": int, "forming": str, "failures": int, "traceback": str}
_TERMS: dict[str, Any] = {name: type(value) for name, value in vars(RunTerms()).items()}
_TERMS |= {"files": {str: str}, "shared": [str]}
_STORED = {"run": exactly(**_RUN, seats=[_SEAT], error=(FINDING, None)), "terms": (exactly(**_TERMS), ABSENT)}


@dataclass
class TrainingRun:
    number: int = 1
    phase: Literal["open", "training", "done", "failed"] = "open"
    epoch: int = 0  # counts formings, across runs
    forming: str = ""  # the latest one's id, which no other controller can have used
    cohort: list[Participant] = field(default_factory=list)  # the latest; empty until the run has begun
    failures: int = 0
    error: Finding | None = None  # why the latest cohort ended
    traceback: str = ""
    terms: RunTerms = field(default_factory=RunTerms)

    @property
    def is_under_way(self) -> bool:
        return bool(self.terms.id) and self.phase in ("open", "training")

    @classmethod
    def read(cls, file: Path) -> TrainingRun:
        stored = read_stored(file)
        if stored is None and not file.exists():
            return cls()
        if not (stored and has_shape(stored, _STORED)):  # to guess might train a finished run again
            fix = "Remove it, and the next quorum starts a new run."
            raise refuse("bad-runtime-config", f"{file} is damaged.", fix, permanent=True)
        fields = stored["run"]
        cohort = [Participant(**peer) for peer in fields.pop("seats")]
        run = cls(**fields, cohort=cohort)
        run.error = run.error and Finding.from_json(fields["error"])
        unnamed = {"id": UNNAMED_RUN, "upgraded": True} if run.cohort else {}
        run.terms = RunTerms(**stored.get("terms", unnamed))
        return run

    def write(self, file: Path) -> None:
        """The terms lie beside the run, where a release that a rollback returns to passes over them."""
        # The file keeps the key that older releases read.
        run = {"seats" if key == "cohort" else key: value for key, value in asdict(self).items()}
        write_json(file, {"format": FORMAT, "terms": run.pop("terms"), "run": run}, 0o600)

    def successor(self) -> TrainingRun:
        return TrainingRun(self.number + 1, epoch=self.epoch)

    def ranks_of(self, host: str) -> list[int]:
        first = 0
        for peer in self.cohort:
            if peer.host == host:
                return list(range(first, first + peer.ranks))
            first += peer.ranks
        return []

    def failed_with(self) -> int | None:
        """The status of the rank that failed first, where torchrun has told it."""
        return _first_failure(self.traceback)[1]

    def conclude(self, max_tries: int, hang: tuple[Finding, str] | None = None) -> list[Run]:
        """Judge a cohort of which every host has ended or is lost. A loss costs no try.

        `hang` is the finding and the stacks of a cohort that was stopped for one.
        Returns each host's part, if the run is now over.
        """
        lost = [peer.host for peer in self.cohort if peer.fate == "lost"]
        if self.terms.cancelled:
            self.phase, self.error, self.traceback = "done", None, ""
        elif lost:
            cause = f"{', '.join(lost)} was lost in epoch {self.epoch}."
            fix = "The cohort forms again from a quorum, and the script resumes from its checkpoint."
            self.phase, self.error, self.traceback = "open", Finding("host-lost", cause, fix), ""
        elif all(peer.fate == "finished" for peer in self.cohort):
            self.phase, self.error, self.traceback = "done", None, ""
        else:
            self.failures += 1
            culprit, tries = max(self.cohort, key=_suspicion), f"try {self.failures} of {max_tries}"
            cause = f"The script failed on {culprit.host}, in {tries}."
            error, log = (
                Finding("script-failed", cause, f"See `fdl-deploy logs {culprit.host}`."),
                culprit.log,
            )
            if hang:
                error, log = replace(hang[0], cause=f"{hang[0].cause} That ended {tries}."), hang[1]
            self.phase = "open" if self.failures < max_tries else "failed"
            if self.phase == "failed":
                again = "Deploy a fix, or try again with `fdl-deploy start --again`."
                error = replace(error, fix=f"{error.fix} {again}")
            self.error, self.traceback = error, log
        parts = (
            []
            if self.phase == "open" or self.terms.cancelled
            else [self._part_of(peer) for peer in self.cohort]
        )
        for peer in self.cohort:
            peer.log = ""
        return parts

    def _part_of(self, peer: Participant) -> Run:
        """torchrun ends a host's other ranks when one fails, so only that one's exit is known then."""
        ranks = self.ranks_of(peer.host)
        exits: dict[int, int | None] = dict.fromkeys(ranks, 0) if peer.fate == "finished" else {}
        first, status = _first_failure(peer.log)
        if not exits and first is not None:
            exits[first] = status
        return {
            "run": self.number,
            "host": peer.host,
            "outcome": FAILED if self.error else CLEAN,
            "at": time.time(),
            "cause": self.error.cause if self.error else "",
            "ranks": [{"rank": rank, "exit": exits.get(rank)} for rank in ranks],
            "lines": [line[:LINE_CHARS] for line in peer.log.splitlines()[-LINES_KEPT:]],
        }


def _first_failure(log: str) -> tuple[int | None, int | None]:
    """The rank and its status, negative for a signal."""
    if not (found := _FIRST_FAILURE.search(log)):
        return None, None
    killed = signal.Signals.__members__.get(found[3])
    return int(found[1]), -int(killed) if killed else int(found[2]) if found[2] else None


def _suspicion(peer: Participant) -> tuple[bool, ...]:
    """One rank's failure fails the others, and any of them may be the first to say so."""
    ended_badly = peer.fate == "failed" or (peer.fate == "stopped" and "Traceback" in peer.log)
    return ended_badly, not _BYSTANDER.search(peer.log), peer.fate == "failed"
