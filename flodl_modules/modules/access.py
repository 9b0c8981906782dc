"""Make a host's own keys and known_hosts, and try its access."""

from __future__ import annotations

DOCUMENTATION = r"""
module: access
short_description: Make a host's own keys and known_hosts, and try its access
description:
  - Makes one key for each of the tunnel, the data and the source. Private keys never leave the host.
  - The role flodl.cluster.access runs it before and after M(flodl.cluster.access_grant).
extends_documentation_fragment: flodl.cluster.site
options:
  tunnel:
    description: The tunnel's hop, as C([user@]host[:port]).
    type: str
  controller:
    description: Where the hop forwards to. By default C(127.0.0.1:1337).
    type: str
  data_source:
    description: An C(sshfs://) URL.
    type: str
  source:
    description: The source's URL. Only C(rsync://) and C(git+ssh://) need a key.
    type: str
  identity_file:
    description: A private key on the host, used as it is in place of the host's own keys.
    type: str
  ssh_options:
    description: Options for C(ssh -o), as C(Key=Value). They win over ours.
    type: list
    elements: str
    default: []
  step:
    description:
      - V(keys) makes the keys. V(trust) writes known_hosts.
      - V(try) does that and tries each access as the service's user.
    type: str
    choices: [keys, trust, try]
    default: keys
  host_keys:
    description: By purpose (C(tunnel), C(data), C(source)), the far end's public host keys.
    type: dict
    default: {}
  grants:
    description: The results of M(flodl.cluster.access_grant), from which the action sets the two above.
    type: list
    elements: dict
  state:
    description: With V(absent), V(keys) only reports the keys, and the later step destroys them.
    type: str
    choices: [present, absent]
    default: present
author: The flodl-deploy maintainers
"""

EXAMPLES = r"""
- name: Make the key for the data
  flodl.cluster.access:
    data_source: sshfs://op@nas/export/data
"""

import os
from typing import Any, Mapping

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.access.keys import ensure_keys, ensure_known_hosts, public_keys, remove_keys, try_access
from ..module_utils.access.needs import needs_of
from ..module_utils.entry import finish
from ..module_utils.findings import ERROR
from ..module_utils.site import SITE_ARGUMENTS, Site

ARGUMENTS = {
    **SITE_ARGUMENTS,
    **{name: {"type": "str"} for name in ("tunnel", "controller", "data_source", "source", "identity_file")},
    "ssh_options": {"type": "list", "elements": "str", "default": []},
    "step": {"type": "str", "choices": ["keys", "trust", "try"], "default": "keys"},
    "host_keys": {"type": "dict", "default": {}, "no_log": False},
    "state": {"type": "str", "choices": ["present", "absent"], "default": "present"},
}


def work(site: Site, given: Mapping[str, Any], check: bool) -> dict[str, Any]:
    keys, needs, options = site.layout.root / "ssh", needs_of(given), given["ssh_options"]
    identity = given["identity_file"] and str(site.account.expand(given["identity_file"]))
    own, absent = [] if identity else needs, given["state"] == "absent"
    if given["step"] == "keys":
        steps = [] if absent else ensure_keys(keys, own, check=check)
        return {"steps": steps, "user": site.account.name, "public_keys": public_keys(keys, own)}
    if absent:
        return {"steps": remove_keys(keys, check=check)}
    steps = ensure_known_hosts(keys, needs, given["host_keys"], options, check=check)
    unready = check and (steps or ensure_keys(keys, own, check=True))
    result: dict[str, Any] = {"steps": steps, "faults": {}, "findings": []}
    for need in needs if given["step"] == "try" and not unready else ():
        for finding in try_access(keys, need, identity, options):
            group = result["faults"].setdefault(need.purpose, []) if finding.severity == ERROR else None
            (result["findings"] if group is None else group).append(finding.to_json())
    return result


def act(module: Any) -> dict[str, Any]:
    site = Site.of(module)
    os.environ.pop("SSH_AUTH_SOCK", None)  # a service has no agent
    result = site.do(lambda: work(site, module.params, module.check_mode))
    diff = {"prepared": "\n".join(result["steps"])} if result["steps"] else {}
    return {"changed": bool(result["steps"]), "diff": diff, "findings": [], **result}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
