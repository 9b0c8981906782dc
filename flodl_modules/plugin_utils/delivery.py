"""Sends a host its wheels, and has it build an environment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_deploy.supply.kits import Kits
from flodl_deploy.supply.requirements import Needs
from flodl_deploy.supply.target import Target

from ..module_utils.base.progress import Meter
from ..module_utils.base.records import Survey
from .site_action import SiteAction


def build_environment(
    action: SiteAction, needs: Needs, target: Target, survey: Survey, site: Mapping[str, Any]
) -> dict[str, Any]:
    """`site` holds the module's cluster, host and home."""
    cluster = action.cluster
    kit = Kits(cluster, action.say).for_host(target, needs)
    parcels = [*kit.wheels, *filter(None, [kit.python])]
    what = "sending wheels and a standalone Python" if kit.python else "sending wheels"
    meter = Meter(action.say, what, sum(parcel.size for parcel in parcels))
    action.courier(survey).send(survey["home"]["incoming"], parcels, meter.advance)
    action.say(f"building the environment {needs.name}")
    recipe = {
        "name": needs.name,
        "requirements": list(needs.requirements),
        "imports": needs.imports,
        "wheels": {wheel.name: wheel.sha256 for wheel in kit.wheels},
        "torch": kit.torch,
        "python": kit.python.sha256 if kit.python else None,
    }
    options = {
        "index": list(cluster.supply.index),
        "env": dict(action.host.env),
        "stall": cluster.stall_timeout,
    }
    return action.call("environment", **{**options, **site}, recipe=recipe)
