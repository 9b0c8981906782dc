"""Watches the hosts of a cohort that trains."""

from __future__ import annotations

from collections.abc import Callable

from ..control.window import JoinRules
from .membership import HostMembership
from .run import Participant, TrainingRun

# Ranks need no controller, so a host that is not connected may well be training. These are the seconds
# that it has to dial again:
RETURN = 5.0  # where the others could go on without it, or their ranks have noticed too
RETURN_IF_NEEDED = 30.0  # where they could not
RETURN_AFTER_RESTART = 60.0  # from the controller's own start, which a deploy may cause
FAILURE_GRACE = 2.0  # for the other ranks to fail by themselves, so that no traceback is cut off


class CohortMonitor:
    """Records how each host of a cohort has ended, and stops the others when one fails or is lost."""

    def __init__(
        self,
        run: TrainingRun,
        members: HostMembership,
        rules: JoinRules,
        clock: Callable[[], float],
        *,
        restarted: bool,
    ) -> None:
        self._run, self._members, self._rules, self._clock = run, members, rules, clock
        self._started_at = self._clock()
        self._unseen = {peer.host for peer in self._run.cohort if restarted}
        self._absent_since: dict[str, float] = {}
        self._cut_off = False  # no host is connected, so the fault is likely the controller's
        self._broken_at: float | None = None
        self._is_planned = False  # a host is being shut down, so all scripts may save

    def update(self) -> bool:
        """Returns whether the fate of a host has changed."""
        running = [peer for peer in self._run.cohort if peer.fate == "running"]
        present = {member.host: member.hello.ranks for member in self._members}
        cut_off = not any(peer.host in present for peer in self._run.cohort)
        if self._cut_off and not cut_off:  # the others may be just behind the first to return
            self._absent_since.clear()
        self._cut_off, patience = cut_off, RETURN
        if self._broken_at is None and cut_off:
            patience = max(RETURN_IF_NEEDED, self._rules.join_timeout)
        elif self._broken_at is None and not self._rules.has_quorum(present):
            patience = RETURN_IF_NEEDED
        if self._run.terms.upgraded and self._broken_at is None:
            self._started_at = self._clock()  # such a host is heard again only when its ranks have ended
        for peer in running:
            self._judge(peer, patience)
        fates = {peer.fate for peer in self._run.cohort}
        if fates - {"running", "finished"}:
            self._broken_at = self._clock() if self._broken_at is None else self._broken_at
            if "lost" in fates or self._clock() - self._broken_at >= FAILURE_GRACE:
                for peer in running:
                    if peer.fate == "running" and (member := self._members.get(peer.host)):
                        member.stop(self._run.forming, save=self._is_planned)
        return any(peer.fate != "running" for peer in running)

    def _judge(self, peer: Participant, patience: float) -> None:
        member, now = self._members.get(peer.host), self._clock()
        report = member.report if member else None
        if member is None or report is None:
            since = self._absent_since.setdefault(peer.host, now)
            expected = peer.host in self._unseen and now - self._started_at < RETURN_AFTER_RESTART
            if now - since >= patience and not expected:
                peer.fate = "lost"
            return
        self._absent_since.pop(peer.host, None)
        self._unseen.discard(peer.host)
        if report.forming != self._run.forming:
            peer.fate = "lost"  # it has restarted
        elif member.is_stopping:
            peer.fate, self._is_planned = "lost", self._is_planned or self._broken_at is None
        elif report.stage == "ended":
            peer.fate = "stopped" if report.stopped else "failed" if report.status else "finished"
            peer.log = report.log
