"""Has a host install what the probe would miss there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flodl_deploy.probe.needs import Options, request_for
from flodl_modules.module_utils.base.request import Request
from flodl_modules.plugin_utils.action import ClusterAction
from flodl_modules.plugin_utils.recipe import task_options


def arguments(action: ClusterAction, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The module's arguments, from the file and a task's options. None where nothing is needed."""
    options = task_options(_from_file(action) if action.has_file else {}, given)
    return options if options.get("programs") or options.get("headers") else None


def _from_file(action: ClusterAction) -> dict[str, Any]:
    host, join = action.host, action.host.join
    request = request_for(action.cluster, host, Options())
    launched = host.worker and request.get("training", True)  # then floDl's own list applies
    return {
        "programs": request.get("programs", Request.programs if launched else ()),
        "headers": bool(join and join.source and not launched),
        "libtorch": join and join.libtorch,
        "devices": join and join.devices,
        "home": host.home,
        "env": host.env,
        "stall_timeout": action.cluster.stall_timeout,
    }


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        options = arguments(self, self._task.args)
        if options is None:
            return {"packages": []}
        result = self.call("packages", **options)
        if result["packages"]:
            self.say(f"{'needs' if self._task.check_mode else 'installed'} {', '.join(result['packages'])}")
        return result
