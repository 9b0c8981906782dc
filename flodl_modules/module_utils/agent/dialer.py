"""The agent that persists: waits for each window of floDl's launcher, joins it, and records the run."""

from __future__ import annotations

import contextlib
import select
import socket
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from ..base.commands import backoff, ending
from ..base.driver_hold import driver_holds
from ..base.findings import Finding, Refusal, refuse
from ..base.isolate import as_refusal
from ..base.runs import read_runs, record_runs
from .binary import Binary, Running
from .launcher import State, already_joined, is_open, is_same_window, launcher_state, lists, turned_away
from .recipe import Program
from .transcript import Transcript
from .tunnel import LOOPBACK, found_nobody, open_way
from .watch import Watch

BACKOFF = (5, 10, 20, 40, 60)
UNREACHED = 2.0  # the pause while the tunnel's far end is down, as for a reboot
TICK = 0.25
REFRESH = 600.0  # how often an idle agent prepares again, and so notices a lost GPU or a new tree
REFRESH_IF_REFUSED = 60.0
FORGOTTEN = 10.0  # for which an open window may lack a host that it has admitted


class Owner:
    """Who runs the agent. In the foreground nobody listens, and nobody interrupts."""

    def report(self, **news: Any) -> None:
        pass

    def take_wake(self) -> bool:
        """Whether a deploy has asked for a fresh look since the last call."""
        return False

    def is_leaving(self) -> bool:
        """Whether the host is to join no further run."""
        return False

    def gpu_faults(self) -> list[Finding]:
        """What the last look at the host's cards has found."""
        return []


@dataclass(frozen=True)
class _Refused:
    """A window that has turned an offer away. It fails the run for everyone at 1,024 refusals."""

    window: State
    offer: Any
    refusal: Refusal
    until: float  # by when that window has ended, should a new one look the same


