"""The plan of the workload `torch`, and what a run with --limit may not change of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.layout import FORMAT
from flodl_modules.module_utils.base.records import Manifest, Service, Surveys
from flodl_modules.module_utils.install.release import CONTROLLER, JOIN
from flodl_modules.module_utils.script.record import ORIGIN_DIGITS
from flodl_modules.module_utils.versions.pin import names_interface

from ..config import Cluster, Host, Join
from ..supply.app import app_digest
from ..supply.requirements import TORCH, Needs
from .records import HostPlan, Plan
from .training import recipe_for
from .work import Work, schedule

AGENT = Needs(None, text=False)  # torch is in the script's own environment


def require_whole(cluster: Cluster, planned: Mapping[str, HostPlan], outsiders: Surveys, token: str) -> None:
    """`planned` is the work of the limit's hosts, and `outsiders` the surveys of the others that answered."""
    findings = []
    ours = [work["manifest"] for work in planned.values()]
    for name, survey in outsiders.items():
        host = cluster.host(name)
        if host and survey["agents"] and survey["manifest"]:
            differing = list(_differences(survey["manifest"], manifest_for(cluster, host, token), ours))
            cause = f"{name} is outside --limit, and this run changes what it must agree on: "
            fix = f"Add {name} to --limit, or run without it."
            findings += [Finding("limit-splits-cluster", cause + ", ".join(differing) + ".", fix)] * bool(
                differing
            )
    if findings:
        raise Refusal(findings, permanent=True)


def _differences(deployed: Manifest, wanted: Manifest, ours: list[Manifest]) -> Iterator[str]:
    yield from (key for key in ("token", "controller") if deployed.get(key) != wanted.get(key))
    trainers = [_settings(one, JOIN)["recipe"] for one in ours if JOIN in one["services"]]
    job = _job(deployed)
    if job and job != _job(wanted) and any(recipe["sig_probe"] for recipe in trainers):
        yield "the script and its arguments"
    window = _settings(deployed, CONTROLLER).get("window")
    if window and not window["discovery"] and any(one["host"] not in window["roster"] for one in trainers):
        yield "which hosts may join"


def _settings(manifest: Manifest, service: str) -> Mapping[str, Any]:
    return manifest["services"][service]["settings"] if service in manifest["services"] else {}


def _job(manifest: Manifest) -> tuple[str, list[str]] | None:
    settings = _settings(manifest, JOIN)
    if "script" not in settings:
        return None
    return settings["script"][:ORIGIN_DIGITS], list(settings["recipe"]["args"])


def script_origin(host: Host) -> dict[str, Any]:
    """`bin` or `source`, as the module `script` takes them. A script has no default build."""
    assert host.join
    if host.join.source is None:
        return {"bin": host.join.bin}
    return {"source": {**asdict(host.join.source), "build": host.join.given["source"].get("build", "")}}


def script_key(cluster: Cluster, host: Host) -> str:
    """Names the record that the module `script` writes and the host's service reads.

    The settings count too, or the active release could begin a run on the next one's script.
    """
    origin = digest([script_origin(host), cluster.requirements, TORCH])
    return origin[:ORIGIN_DIGITS] + _settings_digest(cluster, host)[ORIGIN_DIGITS:]


def _settings_digest(cluster: Cluster, host: Host, *, arguments: bool = True) -> str:
    join = host.join or Join()
    env = {name: value for name, value in host.env.items() if not names_interface(name)}
    return digest([env, join.data_path, join.data_source, cluster.requirements, arguments and join.args])


