"""Appends a line of JSON to the file TASK_TIMES for each task on each host: its role, start and end."""

import json
import os
import time
from typing import Any

from ansible.plugins.callback import CallbackBase


class CallbackModule(CallbackBase):
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "aggregate"
    CALLBACK_NAME = "task_times"

    def __init__(self) -> None:
        super().__init__()
        self._starts: dict[str, float] = {}

    def v2_runner_on_start(self, host: Any, task: Any) -> None:
        self._starts[host.name] = time.time()

    def v2_runner_on_ok(self, result: Any) -> None:
        role = result.task.get_name().partition(" : ")[0].removeprefix("flodl.cluster.")
        with open(os.environ["TASK_TIMES"], "a") as stream:
            print(json.dumps([role, self._starts[result.host.name], time.time()]), file=stream)
