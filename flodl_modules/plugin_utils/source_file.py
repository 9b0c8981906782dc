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

from flodl_deploy.config import Cluster, load_cluster

from ..module_utils.base.findings import Refusal

GROUP = "flodl_cluster"
LENIENT = ("teardown", "status", "logs")  # the playbooks that only need to reach what is deployed


@functools.cache
def is_lenient() -> bool:
    """Whether this run has only playbooks that go on despite a harmless fault in the file."""
    given = context.CLIARGS.get("args")
    playbooks = given if isinstance(given, list | tuple) else ()
    return bool(playbooks) and all(map(_is_lenient_playbook, playbooks))


def _is_lenient_playbook(given: str) -> bool:
    file = Path(given).resolve()
    is_ours = file.parent.name == "playbooks" and (file.parents[1] / "roles/teardown").is_dir()
    return given in (f"flodl.cluster.{name}" for name in LENIENT) or (is_ours and file.stem in LENIENT)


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
