"""Plans one variant of an image, in the form that the roles of a deploy follow."""

from __future__ import annotations

from typing import Any

from flodl_deploy.planning.work import Work
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.plugin_utils.image_action import ImageAction

# An image has a system unit whether or not systemd runs on its builder, and starts nothing there.
OF_SERVICES = ("findings", "pending")


class ActionModule(ImageAction):
    def act(self) -> dict[str, Any]:
        variant = str(self._task.args["variant"])
        self.say(f"baking variant {variant}")
        survey = {**self.survey, **{key: [] for key in OF_SERVICES}}
        manifest = self.design.manifest(variant, self.builder["python"])
        work = Work(self.name, manifest, survey, self.design.needs(variant))
        if findings := list(work.obstacles()):
            raise Refusal(findings)
        planned = {key: work.to_json()[key] for key in ("folders", "environment", "steps")}
        return {"hosts": {self.name: planned}, "workload": self.cluster.workload}
