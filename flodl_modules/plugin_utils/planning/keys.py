"""Which changes restart a service. A new release leaves alone each one whose key it keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...module_utils.files import digest
from ...module_utils.release import CONTROLLER, TAKEN_UP

_NO_RESTART = (*TAKEN_UP, "peers")  # a node needs its peers only at its start


def keyed(manifest: Mapping[str, Any], service: str, spec: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in spec["settings"].items() if key not in _NO_RESTART}
    if service == CONTROLLER:  # it needs no torch, so either kind of environment will do
        files = [manifest["model_files"], manifest["nodes"].get(CONTROLLER)]
    else:
        files = [manifest["environment"], manifest["nodes"], manifest["model"]["signature"]]
    process = [manifest["app"], manifest["token"], spec["module"], spec["env"], settings]
    return {**spec, "key": digest([*process, files])}
