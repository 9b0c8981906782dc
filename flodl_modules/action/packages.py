"""Has a host install what the probe would miss there."""

from __future__ import annotations

from typing import Any

from flodl_deploy.probe.needs import Options, request_for
from flodl_modules.module_utils.base.request import Request
from flodl_modules.plugin_utils.action import ClusterAction
from flodl_modules.plugin_utils.recipe_action import task_options


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        options = task_options(self._from_file() if self.has_file else {}, self._task.args)
        if not options.get("programs") and not options.get("headers"):
            return {"packages": []}
        result = self.call("packages", **options)
        if result["packages"]:
            self.say(f"{'needs' if self._task.check_mode else 'installed'} {', '.join(result['packages'])}")
        return result

    def _from_file(self) -> dict[str, Any]:
        host, join = self.host, self.host.join
        request = request_for(self.cluster, host, Options())
        launched = host.worker and request.get("training", True)  # then floDl's own list applies
        return {
            "programs": request.get("programs", Request.programs if launched else ()),
            "headers": bool(join and join.source and not launched),
            "libtorch": join and join.libtorch,
            "devices": join and join.devices,
            "home": host.home,
            "env": host.env,
            "stall_timeout": self.cluster.stall_timeout,
        }
