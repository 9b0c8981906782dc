"""Answers one question of `logs` or `pull` from this host's files, for a cluster that is down.

The control node starts it through SSH. The answers are those that the controller and the agent give.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.runs import no_such_run
from flodl_modules.module_utils.script.record import ScriptStore
from flodl_modules.module_utils.script.workspace import Workspace
from flodl_modules.module_utils.versions.pin import Pin, deployed_version

from ..protocol import Message
from .history import History
from .outputs import Outputs, line


def main(root: str) -> None:
    for block in _answer(Layout(Path(root)), json.loads(sys.stdin.readline())):
        sys.stdout.buffer.write(block)
        sys.stdout.buffer.flush()


def _answer(layout: Layout, question: Message) -> Iterator[bytes]:
    if question["for"] == "history":
        yield line({"history": History(layout.state).runs})
    elif question["for"] == "log":
        yield from _log(History(layout.state), question["run"])
    else:
        pin = Pin.read(layout)
        version = pin.version if pin and not pin.ended else deployed_version(layout)
        delivered = Workspace(ScriptStore(layout), version).delivered() if version else {}
        yield from Outputs(layout).answer(question, delivered)


def _log(history: History, number: int) -> Iterator[bytes]:
    entry, position = history.find("run", number) if number else next(reversed(history.runs), None), 0
    if entry is None:
        yield line({"refusal": no_such_run(number or 1, history.runs).to_json()})
        return
    while (read := history.log_of(entry).read(position))[1] > position:
        lines, position = read
        yield line({"run": entry["run"], "position": position, "lines": lines, "more": True})
    yield line({"done": True, "run": entry["run"], "position": position, "lines": [], "outcome": entry})
