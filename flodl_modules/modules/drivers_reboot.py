"""Documents the action plugin of the same name, which runs on the control node."""

DOCUMENTATION = r"""
module: drivers_reboot
short_description: Reboot a host whose new GPU driver needs that
description:
  - A part of the role C(flodl.cluster.drivers). Fails unless C(deploy.drivers.reboot) allows it.
  - Looks for a job once more just before, lets none begin, and checks afterwards that the driver has loaded.
  - After a host for which that fails, no other is rebooted.
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Reboot one host at a time
  flodl.cluster.drivers_reboot:
  throttle: 1
"""

RETURN = r"""
steps:
  description: What has changed, or in check mode would.
  returned: if the host is rebooted
  type: list
"""
