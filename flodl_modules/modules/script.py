"""Prepare a torchrun script."""

from __future__ import annotations

DOCUMENTATION = r"""
module: script
short_description: Prepare a torchrun script and its environment
description:
  - Fetches the script or finds it on the host, and reads its C(requirements.txt) or C(uv.lock).
  - The action plugin then builds an environment with those and the torch build that fits the host.
  - A running job is left alone. The agent takes the new script up when its cohort next forms.
extends_documentation_fragment: flodl.cluster.site
options:
  builds:
    description: The torch builds to install, each in its own environment. By default the one that fits.
    type: list
    elements: str
  key:
    description: Names the record that the agent reads. The action plugin sets it, as it does all below.
    type: str
    required: true
  bin:
    description: The script's path on the host.
    type: str
  source:
    description: Where to fetch the script from, as C(from_), C(cwd), C(build) and C(bin).
    type: dict
  sent:
    description: For a source on the control node, the digest of its listing.
    type: str
  archive:
    description: The SHA-256 of that source's archive, once it has been uploaded.
    type: str
  args:
    description: A list of arguments in place of the recipe's, from C(fdl-deploy run).
    type: json
  python:
    description: A Python environment that the host already has. It is checked, and never changed.
    type: str
  launcher:
    description: The program that starts the script in place of torchrun, which must exist.
    type: str
  identity_file:
    description: The SSH key for the fetch.
    type: str
  ssh_options:
    description: SSH options for the fetch, each as C(Key=Value).
    type: list
    elements: str
    default: []
  gpus:
    description: Whether to report the GPUs that the host offers.
    type: bool
    default: false
  devices:
    description: The GPUs to offer. By default all.
    type: list
    elements: int
  script:
    description: What an earlier call found. With it, the module puts the script in place.
    type: dict
  environments:
    description: The environment of each torch build.
    type: dict
  env:
    description: Environment variables for the fetch and the build.
    type: json
  pyyaml:
    description: PyYAML as a zip in base64, to read a run manifest with.
    type: str
  stall_timeout:
    description: Seconds that a fetch or build may print nothing and do no work.
    type: float
    default: 120
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Prepare the script
  flodl.cluster.script:
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: changed
environments:
  description: The name of each torch build's environment.
  type: dict
  returned: once the script is fetched
commit:
  description: The commit that the script is from, or null.
  type: str
  returned: once the script is fetched
"""

from ..module_utils.base.entry import finish
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.tasks.script import ARGUMENTS, act


def main() -> None:
    module = UnloggedModule(ARGUMENTS, supports_check_mode=True, required_one_of=[("bin", "source")])
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