def host_service(cluster: Cluster, host: Host) -> Service:
    """Holds nothing that was probed, so an image can carry it."""
    assert cluster.controller
    named = host.address not in (host.name, host.ssh and host.ssh.target)
    recipe = replace(recipe_for(cluster, host), persist=True, libtorch_origin={}, source=None, bin=None)
    recipe = replace(recipe, address=host.address if named else None, trusted_network=cluster.trusted_network)
    if host.name == cluster.controller.host and cluster.controller.tunnel_only and not recipe.ssh:
        recipe = replace(recipe, controller_host=cluster.controller.inside)
    settings = {
        "recipe": asdict(recipe),
        "script": script_key(cluster, host),
        "checkpoint_path": cluster.checkpoint_path,
        "shared": _settings_digest(cluster, cluster.host_defaults, arguments=False),
    }
    return {"module": "flodl_runtime.training.host", "env": cluster.service_env(host), "settings": settings}


def controller_service(cluster: Cluster, host: Host) -> Service:
    assert cluster.controller
    settings = {
        "bind": cluster.controller.bind,
        "port": cluster.controller.port,
        "names": cluster.controller.names,
        "window": {**asdict(cluster.admission), "roster": [_joins_as(one) for one in _trainers(cluster)]},
        "max_tries": cluster.max_tries,
        "stall_timeout": cluster.stall_timeout,
    }
    return {"module": "flodl_runtime.training", "env": dict(host.env), "settings": settings}


def manifest_for(cluster: Cluster, host: Host, token: str | None) -> Manifest:
    """`token` is a fingerprint."""
    assert cluster.controller
    services = {JOIN: host_service(cluster, host)} if host.join else {}
    if host.name == cluster.controller.host:
        services[CONTROLLER] = controller_service(cluster, host)
    return {
        "format": FORMAT,
        "cluster": cluster.name,
        "workload": "torch",
        "host": host.name,
        "app": app_digest("torch"),
        "token": token,
        "controller": {"address": cluster.controller.inside, "port": cluster.controller.port},
        "environment": AGENT.name,
        "model_files": {},
        "nodes": {},
        "services": services,
    }


def plan_cohort(cluster: Cluster, surveys: Surveys, token: str) -> Plan:
    if findings := list(cohort_faults(cluster)):
        raise Refusal(findings, permanent=True)
    assert cluster.controller
    works = {
        host.name: Work(host.name, manifest_for(cluster, host, token), surveys[host.name], AGENT)
        for host in cluster.hosts
        if host.name in surveys and (host.join or host.name == cluster.controller.host)
    }
    if findings := [finding.on(name) for name, work in works.items() for finding in work.obstacles()]:
        raise Refusal(findings)
    # Or the new controller could start a run with agents that still have the old settings.
    return {**schedule(works, surveys), "last": cluster.controller.host}


def _trainers(cluster: Cluster) -> list[Host]:
    return [host for host in cluster.hosts if host.join]


def _joins_as(host: Host) -> str:
    return (host.join and host.join.host) or host.name


def cohort_faults(cluster: Cluster) -> Iterator[Finding]:
    """What only shows with the inventory's hosts and variables, or matters only to a deploy."""
    if cluster.controller is None:
        yield Finding("no-controller", "The file names no host for the controller.", "Set deploy.controller.")
        return
    if not _trainers(cluster) and not cluster.admission.discovery:
        fix = "Add `join:` and list hosts under deploy.hosts, or set cluster.controller.join.discovery."
        yield Finding("nothing-to-run", "No host trains, and none may dial in.", fix)
    for host in _trainers(cluster):
        assert host.join
        if not (host.join.bin or host.join.source):
            yield Finding(
                "nothing-to-run", f"The recipe of {host.name} has neither bin nor source.", "Add one."
            ).on(host.name)
        if cluster.network and {"ssh", "controller"} & host.join.given.keys():
            cause = f"The recipe of {host.name} has its own way to the controller, past the private network."
            yield Finding("conflict", cause, "Remove ssh and controller from its flodl_join.").on(host.name)
        if cluster.controller.tunnel_only and not host.join.ssh and host.name != cluster.controller.host:
            cause = f"With tunnel_only, {host.name} could not reach the controller."
            yield Finding("tunnel-only", cause, "Give its recipe join.ssh.").on(host.name)
