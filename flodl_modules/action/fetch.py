"""Downloads, once for all hosts, what the plan says that they lack."""

from __future__ import annotations

from typing import Any

from flodl_deploy.planning.records import Plan
from flodl_deploy.supply.kernels import kernel_libraries
from flodl_deploy.supply.models.shares import is_direct
from flodl_deploy.supply.models.source import Source
from flodl_deploy.supply.models.stream import Stream
from flodl_deploy.supply.requirements import Needs
from flodl_deploy.supply.wheelhouses import Wheelhouses
from flodl_modules.plugin_utils.site_action import SiteAction, target_of


class ActionModule(SiteAction):
    def act(self) -> dict[str, Any]:
        if self._task.check_mode:
            return {}
        if self.cluster.pipeline and any(work["stage"] for work in self.plan["hosts"].values()):
            kernel_libraries(self.cluster, self._progress)
        wheelhouses = Wheelhouses(self.cluster, self._progress)
        for name, work in self.plan["hosts"].items():
            if work["environment"]:
                wheelhouses.for_host(target_of(self, name), Needs(**work["environment"]))
        for pipeline in self.plan.get("pipelines", ()):
            if pipeline["units"]:
                self._download(pipeline)
        return {}

    def _download(self, pipeline: Plan) -> None:
        for source in Source.of_plan(self.cluster, self._progress, pipeline):
            units = source.model.own(pipeline["units"])
            if is_direct(source, self.cluster.supply):
                source.check_description(units)
                continue
            Stream.of(source.model, pipeline["slots"]).clear()
            if pipeline["slots"] and not source.model.is_draft:
                self._progress("the model does not fit the cache, so it streams through to the hosts")
            else:
                source.download(units, self._progress)
            source.learn_hashes(units, self._progress)

    def _progress(self, text: str) -> None:
        self.say(text, host="control node")
