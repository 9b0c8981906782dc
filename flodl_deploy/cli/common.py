"""The options and the output that all commands share."""

from __future__ import annotations

import difflib
import json
import locale
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.diffs import escaped
from flodl_modules.module_utils.base.findings import refuse

from ..config import Cluster, chosen_overlay, find_cluster_file, load_cluster
from ..config.farm import farms_near
from ..config.layers import file_for_farm

FileOption = Annotated[
    Path | None, typer.Option("--file", "-f", help="The cluster file. Default: the nearest fdl.cluster.yml.")
]
EnvOption = Annotated[
    str | None,
    typer.Option("--env", help="Lay fdl.NAME.yml over the file, or take that farm.", metavar="NAME"),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
RunOption = Annotated[
    int | None, typer.Option("--run", min=1, metavar="N", help="A PyTorch run's number. Default: the latest.")
]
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
WIDTH = 20
VERBOSITY = "FLODL_VERBOSITY"  # floDl's: 0 for -q, and 2 to 4 for -v to -vvv
_STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def load(file: Path | None, env: str | None, *, lenient: bool = False) -> Cluster:
    path = file_for_farm(file, env) if file else find_cluster_file(Path.cwd(), env)
    if path is None:
        other = f" or fdl.{name}.yml" if (name := chosen_overlay(env)) else ""
        cause = f"There is no fdl.cluster.yml{other} in {Path.cwd()} or above it."
        fix = "Pass -f FILE, or write a file with `fdl-deploy init`."
        if farms := farms_near(Path.cwd()):
            fix = f"For this project's farm, pass --env {' or --env '.join(farms)}."
        raise refuse("no-cluster-file", cause, fix, permanent=True)
    if env:
        os.environ["FDL_ENV"] = env  # the playbooks read the same overlay
    return load_cluster(Path(os.path.abspath(path)), env, lenient=lenient)


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def note(text: str) -> None:
    """Progress and errors go to standard error."""
    print(text, file=sys.stderr, flush=True)


def progress(text: str) -> None:
    if os.environ.get(VERBOSITY) != "0":
        note(text)


def harmless(text: str) -> str:
    """A host's or a program's words as one line that cannot steer the terminal."""
    return _CONTROL.sub(" ", _STYLE.sub("", text))


def print_lines(text: object, indent: str = "") -> None:
    """Print what a host or a program has said, with each line made harmless."""
    for line in str(text).splitlines():
        print(indent + harmless(line))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    rows = [[harmless(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def unified(result: Mapping[str, Any]) -> str:
    """A `prepared` diff is left out, as it only repeats the steps."""
    given = result.get("diff") or []
    lines: list[str] = []
    for diff in given if isinstance(given, list) else [given]:
        if "after" in diff:
            old, new = (diff[side].splitlines() for side in ("before", "after"))
            lines += difflib.unified_diff(old, new, diff["before_header"], diff["after_header"], lineterm="")
    return "".join(f"{escaped(line)}\n" for line in lines)


def bar(start: float, stop: float, whole: float) -> str:
    """`start:stop` out of `whole`. Any part, however small, fills a cell."""
    full, empty = ("\N{FULL BLOCK}", "\N{MIDDLE DOT}") if _takes_utf8() else "#."
    first = min(WIDTH - 1, math.floor(WIDTH * start / whole + 0.5))
    last = min(WIDTH, max(first + 1, math.floor(WIDTH * stop / whole + 0.5)))
    return empty * first + full * (last - first) + empty * (WIDTH - last)


def _takes_utf8() -> bool:
    """Python writes UTF-8 even under LC_ALL=C, so the locale is asked too."""
    encodings = (sys.stdout.encoding or "", locale.getencoding())
    return all("utf" in name.lower() for name in encodings) and os.environ.get("TERM") != "dumb"
