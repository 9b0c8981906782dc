"""Ends a run's processes with the one that started them, however that one ends."""

from __future__ import annotations

import ctypes
import os
import signal
import sys

from .fleet.keeper import is_alive

STARTER = "FLODL_DEPLOY_PID"  # set by fdl-deploy for its playbook
_PR_SET_PDEATHSIG = 1


def end_with_parent() -> None:
    """Have Linux send SIGTERM when the parent ends. Ansible passes it to its workers, and they to ssh."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)


def end_with_starter() -> None:
    """End the playbook with the fdl-deploy that started it. Under ansible-runner it gets no hangup."""
    if starter := os.environ.pop(STARTER, None):
        end_with_parent()
        if not is_alive(int(starter)):
            sys.exit(1)
