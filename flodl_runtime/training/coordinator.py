"""Takes a run from its admission window through each cohort to its end."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from flodl_modules.module_utils.base.driver_hold import driver_holds
from flodl_modules.module_utils.base.files import explain_os_error
from flodl_modules.module_utils.base.findings import Finding, refuse
from flodl_modules.module_utils.base.proof import new_nonce
from flodl_modules.module_utils.base.runs import read_runs, record_runs
from flodl_modules.module_utils.system.torch_builds import build_named

from ..control.config import CommonConfig
from ..control.window import JoinRules, Window
from ..process import log
from ..protocol import Message
from ..settings import Settings
from .history import History
from .membership import HostMember, HostMembership, are_all_or_none_shared, departures
from .monitor import CohortMonitor
from .run import Participant, RunTerms, TrainingRun, version_of

STRAGGLERS = 30.0  # how long a quorum waits for the rest of a cohort that is on its way back
UNDER_WAY_FIX = "Wait for it with `fdl-deploy logs --follow`, or end it with `fdl-deploy cancel`."


@dataclass(frozen=True)
class CohortConfig(CommonConfig):
    rules: JoinRules
    max_tries: int
    hang_timeout: float = 0.0  # 0: no watch
    hang_restart: bool = False

    @classmethod
    def parse(cls, settings: Settings) -> CohortConfig:
        return cls(
            **vars(CommonConfig.parse(settings)),
            rules=JoinRules.parse(settings.section("window")),
            max_tries=settings.count("max_tries"),
            hang_timeout=settings.duration("hang_timeout"),
            hang_restart=settings.flag("hang_restart"),
        )


@dataclass(frozen=True)
class _Attempt:
    """Hosts that have been told to get ready."""

    forming: str
    members: list[HostMember]
    deadline: float


class Coordinator:
    """Decides when a cohort forms and when a run ends. It acts only in `advance` and `start`."""

    def __init__(self, config: CohortConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self.config = config
        self.clock = clock
        self.started_at = clock()
        self.members = HostMembership(config.rules, clock, lambda: self.run)
        self.expired: Finding | None = None
        self._file = config.state_dir / "run.json"
        self.run = TrainingRun.read(self._file)
        self.run.write(self._file)  # a folder that cannot be written should show at once
        self.ended_runs = read_runs(config.state_dir, "torch")
        self.history = History(config.state_dir)
        self._hangs: dict[str, tuple[Finding, str]] = {}  # for the forming that is being stopped for one
        self._attempt: _Attempt | None = None
        self._mixed_since: float | None = None
        self._request = ""  # of the `fdl-deploy run` that a host must have taken up to begin this run
        self._monitor = CohortMonitor(self.run, self.members, config.rules, clock, restarted=True)
        self._reopen_window()

    @property
    def phase(self) -> str:
        if self.run.phase != "open":
            return self.run.phase
        if self.expired or self._attempt:
            return "failed" if self.expired else "forming"
        return "staging" if self.window.standing(self.offers()) == "staging" else "waiting"

    def offers(self) -> dict[str, int]:
        return {member.host: member.hello.ranks for member in self._free()}

    def held(self) -> dict[str, str]:
        """The identity of each host that has a place in a training cohort, connected or not."""
        cohort = self.run.cohort if self.run.phase == "training" else []
        return {peer.host: peer.identity for peer in cohort if peer.fate == "running"}

    def start(self, *, again: bool = False, reopen: bool = False) -> None:
        """Handle `fdl-deploy start`. `again` follows a run's end or stall, and `reopen` an expired window."""
        run, phase = self.run, self.phase
        ended = run.phase in ("done", "failed")
        stalled = run.is_under_way and not self._attempt and (run.phase == "open" or run.terms.upgraded)
        if again and (ended or stalled):
            self._next_run("on the operator's word")
        elif (again or reopen) and self.expired:
            self._reopen_window()
        elif phase not in ("waiting", "staging") and not reopen:
            raise refuse("window-closed", *self._why_not_start(again=again))
        elif not reopen:
            self.window.arm(self.offers())
        self.window.armed |= again and self.config.rules.has_quorum(self.offers())
        self.advance()

    def _why_not_start(self, *, again: bool) -> tuple[str, str]:
        number, phase = self.run.number, self.phase
        if phase in ("done", "failed"):
            return f"Run {number} has ended.", "Start a new one with `fdl-deploy start --again`."
        if again:
            return (
                f"Run {number} is still {phase}, and --again begins a run only after the last.",
                UNDER_WAY_FIX,
            )
        return f"Run {number} is already {phase}.", "Follow it with `fdl-deploy logs --follow`."

    def expect(self, request: str, members: Sequence[HostMember]) -> None:
        """Have these hosts take up what they have staged. A new run begins when they have dialled again."""
        ranks = sum(member.hello.ranks for member in members)
        if self.run.phase == "open":
            self._drop_attempt()
            self.run.terms.inherited_ranks = ranks
            self._reopen_window()
        else:
            self._next_run("for `fdl-deploy run`", ranks)
        self._request = request
        for member in members:
            self.members.send_off(member, request)

    def cancel(self, number: int) -> None:
        """End that run for good, unless it has ended."""
        run = self.run
        if run.number != number or run.phase in ("done", "failed"):
            return
        if run.terms.upgraded and run.phase == "training":
            cause = f"Run {number} began before the upgrade, and its agents do not hear this controller."
            raise refuse("not-supported", cause, "Run `fdl-deploy down` and `up`, and cancel it then.")
        log.info("Run %d is cancelled.", number)
        run.terms.cancelled = True
        if run.phase == "open":
            self._drop_attempt()
            run.phase, run.error, run.traceback, self.expired = "done", None, "", None
        self._store()
        self.advance()

    def abort(self, hang: Finding, stacks: str) -> None:
        """Have the cohort stopped, which counts as a failed try."""
        self._hangs = {self.run.forming: (hang, stacks)}

    def advance(self) -> None:
        if self.run.is_under_way and any(
            m.hello.ends and m.hello.run == self.run.terms.id for m in self.members
        ):
            self._next_run("as `up --force` has ended the last", sum(s.ranks for s in self.run.cohort) or 1)
        self._stop_strays()
        if self.run.phase == "training":
            self._check_cohort()
        elif self.run.phase == "failed":
            versions = {peer.host: peer.version for peer in self.run.cohort}
            if any(
                versions.get(m.host) not in (None, version_of(m.hello)) for m in self.members if not m.run
            ):
                self._next_run("as a deploy has changed what failed")
        elif self._attempt:
            self._launch(self._attempt)
        elif self.run.phase == "open" and not self._recover_record() and not self.expired:
            self._check_window()
        self._update_pins()

    def _update_pins(self) -> None:
        """Pin idle hosts to the run's version too, or an edit would leave the run without its spares."""
        current = self.run.terms.id if self.run.is_under_way else ""
        for member in self.members:
            if member.report and member.report.stage == "running":
                continue
            if member.run not in ("", current):
                member.unpin()
            elif current and self._can_train(member):
                member.pin(current)

    def _recover_record(self) -> bool:
        """A controller that was moved learns of its run from the hosts. True if that trains or is done."""
        run, reports = self.run, [member.report for member in self.members if member.report]
        if (run.number, run.epoch) != (1, 0):
            return False
        keeper = next((one for one in self.members if one.run and not one.hello.ends), None)
        if keeper and not run.terms.id and run.phase == "open":
            run.terms = RunTerms(keeper.run, keeper.hello.signature, keeper.files, [keeper.hello.shared])
            self._store()
        if any(report.stage == "running" for report in reports):
            self._open_window(sum(member.hello.ranks for member in self.members))
            return True
        if any(report.stage == "ended" and not (report.status or report.stopped) for report in reports):
            run.phase, self.expired = "done", None
            self._store()
        return run.phase == "done"

    def _free(self) -> list[HostMember]:
        """The hosts that could join a cohort now."""
        rules = self.config.rules
        listed = (member for member in self.members if rules.discovery or member.host in rules.roster)
        idle = (member for member in listed if member.report and member.report.stage != "running")
        fit = (one for one in idle if not one.is_stopping and one.host not in self.members.gpu_faults)
        return [one for one in fit if self._can_train(one)]

    def _can_train(self, member: HostMember) -> bool:
        """Whether it has the version of the run under way or, with no such run, is pinned to none."""
        if member.hello.unable or not self.run.is_under_way:
            return not (member.run or member.hello.unable) and self._request in ("", member.hello.request)
        return (
            member.run == self.run.terms.id
            if member.run
            else not departures(member.hello, member.files, self.run)
        )

    def _reopen_window(self) -> None:
        self._open_window(sum(peer.ranks for peer in self.run.cohort) or self.run.terms.inherited_ranks)

    def _open_window(self, ranks: int) -> None:
        """`ranks` is how many a run that has begun waits to get back, and 0 for a new run."""
        rules, self.expired = self.config.rules, None
        if cohort := self.run.cohort if self.run.is_under_way else []:
            # Hosts that were added since may lack its version, so they do not raise its quorum.
            hosts, least = {peer.host for peer in cohort}, sum(peer.ranks for peer in cohort)
            roster = tuple(host for host in rules.roster if host in hosts)
            quorum = rules.min_rank_start and min(rules.min_rank_start, least)
            rules = replace(rules, roster=roster, min_rank_start=quorum)
        self.window = (
            Window.resuming(rules, ranks, STRAGGLERS, self.clock) if ranks else Window(rules, self.clock)
        )

    def _drop_attempt(self) -> None:
        if attempt := self._attempt:
            for member in attempt.members:
                member.stop(attempt.forming)
        self._attempt = None

    def _next_run(self, why: str, inherited_ranks: int = 0) -> None:
        self._drop_attempt()
        self.run, self._request = self.run.successor(), ""
        self.run.terms.inherited_ranks = inherited_ranks
        self._store()
        self._reopen_window()
        log.info("The window of run %d opens, %s.", self.run.number, why)

    def _check_window(self) -> None:
        standing = self.window.standing(self.offers())
        if standing == "expired":
            self.expired = self.window.expiry(self.offers())
            log.warning("%s", self.expired.cause)
        elif standing == "closed" and not self._is_switching():
            self._attempt = attempt = _Attempt(
                new_nonce(), self._free(), self.clock() + self.config.stall_timeout
            )
            peers = list(dict.fromkeys(member.hello.ip for member in attempt.members))[:16]
            for member in attempt.members:
                member.send("form", forming=attempt.forming, peers=peers)

    def _is_switching(self) -> bool:
        """Whether a deploy is still on its way through the hosts, so that only some have its new `env`."""
        if self.run.is_under_way or len({member.hello.shared for member in self._free()}) < 2:
            self._mixed_since = None
        elif self._mixed_since is None:
            self._mixed_since = self.clock()
        return self._mixed_since is not None and self.clock() - self._mixed_since < STRAGGLERS

    def _launch(self, attempt: _Attempt) -> None:
        late = [
            member
            for member in attempt.members
            if not member.report or member.report.forming != attempt.forming
        ]
        for member in late if self.clock() > attempt.deadline else ():
            self.members.remove(member, f"it did not get ready in {self.config.stall_timeout:g} s")
        folders = [member.checkpoints for member in attempt.members]
        for member in () if late or are_all_or_none_shared(folders) else attempt.members:
            if member.checkpoints != statistics.mode(folders):
                self.members.remove(member, "its checkpoint folder is no longer the others'")
        if any(member.gone.done() for member in attempt.members):
            self._attempt = None
            for member in attempt.members:
                member.stop(attempt.forming)
            self._open_window(
                sum(m.hello.ranks for m in attempt.members if m.returns or not m.gone.done()) or 1
            )
        elif not late and not driver_holds():  # this machine may be about to reboot
            self._attempt = None
            self._begin(attempt)

    def _begin(self, attempt: _Attempt) -> None:
        run, hellos, first = self.run, [member.hello for member in attempt.members], attempt.members[0].report
        assert first
        if not run.terms.id or run.terms.upgraded:
            signature = next(filter(None, (hello.signature for hello in hellos)), "")
            files = {
                name: sha for one in attempt.members if one.hello.signature for name, sha in one.files.items()
            }
            run.terms = RunTerms(
                run.terms.id or attempt.forming, signature, files, sorted({h.shared for h in hellos})
            )
        run.cohort = [
            Participant(hello.host, hello.identity, hello.ranks, version_of(hello)) for hello in hellos
        ]
        run.phase, run.forming, run.epoch = "training", attempt.forming, run.epoch + 1
        self._store()
        self._monitor = CohortMonitor(run, self.members, self.config.rules, self.clock, restarted=False)
        builds = [build_named(one.build) if one.devices else None for one in hellos]
        vendors = {build.vendor if build else None for build in builds}
        backend = "nccl" if len(vendors) == 1 and None not in vendors else "gloo"
        orders = {"epoch": run.epoch, "hosts": len(hellos), "master": first.ip, "port": first.port}
        orders["ranks"] = sum(one.ranks for one in hellos)
        copies = _copies_among(attempt.members)
        for place, member in enumerate(attempt.members):
            member.pin(run.terms.id)
            own = {**orders, "place": place, "backend": backend}
            member.send("start", forming=attempt.forming, run=run.terms.id, orders=own, copies=copies)
        log.info("Epoch %d of run %d trains on %s.", run.epoch, run.number, ", ".join(h.host for h in hellos))

    def _check_cohort(self) -> None:
        run = self.run
        if not self._monitor.update():
            return
        if all(peer.fate != "running" for peer in run.cohort):
            if parts := run.conclude(self.config.max_tries, self._hangs.get(run.forming)):
                record_runs(self.config.state_dir, "torch", parts)
                self.ended_runs = read_runs(self.config.state_dir, "torch")
            self._open_window(
                sum(peer.ranks for peer in run.cohort if peer.fate != "lost" or self.members.get(peer.host))
                or 1
            )
            log.info("%s", run.error.cause if run.error else f"Run {run.number} is done.")
        self._store()

    def _stop_strays(self) -> None:
        """Stop ranks that are not the cohort's: a host that was given up may come back with some.

        A cohort that was aborted or cancelled has none of its own.
        """
        held = {} if self.run.forming in self._hangs or self.run.terms.cancelled else self.held()
        for member in self.members if self.run.epoch else ():
            report = member.report
            belongs = report and report.forming == self.run.forming and member.host in held
            if report and report.stage == "running" and not (belongs or member.is_stopping):
                is_cancelled = self.run.terms.cancelled and report.forming == self.run.forming
                member.stop(report.forming, save=is_cancelled)

    def _store(self) -> None:
        reports = [member.report for member in self.members if member.report]
        self.history.note(self.run, [one.status for one in reports if one.forming == self.run.forming])
        try:
            self.run.write(self._file)
        except OSError as error:  # a full disk must not end a job
            log.warning("A restart would forget how this run stands. %s", explain_os_error(error))


def _copies_among(members: list[HostMember]) -> Message | None:
    """How hosts that share no checkpoint folder reach each other's. None where they do share it."""
    if len({member.checkpoints for member in members if member.checkpoints}) < len(members):
        return None
    hosts = [(one.host, one.report.ip, one.report.copies_port) for one in members if one.report]
    return {"key": new_nonce(), "hosts": hosts}
