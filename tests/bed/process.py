"""Running this machine's tools and waiting for their effects, always with a deadline."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

StrPath = str | os.PathLike[str]
T = TypeVar("T")

PATIENCE = 240.0  # seconds. Only a test that fails waits this long, so it allows for a loaded machine.
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What the bed's own programs run with, whatever a test has done to os.environ.
OWN_ENV = {"PATH": SYSTEM_PATH, "PYTHONPATH": str(Path(__file__).parents[2])}
# Hosts share the kernel, so their root must stay off its clock, modules and log.
WITHOUT_KERNEL_RIGHTS = ["setpriv", "--bounding-set=-sys_time,-sys_module,-sys_rawio,-syslog,-wake_alarm"]


class BedError(RuntimeError):
    """The bed itself failed, as opposed to a command that a test ran in it."""


class CommandFailed(subprocess.CalledProcessError):
    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.stdout}{self.stderr}"


def tool(name: str) -> str:
    """The full path of a system program, for command lines that run under a caller's PATH."""
    path = shutil.which(name, path=SYSTEM_PATH)
    if path is None:
        raise BedError(f"{name} is not installed")
    return path


def own_program(module: str, *arguments: StrPath) -> list[StrPath]:
    """The command line that runs one of this package's modules. It needs OWN_ENV."""
    return [sys.executable, "-SPB", "-m", f"{__package__}.{module}", *arguments]


def capture(
    argv: Sequence[StrPath],
    *,
    env: Mapping[str, str] | None = OWN_ENV,
    cwd: StrPath | None = None,
    input: str | None = None,
    timeout: float = PATIENCE,
    check: bool = True,
) -> subprocess.CompletedProcess[str]:
    """Like subprocess.run, but a timeout ends the whole process group.

    Output goes to files: with pipes, a child left in the background would hold up the return.
    """
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:

        def outputs() -> list[str]:
            return [Path(f"/proc/self/fd/{f.fileno()}").read_text(errors="replace") for f in (out, err)]

        stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
        with subprocess.Popen(
            argv, env=env, cwd=cwd, stdin=stdin, stdout=out, stderr=err, text=True, start_new_session=True
        ) as process:
            try:
                process.communicate(input, timeout)
            except BaseException as error:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                if isinstance(error, subprocess.TimeoutExpired):
                    error.add_note("".join(outputs())[-4000:])
                raise
        stdout, stderr = outputs()
    if check and process.returncode != 0:
        raise CommandFailed(process.returncode, argv, stdout, stderr)
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)


def wait_until(condition: Callable[[], T], what: str, timeout: float = PATIENCE) -> T:
    """The condition's first true value. It is asked ever less often, or the asking would take a core."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise BedError(f"Waited {timeout:g} s for {what}")
        time.sleep(min(0.02 + waited / 20, 0.5))
    return value
