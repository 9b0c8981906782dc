"""Takes a cluster's lock and keeps it until the playbook ends. A program of its own, to outlive its task.

It reads its order as JSON, and reports in lines of JSON until the lock is taken. The lock is held on two
hosts, the first that answer of a list that every control node sorts alike. Two runs thus meet on one of them
even if their files differ by a host, or one of them cannot reach a host.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

COPIES = 2
SILENCE = 30.0  # after which a host frees the lock of a control node that has vanished
BEAT = 2.0
HEDGE = 1.5  # after which further hosts are tried too
GRACE = 3.0  # that a host gets when later ones have answered
LOGIN = 20.0
TICK = 0.1


class Session:
    """A connection to the process that holds a copy of the lock on one host."""

    def __init__(self, host: str, command: Sequence[str], greeting: str) -> None:
        self.host = host
        self.ready = self.holds = self.ended = False
        self._unread = b""
        self._answers: list[str] = []
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0
        )
        self.tell(greeting)

    def fileno(self) -> int:
        assert self._process.stdout
        return self._process.stdout.fileno()

    def tell(self, word: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(f"{word}\n".encode())

    def hear(self) -> None:
        block = os.read(self.fileno(), 4096)
        self.ended = not block
        *lines, self._unread = (self._unread[-4096:] + block).split(b"\n")
        said = [line.decode(errors="replace").strip() for line in lines if line.startswith(b"flodl-lock ")]
        self.ready |= "flodl-lock ready" in said
        self._answers += [line.partition(" ")[2] for line in said if line != "flodl-lock ready"]

    def take(self) -> str | None:
        """Ask for the lock, and return its holder's label if it is held. A silent host counts as ended."""
        self.tell("take")
        deadline = time.monotonic() + LOGIN
        while not (self._answers or self.ended):
            listen([self])
            self.ended |= time.monotonic() > deadline
        verb, _, label = self._answers.pop().partition(" ") if self._answers else ("", "", "")
        self.holds = verb == "taken"
        return str(json.loads(label)) if verb == "held" else None

    def close(self) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.close()
        self._process.stdout.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5 if self.ready and not self.ended else 0)
        self._process.kill()


def listen(sessions: Sequence[Session]) -> None:
    for session in select.select([one for one in sessions if not one.ended], [], [], TICK)[0]:
        session.hear()


def is_alive(pid: int) -> bool:
    """A process that has ended is dead even if nobody has collected it."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b") ")[2][:1] not in (b"Z", b"X")
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


class Keeper:
    def __init__(self, order: dict[str, Any]) -> None:
        self.order, self.label = order, order["label"]
        self.sessions: list[Session] = []
        self._beaten = time.monotonic()

    def tick(self) -> None:
        """Read the sessions and send heartbeats. Exit if the playbook has ended."""
        listen(self.sessions)
        if not is_alive(self.order["pid"]):
            sys.exit()
        if time.monotonic() - self._beaten > BEAT:
            self._beaten = time.monotonic()
            for session in self.sessions:
                session.tell("beat")

    def connect(self) -> None:
        """Open sessions to the first hosts that answer. Open ones count, wherever they are in the list."""
        order, began = self.order, time.monotonic()
        greeting = json.dumps({"name": order["name"], "label": self.label, "silence": order["silence"]})
        self._keep([one for one in self.sessions if not one.ended])
        untried = [place for place in order["places"] if place[0] not in self.hosts]
        while time.monotonic() - began < LOGIN:
            waited, live = time.monotonic() - began, [one for one in self.sessions if not one.ended]
            enough = sum(one.ready for one in live) >= COPIES
            if untried and not enough and (len(live) < COPIES or waited > HEDGE):
                host, command = untried.pop(0)
                with contextlib.suppress(OSError):
                    self.sessions.append(Session(host, command, greeting))
            elif all(one.ready for one in live[:COPIES]) or (waited > GRACE and any(o.ready for o in live)):
                break
            else:
                self.tick()
        self._keep([one for one in self.sessions if one.ready and not one.ended][:COPIES])

    @property
    def hosts(self) -> list[str]:
        return [session.host for session in self.sessions]

    def _keep(self, sessions: list[Session]) -> None:
        for session in self.sessions:
            if session not in sessions:
                session.close()
        self.sessions = sessions

    def _pause(self, seconds: float) -> None:
        resume = time.monotonic() + seconds
        while time.monotonic() < resume:
            self.tick()

    def _obstacle(self) -> dict[str, str] | None:
        """Take the copies in turn. Stop at the first that another run holds, and return who and where."""
        if not self.sessions or any(one.ended for one in self.sessions):
            self.connect()
        for session in self.sessions:
            if (holder := session.take()) not in (None, self.label):
                return {"holder": str(holder), "on": session.host}
        return None

    def acquire(self, report: Callable[..., None]) -> bool:
        """Take all copies or none, so that two runs never wait for each other."""
        deadline, told = time.monotonic() + self.order["wait"], None
        while other := self._obstacle():
            for session in self.sessions:
                session.tell("drop")
            if time.monotonic() >= deadline:
                report(outcome="busy", **other)
                return False
            if other["holder"] not in ("", told):
                told = other["holder"]
                report(outcome="waiting", **other)
            self._pause(random.uniform(0.3, 1.0))
        report(outcome="taken", hosts=[one.host for one in self.sessions if not one.ended])
        return True

    def keep(self) -> None:
        """Hold the lock, and take a lost copy again. If another run has it by then, end our playbook."""
        lapses = 0  # a run that waits holds a copy for a moment, so one refusal proves nothing
        while lapses < 3:
            self._pause(TICK if self.sessions else 5 * BEAT)
            # Our own earlier session may hold a copy until its silence runs out, so we ask again.
            if not self.sessions or not all(one.holds and not one.ended for one in self.sessions):
                lapses = lapses + 1 if self._obstacle() else 0
                self._pause(random.uniform(0.2, 0.5))
        with contextlib.suppress(OSError), open(f"/proc/{self.order['pid']}/fd/2", "a") as stream:
            stream.write(f"\n{self.order['lost']}\n")
        os.kill(self.order["pid"], signal.SIGTERM)


def main() -> None:
    keeper = Keeper(json.loads(sys.stdin.readline()))
    try:
        if keeper.acquire(lambda **news: print(json.dumps(news), flush=True)):
            keeper.keep()
    finally:
        for session in keeper.sessions:
            session.close()


if __name__ == "__main__":
    main()
