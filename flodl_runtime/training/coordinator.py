"""Takes a run from its window through its formings to its end. It acts only in `advance` and on `start`."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from flodl_modules.module_utils.base.files import explain_os_error
from flodl_modules.module_utils.base.findings import Finding, refuse
from flodl_modules.module_utils.base.proof import new_nonce
from flodl_modules.module_utils.system.torch_builds import BUILDS

from ..control.window import Window
from ..process import log
from .config import CohortConfig
from .members import HostMember, HostMembership, departures
from .run import Run, Seat, Terms, version_of
from .watch import Watch

STRAGGLERS = 30.0  # how long a quorum waits for the rest of a cohort that is on its way back


@dataclass(frozen=True)
class _Call:
    """Hosts that have been told to get ready."""

    forming: str
    members: list[HostMember]
    deadline: float


class Coordinator:
    def __init__(self, config: CohortConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self.config = config
        self.clock = clock
        self.started_at = clock()
        self.members = HostMembership(config.rules, clock, lambda: self.run)
        self.expired: Finding | None = None
        self._file = config.state_dir / "run.json"
        self.run = Run.read(self._file)
        self.run.write(self._file)  # a folder that cannot be written should show at once
        self._call: _Call | None = None
        self._mixed_since: float | None = None
        self._watch = Watch(self.run, self.members, config.rules, clock, restarted=True)
        self._reopen_window()

    @property
    def phase(self) -> str:
        if self.run.phase != "open":
            return self.run.phase
        if self.expired or self._call:
            return "failed" if self.expired else "forming"
        return "staging" if self.window.standing(self.seats()) == "staging" else "waiting"

    def seats(self) -> dict[str, int]:
        return {member.host: member.hello.ranks for member in self._free()}

    def held(self) -> dict[str, str]:
        seats = self.run.seats if self.run.phase == "training" else []
        return {seat.host: seat.identity for seat in seats if seat.fate == "running"}

    def start(self, *, again: bool = False, reopen: bool = False) -> None:
        """The operator's word. `again` follows a run's end or stall, and `reopen` an expired window."""
        run, phase = self.run, self.phase
        ended = run.phase in ("done", "failed")
        stalled = run.is_under_way and not self._call and (run.phase == "open" or run.terms.upgraded)
        if again and (ended or stalled):
            self._next_run("on the operator's word")
        elif (again or reopen) and self.expired:
            self._reopen_window()
        elif phase not in ("waiting", "staging") and not reopen:
            fix = "Start a new run with `fdl-deploy start --again`." if ended or self.expired else ""
            raise refuse("window-closed", f"The window is closed: run {self.run.number} is {phase}.", fix)
        elif not reopen:
            self.window.arm(self.seats())
        self.window.armed |= again and self.config.rules.has_quorum(self.seats())
        self.advance()

    def advance(self) -> None:
        if self.run.is_under_way and any(
            m.hello.ends and m.hello.run == self.run.terms.id for m in self.members
        ):
            self._next_run("as `up --force` has ended the last", sum(s.ranks for s in self.run.seats) or 1)
        self._stop_strays()
        if self.run.phase == "training":
            self._follow()
        elif self.run.phase == "failed":
            versions = {seat.host: seat.version for seat in self.run.seats}
            if any(
                versions.get(m.host) not in (None, version_of(m.hello)) for m in self.members if not m.run
            ):
                self._next_run("as a deploy has changed what failed")
        elif self._call:
            self._launch(self._call)
        elif self.run.phase == "open" and not self._inherits() and not self.expired:
            self._mind_window()
        self._mind_pins()

    def _mind_pins(self) -> None:
        """A host that stands by keeps the run's version too, or an edit would cost the run its spare."""
        current = self.run.terms.id if self.run.is_under_way else ""
        for member in self.members:
            if member.report and member.report.stage == "running":
                continue
            if member.run not in ("", current):
                member.unpin()
            elif current and self._can_train(member):
                member.pin(current)

    def _inherits(self) -> bool:
        """A controller that was moved has no record. Its hosts know whether a job runs, or has finished."""
        run, reports = self.run, [member.report for member in self.members if member.report]
        if (run.number, run.epoch) != (1, 0):
            return False
        keeper = next((one for one in self.members if one.run and not one.hello.ends), None)
        if keeper and not run.terms.id and run.phase == "open":
            run.terms = Terms(keeper.run, keeper.hello.signature, keeper.files, [keeper.hello.shared])
            self._store()
        if any(report.stage == "running" for report in reports):
            self._open_window(sum(member.hello.ranks for member in self.members))
            return True
        if any(report.stage == "ended" and not (report.status or report.stopped) for report in reports):
            run.phase, self.expired = "done", None
            self._store()
        return run.phase == "done"

    def _free(self) -> list[HostMember]:
        rules = self.config.rules
        listed = (member for member in self.members if rules.discovery or member.host in rules.roster)
        idle = (member for member in listed if member.report and member.report.stage != "running")
        return list(filter(self._can_train, idle))

    def _can_train(self, member: HostMember) -> bool:
        """Whether it offers the version of the run that is under way or, with none, keeps no run's."""
        if member.hello.unable or not self.run.is_under_way:
            return not (member.run or member.hello.unable)
        return (
            member.run == self.run.terms.id
            if member.run
            else not departures(member.hello, member.files, self.run)
        )

    def _reopen_window(self) -> None:
        self._open_window(sum(seat.ranks for seat in self.run.seats) or self.run.terms.inherited_ranks)

    def _open_window(self, ranks: int) -> None:
        """`ranks` is what a run that has begun hopes to get back."""
        rules, self.expired = self.config.rules, None
        if seats := self.run.seats if self.run.is_under_way else []:
            # Hosts that were added since may lack its version, so they do not raise its quorum.
            hosts, least = {seat.host for seat in seats}, sum(seat.ranks for seat in seats)
            roster = tuple(host for host in rules.roster if host in hosts)
            quorum = rules.min_rank_start and min(rules.min_rank_start, least)
            rules = replace(rules, roster=roster, min_rank_start=quorum)
        self.window = (
            Window.resuming(rules, ranks, STRAGGLERS, self.clock) if ranks else Window(rules, self.clock)
        )

    def _next_run(self, why: str, inherited_ranks: int = 0) -> None:
        if call := self._call:
            for member in call.members:
                member.stop(call.forming)
        self.run, self._call = self.run.successor(), None
        self.run.terms.inherited_ranks = inherited_ranks
        self._store()
        self._reopen_window()
        log.info("The window of run %d opens, %s.", self.run.number, why)

    def _mind_window(self) -> None:
        standing = self.window.standing(self.seats())
        if standing == "expired":
            self.expired = self.window.expiry(self.seats())
            log.warning("%s", self.expired.cause)
        elif standing == "closed" and not self._is_switching():
            self._call = call = _Call(new_nonce(), self._free(), self.clock() + self.config.stall_timeout)
            peers = list(dict.fromkeys(member.hello.ip for member in call.members))[:16]
            for member in call.members:
                member.send("form", forming=call.forming, peers=peers)

    def _is_switching(self) -> bool:
        """A deploy reaches hosts one by one, and a run should not begin on half of its new `env`."""
        if self.run.is_under_way or len({member.hello.shared for member in self._free()}) < 2:
            self._mixed_since = None
        elif self._mixed_since is None:
            self._mixed_since = self.clock()
        return self._mixed_since is not None and self.clock() - self._mixed_since < STRAGGLERS

    def _launch(self, call: _Call) -> None:
        late = [
            member for member in call.members if not member.report or member.report.forming != call.forming
        ]
        for member in late if self.clock() > call.deadline else ():
            self.members.remove(member, f"it did not get ready in {self.config.stall_timeout:g} s")
        for member in () if late else call.members:
            if member.checkpoints != call.members[0].checkpoints:
                self.members.remove(member, "its checkpoint folder is no longer the others'")
        if any(member.gone.done() for member in call.members):
            self._call = None
            for member in call.members:
                member.stop(call.forming)
            self._open_window(sum(m.hello.ranks for m in call.members if m.returns or not m.gone.done()) or 1)
        elif not late:
            self._call = None
            self._begin(call)

    def _begin(self, call: _Call) -> None:
        run, hellos, first = self.run, [member.hello for member in call.members], call.members[0].report
        assert first
        if not run.terms.id or run.terms.upgraded:
            signature = next(filter(None, (hello.signature for hello in hellos)), "")
            files = {
                name: sha for one in call.members if one.hello.signature for name, sha in one.files.items()
            }
            run.terms = Terms(
                run.terms.id or call.forming, signature, files, sorted({h.shared for h in hellos})
            )
        run.seats = [Seat(hello.host, hello.identity, hello.ranks, version_of(hello)) for hello in hellos]
        run.phase, run.forming, run.epoch = "training", call.forming, run.epoch + 1
        self._store()
        self._watch = Watch(run, self.members, self.config.rules, self.clock, restarted=False)
        vendors = {
            BUILDS[one.build].vendor if one.devices and one.build in BUILDS else None for one in hellos
        }
        backend = "nccl" if len(vendors) == 1 and None not in vendors else "gloo"
        orders = {"epoch": run.epoch, "hosts": len(hellos), "master": first.ip, "port": first.port}
        for place, member in enumerate(call.members):
            member.pin(run.terms.id)
            member.send("start", forming=call.forming, orders={**orders, "place": place, "backend": backend})
        log.info("Epoch %d of run %d trains on %s.", run.epoch, run.number, ", ".join(h.host for h in hellos))

    def _follow(self) -> None:
        run = self.run
        if not self._watch.look():
            return
        if all(seat.fate != "running" for seat in run.seats):
            run.conclude(self.config.max_tries)
            self._open_window(
                sum(seat.ranks for seat in run.seats if seat.fate != "lost" or self.members.get(seat.host))
                or 1
            )
            log.info("%s", run.error.cause if run.error else f"Run {run.number} is done.")
        self._store()

    def _stop_strays(self) -> None:
        """A host that was given up may come back with its ranks still waiting for the others."""
        held = self.held()
        for member in self.members if self.run.epoch else ():
            report = member.report
            belongs = report and report.forming == self.run.forming and member.host in held
            if report and report.stage == "running" and not belongs:
                member.stop(report.forming)

    def _store(self) -> None:
        try:
            self.run.write(self._file)
        except OSError as error:  # a full disk must not end a job
            log.warning("A restart would forget how this run stands. %s", explain_os_error(error))
