"""Joins floDl's launcher, once or again and again. Run as a module, it is a release's `join` service."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from ..base.files import read_json, remove, write_json
from ..base.findings import Finding, Refusal
from ..base.gpu_faults import read_faults
from ..base.isolate import as_refusal, isolated
from ..base.layout import FORMAT, Layout
from .binary import Binary
from .dialer import Dialer, Owner
from .recipe import Place, Recipe
from .tunnel import way_to_launcher


def say(text: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}", file=sys.stderr, flush=True)


def _stop(number: int, _: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
    sys.exit(128 + number)


def join(binary: Binary, owner: Owner | None = None) -> int:
    """The binary's exit code, or 1 if a signal ended it. With `persist` only a permanent fault ends it."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _stop)
    if binary.recipe.persist:
        Dialer(binary, owner or Owner()).run()
    try:
        program = binary.prepare()
        with way_to_launcher(binary.recipe, binary.place) as address:
            say(f"dialing as {binary.recipe.host} with {program.command[0]}")
            with binary.start(program, address) as tether:
                status = tether.wait() or 0
    except OSError as error:
        raise as_refusal(error) from None
    return status if status >= 0 else 1


class _Service(Owner):
    """Tells deploys how the agent stands, and gives way to a newer release between two runs."""

    def __init__(self, layout: Layout, service: str, release: str) -> None:
        self._layout, self._release, self._current = layout, release, str(layout.current)
        self._progress, self._wake = (layout.service_file(service, kind) for kind in ("progress", "wake"))
        self._health = layout.service_file(service, "health")
        self._news: dict[str, Any] = {"attempt": 0}

    def report(self, **news: Any) -> None:
        if news.get("phase") == "preparing":
            self._news = {"format": FORMAT, "pid": os.getpid(), "attempt": self._news["attempt"] + 1}
        self._news.update(news, **({f"{news['phase']}_at": time.time()} if "phase" in news else {}))
        with contextlib.suppress(OSError):
            write_json(self._progress, self._news)

    def take_wake(self) -> bool:
        with contextlib.suppress(OSError):
            if os.path.basename(os.readlink(self._current)) != self._release:
                sys.exit(0)  # the supervisor goes on with the active release
        return os.path.exists(self._wake) and remove(self._wake)

    def is_leaving(self) -> bool:
        return self._layout.retiring.exists()

    def gpu_faults(self) -> list[Finding]:
        return read_faults(self._health)


def _serve(settings_file: Path) -> None:
    def check() -> None:
        from ..install.release import require_intact_settings  # in a child, so an idle agent does not pay

        require_intact_settings(settings_file)

    release, service, layout = settings_file.parent, settings_file.stem, Layout(settings_file.parents[2])
    try:
        isolated(check)
        settings = read_json(settings_file)
        token_file = Path(settings["token_file"])
        token = token_file.read_text() if token_file.exists() else None
        os.chdir(Path.home())
        binary = Binary(Recipe(**settings["recipe"]), Place.of(layout), token, say, deployed=True)
        join(binary, _Service(layout, service, release.name))
    except Refusal as refusal:
        say(f"error: {refusal}")
        write_json(layout.service_file(service, "fault"), refusal.to_json())
        sys.exit(refusal.exit_code)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
