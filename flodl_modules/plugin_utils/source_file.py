"""The cluster file of an Ansible run."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from ansible import context
from ansible.utils.display import Display

from ..module_utils.findings import Refusal
from .config import Cluster, load_cluster

GROUP = "flodl_cluster"
LENIENT = ("teardown", "status", "logs")  # the playbooks that only need to reach what is deployed
PLAYBOOKS = Path(__file__).resolve().parents[2] / "playbooks"


@functools.cache
def is_lenient() -> bool:
    """Whether this run has only playbooks that go on despite a harmless fault in the file."""
    ours = {*(f"flodl.cluster.{name}" for name in LENIENT), *(PLAYBOOKS / f"{name}.yml" for name in LENIENT)}
    given = context.CLIARGS.get("args")
    playbooks = given if isinstance(given, list | tuple) else ()
    return bool(playbooks) and all(one in ours or Path(one).resolve() in ours for one in playbooks)


@functools.cache
def cluster_at(path: str) -> Cluster:
    """Parsed once per run: workers inherit it, so an edit in mid-run cannot split the cluster."""
    return load_cluster(Path(path), lenient=is_lenient())


def config_path(variables: Mapping[str, Any], templar: Any) -> str | None:
    path = templar.template(variables.get("flodl_config"))
    return os.path.abspath(os.path.expanduser(str(path))) if path else None


def abort(refusal: Refusal) -> NoReturn:
    """End the whole run. Ansible turns a plugin's exception into a warning and carries on."""
    Display().display(f"ERROR: {refusal}", color="red", stderr=True)
    sys.exit(refusal.exit_code)
