"""Install the programs and headers that a recipe needs."""

from __future__ import annotations

DOCUMENTATION = r"""
module: packages
short_description: Install the programs and headers that a recipe needs
description:
  - Installs with apt or dnf only what the service's user cannot find. It never removes a package.
  - Without root it changes nothing, and fails with the command that an admin can run.
extends_documentation_fragment: flodl.cluster.account
options:
  programs:
    description: Programs that must be on the service's PATH, such as V(sshfs), V(c++) or V(cargo).
    type: list
    elements: str
    default: []
  headers:
    description: Whether a build needs the headers of the GPU toolkit that goes with O(libtorch).
    type: bool
    default: false
  libtorch:
    description: V(auto) or a variant. By default the active one.
    type: str
  devices:
    description: The indices of the GPUs that count for V(auto). By default all.
    type: list
    elements: int
  home:
    description: The folder that holds C(libtorch/). By default C($FLODL_HOME), else C(~/.flodl).
    type: str
  env:
    description: The job's variables, as a map. They are kept out of logs.
    type: json
  stall_timeout:
    description: Seconds that the package manager, or another that holds its lock, may make no progress.
    type: float
    default: 120
notes:
  - Supports check mode and diff.
  - An option that the task leaves out is filled in from the cluster file.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Install what a CMake build from git needs
  flodl.cluster.packages:
    programs: [git, c++, cmake, make]
  become: true
"""

RETURN = r"""
packages:
  description: What was installed, or in check mode would be.
  returned: success
  type: list
"""

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.tasks.packages import ARGUMENTS, act


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
