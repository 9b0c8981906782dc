"""Keep the list of a cluster's hosts, and retire those that left its file."""

from __future__ import annotations

DOCUMENTATION = r"""
module: roster
short_description: Keep the list of a cluster's hosts, and retire those that left its file
description:
  - Run it once, with C(run_once). It reaches each host that it needs by itself.
  - On a host it reads or writes that host's copy of the list.
extends_documentation_fragment: flodl.cluster.site
options:
  step:
    description:
      - V(follow), after the plan, notes the file's hosts and makes way for one with a new name, home or user.
      - V(retire), once the cluster runs, retires the hosts that left and stores the list on two hosts.
      - Only the action plugin reads it, and the next two.
    type: str
    choices: [follow, retire]
  force:
    description: End a training job on a host that has to go.
    type: bool
  forget:
    description: Hosts that left or were replaced, whose machines are not to be asked any more.
    type: list
    elements: str
  text:
    description: The copy that the host is to keep.
    type: json
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Retire the hosts that left the file
  flodl.cluster.roster:
    step: retire
  run_once: true
"""

RETURN = r"""
hosts:
  description: For each host that is no longer in the file, its C(host), C(state), C(steps) and C(notes).
  type: list
  returned: success
"""

from typing import Any

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.entry import finish
from ..module_utils.base.roster import keep_roster, standing
from ..module_utils.base.site import SITE_ARGUMENTS, Site

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "step": {"type": "str", "choices": ["follow", "retire"]},
    "force": {"type": "bool"},
    "forget": {"type": "list", "elements": "str"},
    "text": {"type": "json"},
}


def act(module: Any) -> dict[str, Any]:
    site, text = Site.of(module), module.params["text"]
    if text and not module.check_mode:
        site.do(lambda: keep_roster(site.layout, text))
    return {"changed": False, **site.do(lambda: standing(site.layout))}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
