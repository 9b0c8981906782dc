"""The options and the output that all commands share."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.findings import refuse

from ..config import Cluster, find_cluster_file, load_cluster

FileOption = Annotated[
    Path | None, typer.Option("--file", "-f", help="The cluster file. Default: the nearest fdl.cluster.yml.")
]
EnvOption = Annotated[
    str | None, typer.Option("--env", help="Lay fdl.NAME.yml over the file.", metavar="NAME")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DiffOption = Annotated[bool, typer.Option("--diff", help="Show what changes on each host, secrets masked.")]
ForgetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--forget",
        metavar="HOST",
        help="Give up on a host that has left the file, or on its earlier machine.",
    ),
]
VerboseOption = Annotated[
    int,
    typer.Option(
        "--verbose", "-v", count=True, show_default=False, help="Show Ansible's own output; repeat for more."
    ),
]


def load(file: Path | None, env: str | None, *, lenient: bool = False) -> Cluster:
    path = file or find_cluster_file(Path.cwd())
    if path is None:
        cause = f"There is no fdl.cluster.yml in {Path.cwd()} or above it."
        raise refuse(
            "no-cluster-file", cause, "Pass -f FILE, or write one with `fdl-deploy init`.", permanent=True
        )
    if env:
        os.environ["FDL_ENV"] = env  # the playbooks read the same overlay
    return load_cluster(Path(os.path.abspath(path)), env, lenient=lenient)


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def note(text: str) -> None:
    """Progress and errors go to standard error."""
    print(text, file=sys.stderr, flush=True)
