"""Runs one of our functions in a release's own Python and code.

Whoever asks a controller must speak that release's protocol, which across an upgrade or a rollback is not
this module's. The release's Python also has TLS 1.3, which Apple's own lacks.
"""

from __future__ import annotations

import json
import subprocess
from typing import Any, Callable

from .findings import Refusal, damaged_records, refuse
from .layout import APP, Layout

_CALL = """
import importlib, json, pathlib, sys
app, root, module, function, arguments, options = json.load(sys.stdin)
sys.path.insert(0, app)
module = importlib.import_module("flodl_modules.module_utils." + module)
try:
    reply = {"result": getattr(module, function)(module.Layout(pathlib.Path(root)), *arguments, **options)}
except module.Refusal as refusal:
    reply = {"refusal": refusal.to_json()}
reply["damaged"] = getattr(sys.modules[module.Refusal.__module__], "damaged_records", [])
json.dump(reply, sys.stdout)
"""


def in_release(
    layout: Layout, function: Callable[..., Any], *arguments: Any, release: str | None = None, **options: Any
) -> Any:
    """`function(layout, ...)`, as the active release or the one named has it. It must bound its own waits.

    So such a function keeps its module, name and parameters from one released version to the next, and
    that module has `Layout` and `Refusal`.
    """
    folder = layout.releases / release if release else layout.current.resolve()
    if not folder.is_dir():
        raise refuse("no-release", "This host has no active release.", "Run the whole deploy.")
    module = function.__module__.rpartition("module_utils.")[2]
    call = [str(folder / APP), str(layout.root), module, function.__name__, arguments, options]
    command = [str(folder / "env/bin/python"), "-I", "-c", _CALL]
    ended = subprocess.run(command, input=json.dumps(call).encode(), capture_output=True, check=False)
    if ended.returncode:
        cause, log = f"The code of release {folder.name} cannot run.", ended.stderr.decode(errors="replace")
        raise refuse("agent-not-started", cause, "Run the whole deploy, which restores it.", log=log[-2000:])
    reply = json.loads(ended.stdout)
    damaged_records.note(reply["damaged"])
    if "refusal" in reply:
        raise Refusal.from_json(reply["refusal"])
    return reply["result"]
