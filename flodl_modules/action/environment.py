"""Sends a host its wheels, and has it build the environment."""

from __future__ import annotations

from typing import Any

from ..plugin_utils.progress import Meter
from ..plugin_utils.site_action import SiteAction
from ..plugin_utils.supply.kits import Kits
from ..plugin_utils.supply.requirements import Needs
from ..plugin_utils.supply.target import Target


class ActionModule(SiteAction):
    MODULE = "environment"

    def act(self) -> dict[str, Any]:
        if "recipe" in self._task.args:
            return self.on_site()
        wanted = self.work.get("environment")
        if not wanted or self._task.check_mode:
            return {"changed": bool(wanted)}
        needs = Needs(**wanted)
        target = Target.of_host(self.name, self.fact(self.name, "flodl_report")["system"])
        kit = Kits(self.cluster, self.say).for_host(target, needs)
        parcels = [*kit.wheels, *filter(None, [kit.python])]
        what = "sending wheels and a standalone Python" if kit.python else "sending wheels"
        meter = Meter(self.say, what, sum(parcel.size for parcel in parcels))
        self.courier(self.survey).send(self.survey["home"]["incoming"], parcels, meter.advance)
        self.say("building the environment")
        recipe = {
            "name": needs.name,
            "requirements": list(needs.requirements),
            "imports": needs.imports,
            "wheels": {wheel.name: wheel.sha256 for wheel in kit.wheels},
            "torch": kit.torch,
            "python": kit.python.sha256 if kit.python else None,
        }
        index, env = list(self.cluster.supply.index), dict(self.host.env)
        return self.on_site(recipe=recipe, index=index, env=env, stall=self.cluster.stall_timeout)
