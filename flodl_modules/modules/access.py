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
  farm_key:
    description:
      - A private key that the host keeps in its own folder, and uses in place of O(identity_file).
      - The action sets it for a farm of floDl's wizard.
    type: str
  farm_key_sha256:
    description: That key's digest, which is all that check mode sends. The action sets it.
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
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Make the key for the data
  flodl.cluster.access:
    data_source: sshfs://op@nas/export/data
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: changed
ends:
  description: Each far end, as M(flodl.cluster.access_grant) takes it.
  type: list
  returned: with O(step=keys)
public_keys:
  description: The host's public keys, by purpose.
  type: dict
  returned: with O(step=keys), if another machine is named
findings:
  description: The warnings, each with its C(code), C(cause) and C(fix).
  type: list
  returned: if another machine is named
"""

from ..module_utils.base.entry import finish
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.tasks.access import ARGUMENTS, act


def main() -> None:
    arguments = {**ARGUMENTS, "grants": {"type": "list", "elements": "dict"}}
    module = UnloggedModule(arguments, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
