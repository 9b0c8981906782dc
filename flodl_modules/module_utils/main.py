"""The entry point of a release's app.pyz."""

from __future__ import annotations

import os
import runpy
import sys
import threading
from pathlib import Path

from .base.layout import Layout


def main() -> None:
    verb, *arguments = sys.argv[1:]
    if verb == "agent":
        from .agent.supervisor import supervise

        root, service = arguments
        supervise(Layout(Path(root)), service)
    elif verb == "check":
        pass  # to have come this far shows that an agent can start
    elif verb == "boot":
        from .image.boot import boot  # which no other verb should pay for

        boot(*arguments)
    else:
        threading.Thread(target=_end_with_agent, daemon=True).start()
        sys.argv = arguments
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def _end_with_agent() -> None:
    """The agent holds our standard input open. Without this, killing it would leave our port taken."""
    while os.read(0, 1):
        pass
    os._exit(1)
