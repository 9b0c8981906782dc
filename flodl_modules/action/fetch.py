"""Downloads, once for all hosts, what the plan says that they lack."""

from __future__ import annotations

from typing import Any

from ..plugin_utils.models.source import Source
from ..plugin_utils.models.stream import Stream
from ..plugin_utils.site_action import SiteAction
from ..plugin_utils.supply.kits import Kits
from ..plugin_utils.supply.requirements import Needs
from ..plugin_utils.supply.target import Target


class ActionModule(SiteAction):
    def act(self) -> dict[str, Any]:
        if self._task.check_mode:
            return {}
        kits = Kits(self.cluster, self._progress)
        for name, work in self.plan["hosts"].items():
            if work["environment"]:
                target = Target.of_host(name, self.fact(name, "flodl_report")["system"])
                kits.for_host(target, Needs(**work["environment"]))
        if not self.plan["units"]:
            return {}
        source = Source.open(self.cluster, self._progress, self.plan["model"]["commit"])
        Stream.of(source.model, self.plan["slots"]).clear()
        if self.plan["slots"]:
            self._progress("the model does not fit the cache, so it streams through to the hosts")
        else:
            source.download(self.plan["units"], self._progress)
        source.learn_hashes(self.plan["units"], self._progress)
        return {}

    def _progress(self, text: str) -> None:
        self.say(text, host="control node")
