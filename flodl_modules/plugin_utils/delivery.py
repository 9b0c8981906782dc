"""Sends a host its wheels, and has it build an environment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_deploy.supply.requirements import Needs
from flodl_deploy.supply.target import Target
from flodl_deploy.supply.wheelhouses import Wheelhouses

from ..module_utils.base.progress import Meter
from ..module_utils.base.records import Survey
from .site_action import SiteAction


def build_environment(
    action: SiteAction, needs: Needs, target: Target, survey: Survey, site: Mapping[str, Any]
) -> dict[str, Any]:
    """`site` holds the module's cluster, host and home."""
    cluster = action.cluster
    wheelhouse = Wheelhouses(cluster, action.say).for_host(target, needs)
    uploads = [*wheelhouse.wheels, *filter(None, [wheelhouse.python])]
    what = "sending wheels and a standalone Python" if wheelhouse.python else "sending wheels"
    meter = Meter(action.say, what, sum(upload.size for upload in uploads))
    action.uploader(survey).send(survey["home"]["incoming"], uploads, meter.advance)
    action.say(f"building the environment {needs.name}")
    recipe = {
        "name": needs.name,
        "requirements": list(needs.requirements),
        "imports": needs.imports,
        "wheels": {wheel.name: wheel.sha256 for wheel in wheelhouse.wheels},
        "torch": wheelhouse.torch,
        "python": wheelhouse.python.sha256 if wheelhouse.python else None,
    }
    options = {
        "index": list(cluster.supply.index),
        "env": dict(action.host.env),
        "stall": cluster.stall_timeout,
    }
    return action.call("environment", **{**options, **site}, recipe=recipe)
