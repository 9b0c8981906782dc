"""A task's own options, laid over those that follow from the cluster file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ..module_utils.base.findings import refuse
from .action import plain


def task_options(from_file: Mapping[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
    """`env` becomes one JSON text, or Ansible would blank each of its values, even "1", in results."""
    options = {**plain(from_file), **{key: value for key, value in plain(task).items() if value is not None}}
    env = options.get("env") or {}
    if not isinstance(env, dict):
        raise refuse("bad-request", "env is not a map.", "Write NAME: value pairs.", permanent=True)
    options = with_case(options)
    env = options.get("env") or {}
    return {**options, "env": json.dumps({name: str(value) for name, value in env.items()}) if env else None}


def with_case(options: Mapping[str, Any]) -> dict[str, Any]:
    """A task's `case` chooses floDl's pointer `.active.CASE`, and leaves the file's `env` in force."""
    rest = {key: value for key, value in options.items() if key != "case"}
    case = options.get("case")
    return {**rest, "env": {**(options.get("env") or {}), "FDL_LIBTORCH_CASE": case}} if case else rest
