"""Turns a cluster file into hosts and groups.

Connection settings sit on one group for each host: as host variables they would win over `group_vars`.
"""

from __future__ import annotations

DOCUMENTATION = r"""
name: fdl
short_description: Hosts and groups from a cluster file
description:
  - Reads an C(fdl.cluster.yml), or an rlx C(cluster.toml), with its parents and overlays.
  - Every host is in the group C(flodl_cluster). The groups C(flodl_controller), C(flodl_nodes) and
    C(flodl_workers) hold the hosts with that part to play.
  - The file's connection settings sit on a group of their own for each host, so C(group_vars) and
    C(host_vars) override them.
  - A file with errors ends the run. The environment variable C(FDL_ENV) selects an overlay.
  - Enable it with C(enable_plugins) in the C([inventory]) section of C(ansible.cfg), before C(yaml).
"""

EXAMPLES = r"""
# fdl.cluster.yml
pipeline:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  nodes:
    - {addr: "h1:9100", ssh: h1, ckpt_dir: ~/models/smol}
"""

import os
import re
from pathlib import Path
from typing import Any

from ansible.plugins.inventory import BaseInventoryPlugin

from flodl_deploy.config import looks_like_cluster_file
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.plugin_utils.connection import connection_variables
from flodl_modules.plugin_utils.source_file import GROUP, abort, cluster_at


class InventoryModule(BaseInventoryPlugin):
    NAME = "flodl.cluster.fdl"

    def verify_file(self, path: str) -> bool:
        return os.path.isfile(path) and looks_like_cluster_file(Path(path))

    def parse(self, inventory: Any, loader: Any, path: str, cache: bool = True) -> None:
        super().parse(inventory, loader, path, cache)
        try:
            cluster = cluster_at(os.path.abspath(path))
        except Refusal as refusal:
            abort(refusal)
        inventory.set_variable("all", "flodl_config", os.path.abspath(path))
        for group in (GROUP, "flodl_controller", "flodl_nodes", "flodl_workers"):
            inventory.add_group(group)
        for number, host in enumerate(cluster.hosts, 1):
            own = inventory.add_group(f"flodl_host_{number}_{re.sub(r'[^A-Za-z0-9]', '_', host.name)}")
            groups = {
                own: True,
                GROUP: True,
                "flodl_controller": cluster.controller_on(host.name),
                "flodl_nodes": cluster.nodes_on(host.name),
                "flodl_workers": host.worker,
            }
            for group in filter(groups.get, groups):
                inventory.add_host(host.name, group)
            for name, value in connection_variables(cluster, host).items():
                inventory.set_variable(own, name, value)
