"""The workload `torch`: our controller forms a cohort, and each host runs a script's ranks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from flodl_modules.module_utils.base.diffs import hide_url_secrets
from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.layout import FORMAT
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.base.proof import fingerprint, prove
from flodl_modules.module_utils.base.records import Manifest, Service, Surveys
from flodl_modules.module_utils.install.release import CONTROLLER, JOIN
from flodl_modules.module_utils.script.record import ORIGIN_DIGITS
from flodl_modules.module_utils.system.torch_builds import BUILDS, build_named
from flodl_modules.module_utils.versions.pin import names_interface

from ...config import Cluster, Host, Join
from ...config.script import secret_values
from ...planning.records import HostPlan, Plan
from ...planning.work import Work
from ...supply.app import app_digest
from ...supply.requirements import Needs, ScriptNeeds
from ...supply.source_folder import choose_files, folder_of
from ...supply.torch_releases import TORCH
from ...supply.wheelhouses import Wheelhouses
from ..base import USUAL, Bake, Check, Fetched, PlanInputs, Platforms, checked_plan
from ..flodl import clone_of, recipe_for, recipe_request, trainer_request

AGENT = Needs(None, text=False)  # torch is in the script's own environment
ROUTE_KEYS = ("host", "controller_host", "controller_port", "ssh", "address", "trusted_network")


class Torch:
    def faults(self, cluster: Cluster) -> Iterable[Finding]:
        return () if cluster.takes_inventory and cluster.join else cohort_faults(cluster)

    def supply_checks(self, cluster: Cluster) -> Iterator[list[Check]]:
        wheelhouses, hosts = Wheelhouses(cluster, lambda _: None), cluster.hosts or (cluster.host_defaults,)
        yield [partial(wheelhouses.require_wheels, USUAL, AGENT)]
        for host in {folder_of(cluster, host): host for host in (cluster.host_defaults, *hosts)}.values():
            if folder_of(cluster, host):
                yield [partial(choose_files, cluster, host)]
        joins = [host.join for host in (cluster.host_defaults, *hosts) if not host.python]
        for named in dict.fromkeys(join.libtorch for join in joins if join):
            builds = [named] if named and named in BUILDS else list(BUILDS)
            yield [partial(_require_script_needs, wheelhouses, build) for build in builds]

    def fetch(self, cluster: Cluster, wanted: Platforms, say: Say) -> Fetched:
        """A script's requirements.txt is on its hosts, so only deploy.requirements is known here."""
        wheelhouses, names = Wheelhouses(cluster, say), []
        named = cluster.join and cluster.join.libtorch
        for target, chosen in wanted:
            build = next(name for name in (chosen, named, "cpu") if name and build_named(name))
            builds = any(not host.python for host in _trainers(cluster) or [cluster.host_defaults])
            script = (
                [ScriptNeeds.of(build, cluster.requirements, target, secrets=cluster.secrets)]
                if builds
                else []
            )
            for needs in (AGENT, *script):
                wheelhouses.for_host(target, needs)
                names.append(needs.name)
            wheelhouses.python(target)
        names = list(dict.fromkeys(names))
        return {"environments": names}, names

    def probe_request(self, cluster: Cluster, host: Host, dialled: str | None) -> dict[str, Any]:
        return {**trainer_request(host, dialled), "training": False, **_script_request(cluster, host)}

    def plan(self, cluster: Cluster, inputs: PlanInputs) -> Plan:
        assert inputs.token
        token = fingerprint(inputs.token)
        require_same_token(inputs.surveys, token, inputs.outside)
        plan = plan_cohort(cluster, inputs.surveys, token, secrets_check(cluster, inputs.token))
        require_whole(cluster, plan["hosts"], inputs.outsiders, token)
        return {**plan, "until": cluster.until or "joined"}

    def waits_for(self, cluster: Cluster, dead: str) -> bool:
        """A host that only we cannot reach may still run the controller of the old release."""
        return cluster.controller is not None and cluster.controller.host == dead

    def image_builds(self, cluster: Cluster) -> list[str]:
        return list(BUILDS)

    def image_needs(self, variant: str) -> Needs | None:
        return AGENT

    def image_manifest(self, bake: Bake) -> Manifest:
        clone, join = clone_of(bake.builder)
        on_cpu = replace(join, libtorch="cpu") if list(bake.variants) == ["cpu"] else join
        return manifest_for(bake.cluster, replace(clone, join=on_cpu), None)


