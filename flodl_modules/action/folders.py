"""Starts a host's record of what we install, and has root create the folders that are closed to its user."""

from __future__ import annotations

from typing import Any

from flodl_modules.plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "folders"

    def act(self) -> dict[str, Any]:
        if "paths" in self._task.args:
            return self.on_site()
        paths = list(self.work.get("folders", ()))
        steps = {"steps": [f"create {path}" for path in paths]}
        if "flodl_baking" in self.variables or self._task.check_mode or not self.work.get("prepare"):
            return {**self.on_site(paths=paths, record=False), **steps} if paths else {}
        nodes = self.work["manifest"]["nodes"]
        stores = [self.survey["nodes"][str(nodes[name]["port"])]["path"] for name in self.work["files"]]
        scratch = "source" in self.cluster.traits.parts
        return {**self.on_site(paths=paths, stores=stores, scratch=scratch), **steps}
