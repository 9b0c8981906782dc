"""Install and activate a libtorch variant."""

from __future__ import annotations

DOCUMENTATION = r"""
module: libtorch
short_description: Install and activate a libtorch variant
description:
  - Uses floDl's layout. The control node downloads the archive once and sends it to each host that lacks it.
  - A variant is activated only after it has loaded, and only if it covers the host's GPUs.
extends_documentation_fragment: flodl.cluster.account
options:
  variant:
    description:
      - V(auto), a download such as V(cpu), V(cu128) or V(rocm7.0), or a folder such as V(builds/sm61), which
        is only verified. Without one, here or in the cluster file, the task is skipped.
    type: str
  home:
    description: The folder that holds C(libtorch/). By default C($FLODL_HOME), else C(~/.flodl).
    type: str
  mirror:
    description: A URL with the paths of PyTorch's download site, or a folder on the control node.
    type: str
  wheel:
    description: Take libtorch from torch's wheel. A version, or the path of a wheel on the control node.
    type: str
  sha256:
    description: By variant, the SHA-256 that its archive must have, or a list of those allowed.
    type: dict
    default: {}
  direct:
    description: Have the host download for itself. Paths in O(mirror) and O(wheel) are then the host's.
    type: bool
    default: false
  devices:
    description: The indices of the GPUs that count. By default all.
    type: list
    elements: int
  switch:
    description: Whether to rewrite an C(.active) that names another variant.
    type: bool
    default: true
  env:
    description: The job's variables, under which GPUs are detected and the library is loaded.
    type: dict
    default: {}
  stall_timeout:
    description: Seconds that any step may make no progress.
    type: float
    default: 120
  archives:
    description: The C(name) and C(sha256) of each file that has been sent. The action plugin sets it.
    type: list
    elements: dict
    default: []
  host:
    description: This host's name, which keeps its transfer apart from others in a shared home.
    type: str
    default: ""
  cluster:
    description: The cluster that uses it. Only what is installed for a cluster is pruned and purged.
    type: str
  cluster_home:
    description: The folder that holds the state of O(cluster).
    type: str
  case:
    description: Chooses floDl's pointer C(.active.CASE), by adding C(FDL_LIBTORCH_CASE) to O(env).
    type: str
notes:
  - Supports check mode and diff.
  - An option that the task leaves out is filled in from the cluster file.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Install the libtorch that suits this host
  flodl.cluster.libtorch:
    variant: auto
    mirror: https://mirror.example.org/libtorch
"""

RETURN = r"""
libtorch:
  description: The variant's C(name), C(folder), C(vendor) and C(identity), which changes when it does.
  returned: when it is installed
  type: dict
steps:
  description: What was done, or in check mode would be.
  returned: success
  type: list
why:
  description: What V(auto) chose, and why.
  returned: success
  type: str
"""

from ..module_utils.base.entry import finish
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.tasks.libtorch import ARGUMENTS, act


def main() -> None:
    module = UnloggedModule({**ARGUMENTS, "case": {"type": "str"}}, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
