"""Has a host look at its script, sends it the environment that the script needs, and puts both in place."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from flodl_deploy.planning.work import files_diff, remaking
from flodl_deploy.supply.app import yaml_zip
from flodl_deploy.supply.requirements import ScriptNeeds, build_for
from flodl_deploy.workloads.torch import script_key, script_origin
from flodl_modules.module_utils.base.findings import gb, refuse
from flodl_modules.module_utils.base.records import Survey
from flodl_modules.plugin_utils.action import ClusterAction, plain
from flodl_modules.plugin_utils.forecast import after_groundwork
from flodl_modules.plugin_utils.site_action import SiteAction, build_environment, target_of


def arguments(action: ClusterAction, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments with which the module looks at the script. None for a host that does not train."""
    host, join = action.host, action.host.join
    if join is None:
        return None
    key = join.ssh and join.ssh.identity_file
    return {
        **script_origin(host),
        "key": script_key(action.cluster, host),
        "identity_file": key and str(key),
        "ssh_options": list(join.ssh.options) if join.ssh else None,
        "devices": plain(join.devices),
        "env": dict(host.env),
        "pyyaml": base64.b64encode(yaml_zip()).decode() if join.source else None,
        "stall_timeout": action.cluster.stall_timeout,
        "gpus": not _builds(action, given),
        **{name: plain(given.get(name, value)) for name, value in action.site_options.items()},
    }


def _builds(action: ClusterAction, given: Mapping[str, Any]) -> list[str]:
    """The builds of torch that the task or the recipe names. Without any, the host's GPUs choose one."""
    named = action.host.join and action.host.join.libtorch
    return plain(given.get("builds")) or ([named] if named and named != "auto" else [])


def needs_of(action: ClusterAction, given: Mapping[str, Any], found: Mapping[str, Any]) -> list[ScriptNeeds]:
    """The environments for the script that the module has `found`."""
    lines = [*(found["script"] or found)["requirements"], *action.cluster.requirements]
    builds = _builds(action, given) or [build_for(action.name, found["gpus"])]
    return [ScriptNeeds.of(build, lines, target_of(action, action.name)) for build in builds]


def changes_due(found: Mapping[str, Any], needs: Sequence[ScriptNeeds], survey: Survey) -> dict[str, Any]:
    """The task's result: what it takes to get from what the host has to `needs`."""
    if found["script"] is None:
        step = "fetch the script, and build its environment unless that is there"
        return {"changed": True, "steps": [step]}
    environments, lacking = {one.build: one.name for one in needs}, _lacking(needs, survey)
    steps = [remaking("build", one.name, f"the environment {one.name}", survey) for one in lacking]
    steps += ["put the script in place"] if environments != found["environments"] else []
    packages = [name for one in lacking for name in (one.torch[0], *one.requirements)]
    return {
        "changed": bool(steps),
        "steps": steps,
        "diff": files_diff("the script's environment", packages),
        "environments": environments,
        "commit": found["script"]["commit"],
    }


def _lacking(needs: Sequence[ScriptNeeds], survey: Survey) -> list[ScriptNeeds]:
    return [one for one in needs if one.name not in survey["environments"]]


class ActionModule(SiteAction):
    TASK_OPTIONS = ("builds", "cluster", "home", "host")

    def act(self) -> dict[str, Any]:
        options = arguments(self, self._task.args)
        if options is None:
            return {"skipped": True, "msg": "This host does not train."}
        unasked = {"doubts": ["the script's origin cannot be asked yet"]}
        found = after_groundwork(self._task, self.name, lambda: self.call("script", **options), unasked)
        if "doubts" in found:
            return found
        needs = needs_of(self, self._task.args, found)
        result = changes_due(found, needs, self.survey)
        if result["changed"] and found["script"] and not self._task.check_mode:
            lacking = _lacking(needs, self.survey)
            _check_room(self.name, lacking, self.survey["home"])
            for one in lacking:
                build_environment(self, one, {name: options[name] for name in self.site_options})
            self.call("script", **options, script=found["script"], environments=result["environments"])
        return result


def _check_room(host: str, needs: Sequence[ScriptNeeds], home: Mapping[str, Any]) -> None:
    size = sum(one.size.wheel_bytes + one.size.installed_bytes for one in needs) - home["received"]
    if size > home["free"]:
        cause = f"{host} needs {gb(size)} for torch at {home['path']}, which has {gb(home['free'])} free."
        raise refuse("disk-full", cause, "Free some space, or move deploy.home to a larger disk.")