WORKLOAD = Torch()


def _require_script_needs(wheelhouses: Wheelhouses, build: str) -> None:
    cluster = wheelhouses.cluster
    needs = ScriptNeeds.of(build, cluster.requirements, USUAL, secrets=cluster.secrets)
    wheelhouses.require_wheels(USUAL, needs)


def secrets_check(cluster: Cluster, token: str) -> str | None:
    """Changes with the values of deploy.secrets. Without the token, no guess can be tried against it."""
    return prove(token, "secrets-check", secret_values(cluster)) if cluster.secrets else None


def _script_request(cluster: Cluster, host: Host) -> dict[str, Any]:
    """The probe's request for a script. Ranks dial each other, even from hosts that use a tunnel."""
    if (join := host.join) is None:
        return {"address": None, "checkpoint_path": None}
    unwanted = ["c++", *([] if "build" in join.given.get("source", {}) else ["cargo"])]
    unwanted += ["rsync"] if join.source and join.source.is_local else []
    programs = [name for name in recipe_request(join)["programs"] if name not in unwanted]
    recipe = host_service(cluster, host)["settings"]["recipe"] if cluster.controller else None
    return {
        "script": True,
        "recipe": recipe and {key: recipe[key] for key in ROUTE_KEYS},
        "programs": programs,
        "libtorch_wanted": None,
        "headers": None,
        "cpu": join.libtorch == "cpu",
    }


def cohort_faults(cluster: Cluster) -> Iterator[Finding]:
    """The errors that show only with the inventory's hosts and variables, or matter only to a deploy."""
    if cluster.controller is None:
        yield Finding("no-controller", "The file names no host for the controller.", "Set deploy.controller.")
        return
    if not _trainers(cluster) and not cluster.admission.discovery:
        fix = "Add `join:` and list hosts under deploy.hosts, or set cluster.controller.join.discovery."
        yield Finding("nothing-to-run", "No host trains, and none may dial in.", fix)
    for host in _trainers(cluster):
        assert host.join
        if not (host.join.bin or host.join.source):
            cause = f"The recipe of {host.name} has neither bin nor source."
            yield Finding("nothing-to-run", cause, "Add one.").on(host.name)
        if cluster.network and {"ssh", "controller"} & host.join.given.keys():
            cause = f"The recipe of {host.name} has its own way to the controller, past the private network."
            yield Finding("conflict", cause, "Remove ssh and controller from its flodl_join.").on(host.name)
        if cluster.controller.tunnel_only and not host.join.ssh and host.name != cluster.controller.host:
            cause = f"With tunnel_only, {host.name} could not reach the controller."
            yield Finding("tunnel-only", cause, "Give its recipe join.ssh.").on(host.name)


def plan_cohort(cluster: Cluster, surveys: Surveys, token: str, secrets: str | None = None) -> Plan:
    if findings := list(cohort_faults(cluster)):
        raise Refusal(findings, permanent=True)
    assert cluster.controller
    works = {
        host.name: Work(host.name, manifest_for(cluster, host, token, secrets), surveys[host.name], AGENT)
        for host in cluster.hosts
        if host.name in surveys and (host.join or host.name == cluster.controller.host)
    }
    # Or the new controller could start a run with agents that still have the old settings.
    return {**checked_plan(works, surveys), "last": cluster.controller.host}


def manifest_for(cluster: Cluster, host: Host, token: str | None, secrets: str | None = None) -> Manifest:
    """One host's manifest. `token` is a fingerprint, and `secrets` a `secrets_check`."""
    assert cluster.controller
    services = {JOIN: host_service(cluster, host)} if host.join else {}
    if host.name == cluster.controller.host:
        services[CONTROLLER] = controller_service(cluster, host)
    manifest: Manifest = {
        "format": FORMAT,
        "cluster": cluster.name,
        "workload": "torch",
        "host": host.name,
        "app": app_digest(cluster.traits.services),
        "token": token,
        "controller": {"address": cluster.controller.inside, "port": cluster.controller.port},
        "environment": AGENT.name,
        "model_files": {},
        "nodes": {},
        "services": services,
    }
    return {**manifest, "secrets_check": secrets} if secrets and host.join else manifest


