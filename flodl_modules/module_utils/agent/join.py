"""Joins floDl's launcher, once or again and again. Run as a module, it is a release's service.

Run as a module, it is a release's `join` service.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import signal
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Callable, NoReturn

from ..base.files import read_json, remove, write_json
from ..base.findings import Refusal
from ..base.isolate import as_refusal, isolated
from ..base.layout import FORMAT, Layout
from .recipe import Place, Program, Recipe
from .tether import Tether
from .tunnel import way_to_launcher

BACKOFF = (5, 10, 20, 40, 60)
SETTLED = 120.0  # an attempt this long starts the backoff afresh


@dataclass(frozen=True)
class Attempt:
    recipe: Recipe
    place: Place
    token: str | None
    say: Callable[[str], None]
    deployed: bool = False  # a deploy has installed libtorch and built the source

    def run(self, on_start: Callable[..., None]) -> int:
        """The binary's status, negative for a signal. `on_start` is told which binary has started."""
        program = self._prepare_apart() if self.deployed else self._prepare()
        with way_to_launcher(self.recipe, self.place) as (address, port):
            spec = {
                "host": self.recipe.host,
                "controller_host": address,
                "controller_port": port,
                "salt_hex": self.token,
                **program.facts,
            }
            encoded = (
                json.dumps({key: value for key, value in spec.items() if value is not None}).encode().hex()
            )
            self.say(f"dialing as {self.recipe.host} with {program.command[0]}")
            env = {**program.env, "FLODL_INTERNAL_AGENT_JSON": encoded}
            with Tether(program.command, env=env, cwd=program.cwd) as binary:
                signed = spec.get("model_sig_hex") is not None
                on_start(binary=program.command[0], signed=signed, via=[address, port])
                return binary.wait() or 0

    def _prepare(self) -> Program:
        from .preparation import Preparation

        return Preparation(self.recipe, self.place, self.say, self.deployed).program()

    def _prepare_apart(self) -> Program:
        """In a child, so that the 10 MB of code which it takes do not stay in a service that mostly waits."""
        log = os.dup(2)

        def work() -> dict[str, Any]:
            os.dup2(log, 2)
            os.close(log)
            return asdict(self._prepare())

        try:
            return Program(**isolated(work))
        finally:
            os.close(log)


def say(text: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}", file=sys.stderr, flush=True)


def pause_after(streak: int) -> float:
    """Jittered, so that a fleet which lost its launcher does not dial in step."""
    return BACKOFF[min(streak, len(BACKOFF) - 1)] * random.uniform(0.8, 1.0)


def _stop(number: int, _: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
    sys.exit(128 + number)


def join(
    attempt: Attempt,
    *,
    report: Callable[..., None] = lambda **news: None,
    rest: Callable[[float], None] = time.sleep,
) -> int:
    """The exit code: the binary's, or 1 for a fault that may pass. One that will not is raised."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    streak = 0
    while True:
        started, fault = time.monotonic(), None
        report(phase="preparing")
        try:
            status = attempt.run(functools.partial(report, phase="dialing"))
        except (Refusal, OSError) as error:
            fault = as_refusal(error)
            if fault.permanent or not attempt.recipe.persist:
                raise fault from None
            status = 1
            say(f"error: {fault}")
        if not attempt.recipe.persist:
            return status if status >= 0 else 1
        streak = 0 if time.monotonic() - started > SETTLED else streak
        pause = pause_after(streak)
        streak += 1
        say(f"the attempt ended with status {status}; dialing again in {pause:.0f} s")
        report(phase="resting", status=status, fault=fault and fault.to_json())
        rest(pause)


def _serve(settings_file: Path) -> None:
    release, service, settings = settings_file.parent, settings_file.stem, read_json(settings_file)
    layout = Layout(release.parent.parent)
    record: dict[str, Any] = {"attempt": 0}
    token_file = Path(settings["token_file"])
    token = token_file.read_text() if token_file.exists() else None
    wake = layout.service_file(service, "wake")

    def report(**news: Any) -> None:
        nonlocal record
        if news["phase"] == "preparing":
            record = {"format": FORMAT, "pid": os.getpid(), "attempt": record["attempt"] + 1}
            remove(wake)
        record.update(news, **{f"{news['phase']}_at": time.time()})
        with contextlib.suppress(OSError):
            write_json(layout.service_file(service, "progress"), record)

    def rest(pause: float) -> None:
        """A deploy cuts the pause short. A newer release takes over here, between two runs."""
        resume = time.monotonic() + pause
        while layout.current.resolve().name == release.name:
            if time.monotonic() >= resume or wake.exists():
                return
            time.sleep(0.1)
        sys.exit(0)

    os.chdir(Path.home())
    attempt = Attempt(Recipe(**settings["recipe"]), Place.of(layout), token, say, deployed=True)
    try:
        join(attempt, report=report, rest=rest)
    except Refusal as refusal:
        say(f"error: {refusal}")
        write_json(layout.service_file(service, "fault"), refusal.to_json())
        sys.exit(refusal.exit_code)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
