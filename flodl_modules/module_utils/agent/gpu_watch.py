"""Has a service's GPUs looked at once a minute, by a process that then ends, so the agent stays small.

A hung driver then stops only that process, and a stage that keeps crashing is still watched.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from typing import Any, Callable, Mapping, Sequence

from ..base.commands import is_on_path

INTERVAL = 60.0


def has_gpus(settings: Mapping[str, Any], env: Mapping[str, str]) -> bool:
    """Whether a service with these settings may use a card whose health can be read."""
    if "recipe" in settings:
        wanted = settings["recipe"].get("libtorch") != "cpu"
    else:
        wanted = settings.get("device") in ("cuda", "rocm")
    if not wanted or env.get("FLODL_TESTING_GPU_JSON"):
        return False
    return is_on_path("nvidia-smi", env) or any(map(os.path.exists, ("/dev/kfd", "/dev/dxg")))


class GpuWatch:
    """`command` runs one look, which bounds its own waits. Nothing here waits for the driver."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], say: Callable[[str], None]) -> None:
        self._command, self._env, self._say = command, env, say
        self._look: subprocess.Popen[bytes] | None = None
        self._due = 0.0

    def look_in(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds

    def poll(self) -> None:
        if self._look and self._look.poll() is not None:
            self.close()
        if not self._look and time.monotonic() >= self._due:
            self.look_in(INTERVAL)
            with contextlib.suppress(OSError):  # as when memory is short; the next may start
                pipe = subprocess.PIPE
                self._look = subprocess.Popen(
                    self._command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=self._env
                )

    def close(self) -> None:
        """End the look that is under way, if any, and log what it said."""
        if look := self._look:
            assert look.stdout
            with look:
                look.kill()
                os.set_blocking(look.stdout.fileno(), False)  # a stuck child of its own may hold the pipe
                said = (look.stdout.read() or b"").decode(errors="replace").strip()
            if said:
                self._say(said)
        self._look = None
