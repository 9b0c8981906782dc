"""Authorize a host's keys at a far end. All its work is in the action plugin."""

DOCUMENTATION = r"""
module: access_grant
short_description: Authorize a host's keys at a far end
description:
  - Edits only the lines of those keys in C(~/.ssh/authorized_keys), and returns the far end's host keys.
  - Never fails for a far end that it cannot reach or change. It says why under C(failure).
options:
  end:
    description: One of the C(ends) that M(flodl.cluster.access) returns. Delegate the task to its C(via).
    type: dict
    required: true
  ssh_config:
    description: The control node's OpenSSH config file. By default C(deploy.ssh_config).
    type: str
notes:
  - Supports check mode.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Authorize the host's keys at each far end
  flodl.cluster.access_grant:
    end: "{{ item }}"
  delegate_to: "{{ item.via or inventory_hostname }}"
  loop: "{{ flodl_access_keys.ends }}"
"""

RETURN = r"""
steps:
  description: What changed, in words.
  type: list
  returned: changed
host_keys:
  description: The far end's public host keys.
  type: list
  returned: success
failure:
  description: Why the far end could not be reached or changed, or null.
  type: str
  returned: success
refusal:
  description: The finding for which the far end was left as it is, or null.
  type: dict
  returned: success
findings:
  description: The warnings, each with its C(code), C(cause) and C(fix).
  type: list
  returned: success
"""
