"""Plans one variant of an image, in the form that the roles of a deploy follow."""

from __future__ import annotations

from typing import Any

from flodl_deploy.planning.work import Work
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.records import Survey
from flodl_modules.plugin_utils.site_action import ImageAction


class ActionModule(ImageAction):
    def act(self) -> dict[str, Any]:
        variant = str(self._task.args["variant"])
        self.say(f"baking variant {variant}")
        # An image has a system unit whether or not systemd runs on its builder, and starts nothing there.
        survey: Survey = {**self.survey, "findings": [], "pending": []}
        manifest = self.design.manifest(variant, self.builder["python"])
        work = Work(self.name, manifest, survey, self.design.workload.image_needs(variant))
        if findings := list(work.obstacles()):
            raise Refusal(findings)
        whole = work.to_json()
        planned = {key: whole.get(key) for key in ("folders", "environment", "steps")}
        return {"hosts": {self.name: planned}, "workload": self.cluster.workload}
