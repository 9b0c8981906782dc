"""Kills the playbook, workers and all, during the first task that no earlier run was killed at.

INTERRUPTED names the file that lists those tasks. If INTERRUPT_AT is set, only the tasks that it matches
count. The kill comes after a seeded delay, or with the task's first result if that is sooner.
"""

import contextlib
import os
import random
import re
import signal
import threading
from pathlib import Path

from ansible.plugins.callback import CallbackBase


def family(pid):
    children = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            children += file.read_text().split()
    return [*(one for child in children for one in family(int(child))), pid]


class CallbackModule(CallbackBase):
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "aggregate"
    CALLBACK_NAME = "interrupt"

    def __init__(self):
        super().__init__()
        self.file = Path(os.environ["INTERRUPTED"])
        self.passed = self.file.read_text().splitlines()
        self.timers, self.lock = {}, threading.Lock()

    def v2_runner_on_start(self, host, task):
        name = task.get_name()
        wanted = re.search(os.environ.get("INTERRUPT_AT", ""), task.action)
        if wanted and name not in self.passed and not re.search("include_|validate_arg", task.action):
            timer = threading.Timer(random.Random(name).uniform(0.2, 1.0), self.kill, [name])
            timer.daemon = True
            self.timers[host.name, task._uuid] = timer
            timer.start()

    def v2_runner_on_skipped(self, result):
        if timer := self.timers.pop((result.host.name, result.task._uuid), None):
            timer.cancel()

    def v2_runner_on_ok(self, result):
        if timer := self.timers.get((result.host.name, result.task._uuid)):
            self.kill(*timer.args)

    def kill(self, name):
        with self.lock:
            self.file.write_text("".join(f"{one}\n" for one in [*self.passed, name]))
            for pid in family(os.getpid()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