class Dialer:
    def __init__(self, binary: Binary, owner: Owner) -> None:
        self._binary, self._owner, self._host = binary, owner, binary.recipe.host
        self._state_folder = binary.place.work / "state"
        self._held = contextlib.ExitStack()
        self._watch: Watch | None = None
        self._program: Program | None = None  # the last that was prepared
        self._signs_again = True
        self._prepares_at = 0.0
        self._proven: Any = None  # the program that was last seen to dial
        self._refused: _Refused | None = None
        self._fault: Refusal | None = None

    def run(self) -> NoReturn:
        """Ends only by raising a permanent fault."""
        streak = 0
        with self._held:
            while True:
                self._take_wake()
                try:
                    if not self._attempt():
                        streak = 0
                        self._wait(self._prepares_at, None)
                except (Refusal, OSError) as error:
                    fault = as_refusal(error)
                    if fault.permanent:
                        raise fault from None
                    if fault.findings[0].code != "tunnel-failed":
                        self._prepares_at = 0.0
                    pause, streak = (
                        (UNREACHED, 0) if found_nobody(fault) else (backoff(BACKOFF, streak), streak + 1)
                    )
                    with contextlib.suppress(Refusal, OSError):  # a tunnel that closes is opened again
                        self._wait(time.monotonic() + pause, fault)

    def _take_wake(self) -> bool:
        if woken := self._owner.take_wake():
            self._program = self._proven = self._refused = None
            if self._watch:
                self._watch.reset()
        return woken

    def _attempt(self) -> bool:
        """Whether it has dialled the launcher."""
        self._owner.report(phase="preparing", fault=self._fault and self._fault.to_json())
        if self._program:  # to prepare again is wasted, or fails, while the launcher's machine is down
            self._open()
        program, watch = self._prepare(), self._open()
        self._owner.report(
            binary=program.command[0],
            signed=program.facts.get("model_sig_hex") is not None,
            stamps=program.stamps,
            via=list(watch.way.address),
        )
        state = self._state()
        deployed = self._binary.deployed  # by hand it dials at once, as `fdl join` does
        if self._may_join(state) or not (deployed or self._proven or is_open(state)):
            self._dial(program, watch, state)
            return True
        if deployed and self._proven != program.identity:
            self._try(program)
        return False

    def _open(self) -> Watch:
        if self._watch is None:
            self._watch = Watch(self._held.enter_context(open_way(self._binary.recipe, self._binary.place)))
        return self._watch

    def _prepare(self) -> Program:
        last = self._program
        if last and time.monotonic() < self._prepares_at and last.is_current():
            return last
        program = self._binary.prepare(None if self._signs_again or self._refused else last)
        if last and last.facts["run_id"] and not program.facts["run_id"]:
            cause = "The source has lost its run manifest, as it does while `fdl publish` replaces the tree."
            raise refuse("nothing-published", cause, "Let that finish. If it has failed, publish again.")
        self._program, self._signs_again = program, False
        self._prepares_at = time.monotonic() + (REFRESH_IF_REFUSED if self._refused else REFRESH)
        return program

    def _state(self) -> State | None:
        try:
            state = self._watch.state() if self._watch else None
        except Refusal:
            assert self._watch
            self._watch.reset()
            self._watch = None
            self._held.close()
            raise
        refused = self._refused
        if refused and not (
            is_same_window(refused.window, state)
            and time.monotonic() < refused.until
            and self._program
            and self._program.facts == refused.offer
        ):
            self._refused = None
        return state

    def _obstacle(self, state: State | None) -> Refusal | None:
        """Why an open window would refuse this host, or should not get it."""
        if faults := driver_holds() or self._owner.gpu_faults():
            return Refusal(faults)
        if is_open(state) and lists(state, self._host):
            return already_joined(self._host)
        return self._refused.refusal if self._refused else None

    def _may_join(self, state: State | None) -> bool:
        return is_open(state) and not self._obstacle(state) and not self._owner.is_leaving()

    def _wait(self, until: float, fault: Refusal | None) -> None:
        """Until then, a window opens or a deploy calls. After a fault, only a new window counts."""
        told: Any = ()
        was_open = fault is not None
        try:
            while True:
                state = self._state()
                shown = fault or self._obstacle(state)
                if told != (told := shown and shown.findings):
                    self._rest(shown)
                may_join = self._may_join(state)
                if (may_join and not was_open) or time.monotonic() >= until:
                    return
                was_open = may_join
                time.sleep(TICK)
                if self._take_wake():
                    return
        finally:
            if fault and told == ():
                self._rest(fault)

    def _rest(self, fault: Refusal | None) -> None:
        if fault and not (self._fault and self._fault.findings == fault.findings):
            self._binary.say(f"error: {fault}")
        self._fault = fault
        self._owner.report(phase="resting", fault=fault and fault.to_json())

    def _try(self, program: Program) -> None:
        """Has the binary dial a port of our own. That shows that it works, and costs the launcher nothing."""
        with socket.create_server((LOOPBACK, 0)) as port:
            with self._binary.followed(program, port.getsockname(), quiet=True) as running:
                self._owner.report(phase="dialing", admitted=[], fault=None)
                status = None
                while status is None and not select.select([port], [], [], 0)[0]:
                    if self._may_join(self._state()):
                        return  # a binary that is slow to start should spend that time on the window
                    status = running.wait(TICK)
            if not select.select([port], [], [], 0)[0]:
                raise _failed(status, running.transcript)
        self._proven = program.identity
        self._binary.say(f"{program.command[0]} is ready, and joins the launcher's next window")

    def _dial(self, program: Program, watch: Watch, before: State | None) -> None:
        self._binary.say(f"dialing as {self._host} with {program.command[0]}")
        number = max((one["run"] for one in read_runs(self._state_folder, "flodl")), default=0) + 1
        running, end = None, "its agent was stopped"
        try:
            with self._binary.followed(program, watch.way.address, quiet=False) as running:
                self._owner.report(phase="dialing", admitted=[], fault=None)
                if holds := driver_holds():  # only now would that deploy see us
                    raise Refusal(holds)
                self._fault = None
                status = self._follow(running, watch, number)
                end = f"its binary {ending(status)}"
        finally:
            watch.reset()
            if running and running.transcript.started:
                run = running.transcript.run(number, self._host, end)
                record_runs(self._state_folder, "flodl", [run])
                self._binary.say(f"run {number}: {run['outcome']}{': ' * bool(run['cause'])}{run['cause']}")
        self._prepares_at, self._signs_again = 0.0, True
        self._judge(program, running.transcript, status, before)

    def _follow(self, running: Running, watch: Watch, number: int) -> int | None:
        """The binary's status. None where it waits for a launcher that is no more, as after a power cut."""
        heard, admitted, listed_at = running.transcript, False, time.monotonic()
        while not heard.started:
            if (status := running.wait(TICK)) is not None:
                return status
            if heard.ranks and not admitted:
                admitted, listed_at = True, time.monotonic()
                self._owner.report(admitted=heard.ranks)
            with contextlib.suppress(Refusal):  # without its tunnel the binary ends by itself
                state = watch.state() if admitted else None
                if state and lists(state, self._host):
                    heard.started |= state["phase"] in ("forming", "training")
                elif is_open(state) and time.monotonic() - listed_at > FORGOTTEN:
                    listed_at, state = time.monotonic(), launcher_state(watch.way.address)
                    if is_open(state) and not lists(state, self._host):
                        return None
        watch.reset()
        self._owner.report(admitted=heard.ranks, run=number)
        record_runs(self._state_folder, "flodl", [heard.run(number, self._host, None)])
        while (status := running.wait(4 * TICK)) is None:
            pass
        return status

    def _judge(self, program: Program, heard: Transcript, status: int | None, before: State | None) -> None:
        """Raises where to dial again at once would fail in the same way."""
        if heard.last_words:
            self._proven = program.identity
        if heard.ranks:
            return
        now = self._state()
        if heard.last_words and not (before and is_open(before) and is_same_window(before, now)):
            return  # the window has closed, or there was none
        if now is None or not (heard.rejection or heard.hung_up):
            raise _failed(status, heard)
        lasts = max(now.get("cap_remaining_secs") or 0, REFRESH_IF_REFUSED)
        self._fault = turned_away(self._host, heard.rejection)
        self._refused = _Refused(now, program.facts, self._fault, time.monotonic() + lasts)
        self._binary.say(f"error: {self._fault}")


def _failed(status: int | None, heard: Transcript) -> Refusal:
    cause = f"The binary {ending(status)} before it could join."
    return refuse("binary-failed", f"{cause} {heard.last_words}".strip(), "See its log.")
