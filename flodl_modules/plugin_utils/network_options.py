"""The options of the module `network`, for a token: the run's, or after a rollback the old one."""

from __future__ import annotations

import json
from typing import Any

from flodl_deploy.planning.network import network_settings

from ..module_utils.network.settings import secret_of
from .site_action import SiteAction


def network_options(action: SiteAction, token: str) -> dict[str, Any]:
    cluster, name = action.cluster, action.name
    return {
        "settings": json.dumps(network_settings(cluster, name)),
        "secret": secret_of(token),
        "others": [host.name for host in cluster.hosts if host.name != name],
        "limited": bool(action.fact(name, "flodl_file")["outside"]),
        "stall_timeout": cluster.stall_timeout,
    }
