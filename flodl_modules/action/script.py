"""Has a host look at its script, sends it the environment that the script needs, and puts both in place."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from flodl_deploy.planning.work import files_diff, remaking
from flodl_deploy.supply.app import yaml_zip
from flodl_deploy.supply.requirements import ScriptNeeds, build_for
from flodl_deploy.supply.target import Target
from flodl_deploy.workloads.torch import script_key, script_origin
from flodl_modules.module_utils.base.findings import gb, refuse
from flodl_modules.module_utils.base.records import Survey
from flodl_modules.plugin_utils.action import plain
from flodl_modules.plugin_utils.forecast import after_groundwork
from flodl_modules.plugin_utils.site_action import SiteAction, build_environment


class ActionModule(SiteAction):
    TASK_OPTIONS = ("builds", "cluster", "home", "host")

    def act(self) -> dict[str, Any]:
        if self.host.join is None:
            return {"skipped": True, "msg": "This host does not train."}
        site = {"cluster": self.cluster.name, "host": self.name, "home": self.host.home}
        given = plain(self._task.args)
        site |= {key: given[key] for key in site.keys() & given.keys()}
        return prepare_script(self, site, self.survey, given.get("builds"))


def prepare_script(
    action: SiteAction,
    site: Mapping[str, Any],
    survey: Survey,
    builds: Sequence[str] | None,
) -> dict[str, Any]:
    """`survey` is that of `site`. Without `builds`, the recipe or else the host's GPUs choose one."""
    cluster, join, options = action.cluster, action.host.join, {**_options(action), **site}
    assert join
    builds = builds or ([join.libtorch] if join.libtorch and join.libtorch != "auto" else [])
    unasked = {"doubts": ["the script's origin cannot be asked yet"]}
    found = after_groundwork(
        action._task, action.name, lambda: action.call("script", **options, gpus=not builds), unasked
    )
    if "doubts" in found:
        return found
    script = found["script"]
    # Only now: the call above may be rehearsed before the probe has reported.
    target = Target.of_host(action.name, action.fact(action.name, "flodl_report")["system"])
    lines = [*(script["requirements"] if script else found["requirements"]), *cluster.requirements]
    needs = [ScriptNeeds.of(one, lines, target) for one in builds or [build_for(action.name, found["gpus"])]]
    if script is None:
        return {
            "changed": True,
            "steps": ["fetch the script, and build its environment unless that is there"],
        }
    environments = {one.build: one.name for one in needs}
    lacking = [one for one in needs if one.name not in survey["environments"]]
    changed = bool(lacking) or environments != found["environments"]
    if changed and not action._task.check_mode:
        _check_room(action.name, lacking, survey["home"])
        for one in lacking:
            build_environment(action, one, target, survey, site)
        action.call("script", **options, script=script, environments=environments)
    steps = [remaking("build", one.name, f"the environment {one.name}", survey) for one in lacking]
    steps += ["put the script in place"] if environments != found["environments"] else []
    packages = [name for one in lacking for name in (one.torch[0], *one.requirements)]
    return {
        "changed": changed,
        "steps": steps,
        "diff": files_diff("the script's environment", packages),
        "environments": environments,
        "commit": script["commit"],
    }


def _options(action: SiteAction) -> dict[str, Any]:
    host, join = action.host, action.host.join
    assert join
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
    }


def _check_room(host: str, needs: Sequence[ScriptNeeds], home: Mapping[str, Any]) -> None:
    size = sum(one.size.wheel_bytes + one.size.installed_bytes for one in needs) - home["received"]
    if size > home["free"]:
        cause = f"{host} needs {gb(size)} for torch at {home['path']}, which has {gb(home['free'])} free."
        raise refuse("disk-full", cause, "Free some space, or move deploy.home to a larger disk.")
