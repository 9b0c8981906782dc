"""The cluster file of an Ansible run."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from ansible.utils.display import Display

from ..module_utils.findings import Refusal
from .config import Cluster, load_cluster

GROUP = "flodl_cluster"


@functools.cache
def cluster_at(path: str) -> Cluster:
    """Parsed once per run: workers inherit it, so an edit in mid-run cannot split the cluster."""
    return load_cluster(Path(path))


def config_path(variables: Mapping[str, Any], templar: Any) -> str | None:
    path = templar.template(variables.get("flodl_config"))
    return os.path.abspath(os.path.expanduser(str(path))) if path else None


def abort(refusal: Refusal) -> NoReturn:
    """End the whole run. Ansible turns a plugin's exception into a warning and carries on."""
    Display().display(f"ERROR: {refusal}", color="red", stderr=True)
    sys.exit(refusal.exit_code)
