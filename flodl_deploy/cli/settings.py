"""The Ansible settings that our playbooks run best with. A collection cannot set them itself."""

from __future__ import annotations

INVENTORY_PLUGINS = "flodl.cluster.fdl, host_list, script, auto, yaml, ini, toml"
FORKS = 32


def ansible_cfg(inventory: str = "fdl.cluster.yml") -> str:
    """The text of an ansible.cfg to lie beside a cluster file."""
    return f"""\
[defaults]
inventory = {inventory}
forks = {FORKS}
display_skipped_hosts = false
callback_result_format = yaml

[inventory]
enable_plugins = {INVENTORY_PLUGINS}
any_unparsed_is_failed = true

[connection]
pipelining = true
"""


def ansible_environment(hosts: int) -> dict[str, str]:
    """The same for a run that we start, whatever ansible.cfg it finds."""
    return {
        "ANSIBLE_INVENTORY_ENABLED": INVENTORY_PLUGINS.replace(" ", ""),
        "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
        "ANSIBLE_FORKS": str(min(max(FORKS, hosts), 128)),
        "ANSIBLE_PIPELINING": "true",
        "ANSIBLE_NOCOLOR": "true",
        "ANSIBLE_FORCE_COLOR": "false",
    }
