"""Follows a cohort that trains, until each of its hosts has ended or is lost."""

from __future__ import annotations

from collections.abc import Callable

from ..window import Rules
from .members import Members
from .run import Run, Seat

# Ranks need no controller, so a host that is not connected may well be training. These are the seconds
# that it has to dial again:
RETURN = 5.0  # where the others could go on without it, or their ranks have noticed too
RETURN_IF_NEEDED = 30.0  # where they could not
RETURN_AFTER_RESTART = 60.0  # from the controller's own start, which a deploy may cause
LAST_WORDS = 2.0  # for the other ranks to fail by themselves, so that no traceback is cut off


class Watch:
    def __init__(
        self, run: Run, members: Members, rules: Rules, clock: Callable[[], float], *, restarted: bool
    ) -> None:
        self._run, self._members, self._rules, self._clock = run, members, rules, clock
        self._patient_until = clock() + RETURN_AFTER_RESTART * restarted
        self._absent_since: dict[str, float] = {}
        self._broken_at: float | None = None

    def look(self) -> bool:
        """Whether the fate of a host has changed."""
        running = [seat for seat in self._run.seats if seat.fate == "running"]
        patience = self._patience()
        for seat in running:
            self._judge(seat, patience)
        fates = {seat.fate for seat in self._run.seats}
        if fates - {"running", "finished"}:
            self._broken_at = self._clock() if self._broken_at is None else self._broken_at
            if "lost" in fates or self._clock() - self._broken_at >= LAST_WORDS:
                for member in filter(
                    None, (self._members.get(s.host) for s in running if s.fate == "running")
                ):
                    member.stop(self._run.forming)
        return any(seat.fate != "running" for seat in running)

    def _patience(self) -> float:
        seats = self._run.seats
        present = {member.host: member.hello.ranks for member in self._members}
        if self._broken_at is not None:
            return RETURN
        if not any(seat.host in present for seat in seats):  # it is the controller that is cut off
            return max(RETURN_IF_NEEDED, self._rules.join_timeout)
        return RETURN if self._rules.has_quorum(present) else RETURN_IF_NEEDED

    def _judge(self, seat: Seat, patience: float) -> None:
        member, now = self._members.get(seat.host), self._clock()
        report = member and member.report
        if report is None:
            since = self._absent_since.setdefault(seat.host, now)
            if now - since >= patience and now >= self._patient_until:
                seat.fate = "lost"
            return
        if self._absent_since.pop(seat.host, None) is not None:  # the others may be just behind it
            self._patient_until = max(self._patient_until, now + RETURN)
        if report.forming != self._run.forming:
            seat.fate = "lost"  # it has restarted
        elif report.stage == "ended":
            seat.fate = "stopped" if report.stopped else "failed" if report.status else "finished"
            seat.log = report.log
