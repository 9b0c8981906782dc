"""Has a host look at its script, sends it the environment that the script needs, and puts both in place."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ansible.utils.display import Display

from flodl_deploy.planning.work import files_diff, remaking
from flodl_deploy.supply.app import yaml_zip
from flodl_deploy.supply.direct import require_trusted
from flodl_deploy.supply.local_packages import with_their_needs
from flodl_deploy.supply.own_python import check_own_python
from flodl_deploy.supply.requirements import ScriptNeeds
from flodl_deploy.supply.source_folder import choose_files, folder_of, write_archive
from flodl_deploy.supply.upload import Span, Upload
from flodl_deploy.supply.uv_lock import Project
from flodl_deploy.workloads.torch import script_key, script_origin
from flodl_modules.module_utils.base.files import digest, locked
from flodl_modules.module_utils.base.findings import gb, refuse
from flodl_modules.module_utils.base.layout import LOCK_WAIT
from flodl_modules.module_utils.base.records import Survey
from flodl_modules.module_utils.script.record import Script
from flodl_modules.module_utils.script.requirements import (
    bad_requirement,
    project_in,
    read_project,
    read_requirements,
)
from flodl_modules.plugin_utils.action import ClusterAction, plain
from flodl_modules.plugin_utils.forecast import after_groundwork, run_folder
from flodl_modules.plugin_utils.site_action import SiteAction, build_environment, target_of


def arguments(action: ClusterAction, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments with which the module looks at the script. None for a host that does not train."""
    host, join = action.host, action.host.join
    if join is None:
        return None
    key = join.ssh and join.ssh.identity_file
    args = plain(action.variables.get("flodl_run", {})).get("args")
    return {
        **script_origin(host),
        "sent": _packed(action)[1] if folder_of(action.cluster, host) else None,
        "args": args and json.dumps(args),
        "key": script_key(action.cluster, host),
        "identity_file": key and str(key),
        "ssh_options": list(join.ssh.options) if join.ssh else None,
        "devices": plain(join.devices),
        "env": dict(host.env),
        "pyyaml": base64.b64encode(yaml_zip()).decode() if join.source else None,
        "stall_timeout": action.cluster.stall_timeout,
        "gpus": not given.get("builds") and join.libtorch != "cpu",
        "python": host.python,
        "launcher": next(iter(action.cluster.launcher), None),
        **{name: plain(given.get(name, value)) for name, value in action.site_options.items()},
    }


def _packed(action: ClusterAction) -> tuple[Path, str]:
    """The archive of a source on the control node, and the digest of its listing.

    It is packed once for a deploy, so that an edit meanwhile does not give hosts different files.
    """
    archive = run_folder() / f"source-{digest(str(folder_of(action.cluster, action.host)))}.zip"
    note = archive.with_suffix(".digest")
    with locked(archive.with_suffix(".lock"), LOCK_WAIT):
        if not note.exists():
            folder = choose_files(action.cluster, action.host)
            for text in folder.notes:
                Display().warning(text)
            with archive.open("wb") as stream:
                note.write_text(digest(write_archive(stream, folder)))
        return archive, note.read_text()


def _builds(action: ClusterAction, given: Mapping[str, Any]) -> list[str]:
    """The builds of torch that the task or the recipe names. Without any, the host's GPUs choose one."""
    named = action.host.join and action.host.join.libtorch
    return plain(given.get("builds")) or ([named] if named and named != "auto" else [])


def needs_of(action: ClusterAction, given: Mapping[str, Any], found: Mapping[str, Any]) -> list[ScriptNeeds]:
    """The environments to build for the script that the module has `found`: none with deploy.python."""
    cluster, target = action.cluster, target_of(action, action.name)
    lines, project = (found["script"] or found)["requirements"], Project()
    if found["project"]:
        project = Project.of(json.loads(zlib.decompress(base64.b64decode(found["project"]))), cluster.extras)
    elif cluster.extras and found["script"]:
        fix = "Remove deploy.extras, or give the script a uv.lock in place of a requirements.txt."
        raise bad_requirement("deploy.extras is set, and no uv.lock is in use", fix)
    if found["python"]:
        lines = [*with_their_needs(lines)[0], *project.declared]
        warnings = check_own_python(cluster, found["python"], lines, target)
        action.warn({"findings": [finding.to_json() for finding in warnings]})
        return []
    lines, warnings = with_their_needs([*lines, *project.lines, *cluster.requirements])
    action.warn({"findings": [finding.to_json() for finding in warnings]})
    needs = [
        ScriptNeeds.of(
            build, lines, target, gpus=found["gpus"], secrets=cluster.secrets, pythons=project.pythons
        )
        for build in _builds(action, given) or (None,)
    ]
    if direct := [one for kind in needs for one in kind.terms.direct]:
        require_trusted(direct, [*cluster.requirements, *_sent_lines(action, found)])
    return needs


def _sent_lines(action: ClusterAction, found: Mapping[str, Any]) -> list[str]:
    """The script's requirements as the control node has them, where the source is a folder there."""
    root = folder_of(action.cluster, action.host)
    if not (root and found["script"]):
        return []
    folders = Script(**found["script"]).folders(root)
    project = project_in(*folders)
    exported = Project.of(read_project(project), action.cluster.extras).lines if project else ()
    return with_their_needs([*read_requirements(*folders), *exported])[0]


def changes_due(found: Mapping[str, Any], needs: Sequence[ScriptNeeds], survey: Survey) -> dict[str, Any]:
    """The task's result: what it takes to get from what the host has to `needs`."""
    if found["script"] is None:
        step = "fetch the script, and build its environment unless that is there"
        return {"changed": True, "steps": [step]}
    environments, lacking = {one.build: one.name for one in needs}, _lacking(needs, survey)
    if own := found["python"]:
        environments = {own["torch"]["build"] if own["torch"] else "cpu": own["path"]}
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
        if options["sent"] and not found["script"] and not self._task.check_mode:
            upload = Upload.of("the source", [Span.whole(_packed(self)[0])])
            self.uploader(self.survey).send(self.survey["home"]["incoming"], [upload])
            found = self.call("script", **options, archive=upload.sha256)
        needs = needs_of(self, self._task.args, found)
        result = changes_due(found, needs, self.survey)
        if result["changed"] and found["script"] and not self._task.check_mode:
            lacking = _lacking(needs, self.survey)
            _check_space(self.name, lacking, self.survey["home"])
            for one in lacking:
                site = {name: options[name] for name in self.site_options}
                build_environment(self, one, site, [] if one.has_known_gpus else found["gpus"])
            self.call("script", **options, script=found["script"], environments=result["environments"])
        return result


def _check_space(host: str, needs: Sequence[ScriptNeeds], home: Mapping[str, Any]) -> None:
    size = sum(one.size.wheel_bytes + one.size.installed_bytes for one in needs) - home["received"]
    if size > home["free"]:
        cause = f"{host} needs {gb(size)} for torch at {home['path']}, which has {gb(home['free'])} free."
        raise refuse("disk-full", cause, "Free some space, or move deploy.home to a larger disk.")
