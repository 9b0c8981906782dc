"""Reports whether a host is ready."""

from __future__ import annotations

DOCUMENTATION = r"""
module: probe
short_description: Report whether a host is ready to run a job
description:
  - Looks at GPUs, libtorch, NCCL, the data path, RAM, disks and needed programs, by floDl's rules.
  - Every look runs as O(user) with O(env), and is given up after O(timeout) seconds.
  - Changes nothing. The role C(flodl.cluster.probe) adds the cluster file and the checks across hosts.
extends_documentation_fragment: flodl.cluster.account
options:
  cpu:
    description: Do not require a GPU.
    type: bool
  skip_mount:
    description: Do not look at the data path.
    type: bool
  skip_libtorch:
    description: Do not look for libtorch or NCCL.
    type: bool
  data_path:
    description: The data path. Unset, C(/flodl/data) is tried, and its absence only warns.
    type: str
  libtorch_path:
    description: A variant's folder, a folder that holds C(.active), or such a file.
    type: str
  docker:
    description: The compose service that brings NCCL, which is then not sought on the host.
    type: str
  strict:
    description: Count warnings as errors.
    type: bool
  timeout:
    description: Seconds that each look may take. Unset, 20.
    type: float
  env:
    description: Environment variables that the job will have. They are not logged.
    type: dict
  require_ready:
    description: Fail when the host is not ready. RV(report) is returned either way.
    type: bool
    default: true
  request:
    description: What the role derives from the cluster file. Its keys are not a stable interface.
    type: dict
    default: {}
attributes:
  check_mode:
    description: Runs in check mode as it does otherwise.
    support: full
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Stop here unless the host can train
  flodl.cluster.probe:
    data_path: /mnt/data
    user: trainer
"""

RETURN = r"""
report:
  description: floDl's report with our additions, as in C(schemas/probe.schema.json).
  returned: always, unless the call itself is wrong
  type: dict
"""

from typing import Any

from ..module_utils.base.entry import ACCOUNT_ARGUMENTS, finish
from ..module_utils.base.findings import Refusal
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.probe.report import errors_of
from ..module_utils.probe.survey import examine, sparing_forks, with_listener

ARGUMENTS = {
    **ACCOUNT_ARGUMENTS,
    **{name: {"type": "bool"} for name in ("cpu", "skip_mount", "skip_libtorch", "strict")},
    **{name: {"type": "str"} for name in ("data_path", "libtorch_path", "docker")},
    "timeout": {"type": "float"},
    "env": {"type": "dict"},
    "require_ready": {"type": "bool", "default": True},
    "request": {"type": "dict", "default": {}},
}


def main() -> None:
    module = UnloggedModule(ARGUMENTS, supports_check_mode=True)
    given = {name: value for name, value in module.params.items() if value is not None}
    module.params = {}  # or the result would repeat them
    require_ready, request = given.pop("require_ready"), given.pop("request")

    def work() -> dict[str, Any]:
        settings = {**request, **given}
        report = with_listener(settings, sparing_forks(settings, lambda: examine(settings)))
        if report["ready"] or not require_ready:
            return {"changed": False, "report": report}
        refusal = Refusal(errors_of(report))
        return {"failed": True, "msg": str(refusal), "refusal": refusal.to_json(), "report": report}

    finish(module, work)


if __name__ == "__main__":
    main()
