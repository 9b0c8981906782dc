"""Runs other programs and waits for conditions, always with a time limit."""

from __future__ import annotations

import collections
import contextlib
import os
import select
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Mapping, Sequence

from .findings import refuse

KEPT_LINES = 25
LONGEST_LINE = 1 << 20  # of a longer one, the end is kept
SERVICE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # systemd's default


@dataclass(frozen=True)
class Ended:
    status: int
    output: str  # its last lines, both streams together

    @property
    def ok(self) -> bool:
        return self.status == 0


def ending(status: int | None) -> str:
    """How a process has ended, in words that follow its name."""
    return f"was killed by signal {-status}" if status and status < 0 else f"ended with status {status}"


def wait_for(condition: Callable[[], object], timeout: float, pause: float = 0.1) -> bool:
    """Whether the condition came true in time. It is always tried once more at the end."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def backoff(pauses: Sequence[float], failures: int) -> float:
    """The pause after so many earlier failures, less up to a fifth, so that hosts do not retry in step."""
    return pauses[min(failures, len(pauses) - 1)] * (0.8 + 0.2 * os.urandom(1)[0] / 255)


def is_on_path(program: str, env: Mapping[str, str] | None = None) -> bool:
    """For an idle agent, which should not pay for `shutil`."""
    return any(os.access(os.path.join(folder, program), os.X_OK) for folder in os.get_exec_path(env))


def bus_environment() -> dict[str, str]:
    """Lets `systemctl --user` find this user's manager, whatever the login has set."""
    return {**os.environ, "XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}", "LC_ALL": "C"}


def run(
    command: Sequence[str],
    *,
    stall: float,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
    pulse: Callable[[], object] | None = None,
) -> Ended:
    """Run until it ends, or has for `stall` seconds given no output and no change in `pulse`."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
        )
    except OSError as error:
        return Ended(127, f"{command[0]}: {error.strerror}")
    assert process.stdout
    lines: collections.deque[str] = collections.deque(maxlen=KEPT_LINES)
    rest, beat, active = b"", None, time.monotonic()
    try:
        while True:
            if select.select([process.stdout], [], [], min(1.0, stall))[0]:
                block = os.read(process.stdout.fileno(), 1 << 16)
                *whole, rest = (rest + (block or b"\n")).split(b"\n")
                rest = rest[-LONGEST_LINE:]
                for line in filter(None, (raw.decode(errors="replace").rstrip() for raw in whole)):
                    lines.append(line)
                    if on_line:
                        on_line(line)
                if not block:
                    return Ended(process.wait(stall), "\n".join(lines))
                active = time.monotonic()
            elif pulse and beat != (beat := pulse()):
                active = time.monotonic()
            elif time.monotonic() - active > stall:
                raise subprocess.TimeoutExpired(command, stall)
    except subprocess.TimeoutExpired:
        cause = f"{Path(command[0]).name} made no progress for {stall:.0f} s."
        fix = "Check the disk and the network, or raise deploy.stall_timeout."
        raise refuse("stalled", cause, fix, log="\n".join(lines)) from None
    finally:
        process.stdout.close()
        if process.poll() is None:
            with contextlib.suppress(OSError):
                process.send_signal(signal.SIGKILL)
