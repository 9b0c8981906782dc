"""Fetch a training program's source and build it."""

from __future__ import annotations

DOCUMENTATION = r"""
module: source
short_description: Fetch a training program's source and build it
description:
  - Builds against the active libtorch, when the tree, the command or that libtorch has changed.
  - The build goes on if the connection drops. One that fails leaves the last good binary in place.
  - A C(.fdl-run.yml) in the tree overrides O(cwd), O(build) and O(bin).
extends_documentation_fragment: flodl.cluster.account
options:
  from:
    description:
      - V(file:///path), V(rsync://user@host/path), or a V(git+https), V(git+ssh) or V(git+file) URL that ends
        in V(#ref). Without one, here or in the cluster file, the task is skipped.
    type: str
    required: true
  cwd:
    description: The folder, relative to the tree, in which the build and the program run.
    type: str
  build:
    description: The command, for C(sh -c).
    type: str
    default: cargo build --release
  bin:
    description: The program that it makes, relative to O(cwd).
    type: str
  identity_file:
    description: The host's ssh key for the origin.
    type: str
  ssh_options:
    description: Options for ssh, each as V(Key=Value).
    type: list
    elements: str
    default: []
  env:
    description: Variables for the fetch and the build, as a map. They are kept out of logs.
    type: json
  home:
    description: The folder that holds libtorch and the build. By default C($FLODL_HOME), else C(~/.flodl).
    type: str
  cluster:
    description: The cluster's name. Without one, the build lies in C(source/) under O(home).
    type: str
  host:
    description: This host's name in the cluster.
    type: str
  stall_timeout:
    description: Seconds that a fetch or build may print nothing and do no work.
    type: float
    default: 120
  wait:
    description: Seconds after which one call returns, the build going on. The action plugin sets it.
    type: float
  ticket:
    description: Tells the calls that follow one build from others. The action plugin sets it.
    type: str
  libtorch:
    description: In check mode, the identity of the libtorch that would be active. The action plugin sets it.
    type: str
  ask_origin:
    description: Whether check mode asks where a git ref is now. A survey clears it where other hosts ask.
    type: bool
    default: true
  pyyaml:
    description: PyYAML as a zip in base64, to read the run manifest with. The action plugin sets it.
    type: str
  case:
    description: Chooses floDl's pointer C(.active.CASE), by adding C(FDL_LIBTORCH_CASE) to O(env).
    type: str
notes:
  - Supports check mode and diff. Check mode asks the origin, and fetches nothing.
  - An option that the task leaves out is filled in from the cluster file.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Build the trainer
  flodl.cluster.source:
    from: git+https://example.org/train.git#v3
    bin: target/release/train
"""

RETURN = r"""
build:
  description:
    - The last good build's C(binary), C(cwd) and C(library_path), the manifest's C(args) and C(run), the
      identity of its C(libtorch), and its own C(identity), which changes when a job must be restarted.
  returned: when there is one
  type: dict
"""

from ..module_utils.base.entry import finish
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.tasks.source import ARGUMENTS, act


def main() -> None:
    arguments = {**ARGUMENTS, "case": {"type": "str"}}
    module = UnloggedModule(arguments, supports_check_mode=True, required_by={"cluster": "host"})
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
