"""`deploy.launcher`: a command of the user's that each host runs in place of torchrun."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Mapping

from ..base.findings import refuse

# What its words may hold. They are in its environment too.
VARIABLES = (
    "NODE_RANK",
    "NNODES",
    "NODE_ADDR",
    "MASTER_ADDR",
    "MASTER_PORT",
    "NPROC_PER_NODE",
    "NPROC_TOTAL",
)


def search_path(python: Path, env: Mapping[str, str]) -> str:
    return f"{python.parent}:{env.get('PATH') or os.defpath}"


def require_launcher(program: str, python: Path, cwd: Path, env: Mapping[str, str]) -> None:
    """Refuses a launcher's first word unless it names a program."""
    if not shutil.which(str(cwd / program) if "/" in program else program, path=search_path(python, env)):
        places = "" if "/" in program else f" in {python.parent} or on PATH"
        cause = f"deploy.launcher starts {program}, and there is no such program{places}."
        fix = "Add its package to the script's requirements, or give the path of an executable file."
        raise refuse("launcher-missing", cause, fix, permanent=True)