def host_service(cluster: Cluster, host: Host) -> Service:
    """The service that runs a host's ranks. It holds nothing that was probed, so an image can carry it."""
    assert cluster.controller
    named = host.address not in (host.name, host.ssh and host.ssh.target)
    recipe = replace(recipe_for(cluster, host), persist=True, libtorch_origin={}, source=None, bin=None)
    recipe = replace(recipe, address=host.address if named else None, trusted_network=cluster.trusted_network)
    if host.name == cluster.controller.host and cluster.controller.tunnel_only and not recipe.ssh:
        recipe = replace(recipe, controller_host=cluster.controller.inside)
    settings = {
        "recipe": asdict(recipe),
        "script": script_key(cluster, host),
        "origin": _origin_shown(host),
        "checkpoint_path": cluster.checkpoint_path,
        "launcher": list(cluster.launcher),
        "secret_names": list(cluster.secrets),
        "firewalled": cluster.trusted_network and not cluster.network,
        "stop_timeout": cluster.stop_timeout,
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
        "hang_timeout": cluster.hang_timeout,
        "hang_restart": cluster.hang_restart,
        "stall_timeout": cluster.stall_timeout,
    }
    return {"module": "flodl_runtime.training", "env": dict(host.env), "settings": settings}


def _trainers(cluster: Cluster) -> list[Host]:
    return [host for host in cluster.hosts if host.join]


def _joins_as(host: Host) -> str:
    return (host.join and host.join.host) or host.name


def script_origin(host: Host) -> dict[str, Any]:
    """`bin` or `source`, as the module `script` takes them. A script has no default build."""
    assert host.join
    if host.join.source is None:
        return {"bin": host.join.bin}
    return {"source": {**asdict(host.join.source), "build": host.join.given["source"].get("build", "")}}


def _origin_shown(host: Host) -> str:
    """For the list of runs."""
    source = host.join and host.join.source
    return hide_url_secrets(source.from_) if source else ""


def script_key(cluster: Cluster, host: Host) -> str:
    """Names the record that the module `script` writes and the host's service reads.

    The settings count too, or the active release could begin a run on the next one's script.
    """
    own = filter(None, [host.python, cluster.extras])
    origin = digest([script_origin(host), cluster.requirements, TORCH, *own])
    return origin[:ORIGIN_DIGITS] + _settings_digest(cluster, host)[ORIGIN_DIGITS:]


def _settings_digest(cluster: Cluster, host: Host, *, arguments: bool = True) -> str:
    join = host.join or Join()
    env = {name: value for name, value in host.env.items() if not names_interface(name)}
    own = filter(None, [cluster.extras, cluster.launcher])
    return digest(
        [env, join.data_path, join.data_source, cluster.requirements, arguments and join.args, *own]
    )


def require_same_token(surveys: Surveys, token: str, outside: list[str]) -> None:
    """Refuse a new token under --limit, which would shut the other hosts out of their running job."""
    if outside and any(
        one["agents"] and one["manifest"] and one["manifest"].get("token", token) != token
        for one in surveys.values()
    ):
        cause = f"This run changes the token, and {', '.join(outside)} would keep the old one."
        raise refuse("limit-splits-cluster", cause, "Run without --limit.", permanent=True)


def require_whole(cluster: Cluster, planned: Mapping[str, HostPlan], outsiders: Surveys, token: str) -> None:
    """Refuse a run under --limit that changes what the running hosts outside it must agree on.

    `planned` is the work of the limit's hosts, and `outsiders` the surveys of the others that answered.
    """
    findings = []
    ours = [work["manifest"] for work in planned.values()]
    for name, survey in outsiders.items():
        host = cluster.host(name)
        if host and survey["agents"] and survey["manifest"]:
            wanted = manifest_for(cluster, host, token)
            if differing := ", ".join(_differences(survey["manifest"], wanted, ours)):
                cause = f"{name} is outside --limit, and this run changes what it must agree on: {differing}."
                fix = f"Add {name} to --limit, or run without it."
                findings.append(Finding("limit-splits-cluster", cause, fix))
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
