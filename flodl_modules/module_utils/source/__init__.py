"""Fetches a training program's source, and builds it against this host's libtorch."""

from .job import Outcome, ensure_build, stop_build
from .kept import Build, last_build, ready_to_run
from .order import DEFAULT_BUILD, Source

__all__ = [
    "DEFAULT_BUILD",
    "Build",
    "Outcome",
    "Source",
    "ensure_build",
    "last_build",
    "ready_to_run",
    "stop_build",
]
