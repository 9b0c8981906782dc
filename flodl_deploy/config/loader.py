"""From a path to a Cluster, or to all that is wrong with the file."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

from flodl_modules.module_utils.base.findings import WARNING, Refusal
from flodl_modules.module_utils.libtorch.origin import Origin

from . import flodl
from .blocks import blocks_of, pipeline_key
from .credentials import api_key_source, certificate_sources, masked, token_sources
from .drivers import build_drivers
from .farm import Farm
from .hosts import HostList
from .layers import Layers, chosen_overlay, farm_without_recipe
from .leniency import is_harmless
from .model import Cluster, Host, Supply
from .network import build_network, on_network
from .pipeline import build_pipeline, check_pipelines, outline_pipeline
from .schema import Document, cluster_schema
from .script import build_launcher, secret_names
from .syntax import Keys, Report, dotted
from .values import is_local_source
from .workloads import WORKLOADS, Traits, traits_of

_CHECKPOINTS = ("deploy", "checkpoint_path")


def load_cluster(path: Path, env: str | None = None, *, lenient: bool = False) -> Cluster:
    """Read, merge and check a cluster file. No name is looked up and no secret is read.

    With `lenient`, harmless errors become `faults`. Such a cluster can be reached, but not deployed.
    """
    report = Report()
    layers = Layers(report)
    tree = layers.gather(Path(path), chosen_overlay(env))
    doc = Document(tree, cluster_schema(), report)

    workload = _workload(doc)
    traits = traits_of(workload)
    recipes = traits.trains or workload is None
    admission = flodl.build_admission(doc)
    flodl.check_window(doc, admission)
    flodl.check_workers(doc, launcher=not traits.has_controller)
    flodl.check_recipe(doc)
    check_pipelines(doc)
    listed = HostList(doc, pipeline=traits.serves, own_controller=traits.has_controller)
    network = build_network(doc, traits, listed.controller, _recipes(doc))
    listed.controller = on_network(listed.controller, network)
    hosts, defaults = listed.hosts(recipes), listed.defaults(recipes)
    if traits.has_launcher and _recipes(doc):
        flodl.check_admittance(doc)
    if traits.has_launcher:
        _refuse_local_sources(doc)
    if traits.trains:
        _check_agents(doc, hosts or (defaults,))
    if workload is None and (lost := farm_without_recipe(Path(path))) and any(not h.worker for h in hosts):
        cause = f"The farm's hosts have no recipe, because {lost.recipe} is missing."
        fix = f"Copy that folder from where you ran `fdl join-config {lost.name}`, or add a `join` block."
        doc.flag(("cluster",), "nothing-to-run", cause, fix)
    if layers.farm:
        _check_farm_key(doc, layers.farm)
    _check_deploy(doc, traits)
    _check_unused(doc, traits)
    _check_libtorch(doc)
    drivers = build_drivers(doc)
    launcher, secrets = build_launcher(doc), secret_names(doc, (*hosts, defaults))
    tokens = token_sources(doc)
    api_key, certificate = api_key_source(doc), certificate_sources(doc)
    faults = report.excuse(partial(is_harmless, doc, tree)) if lenient else ()
    report.raise_errors()

    pipelines = []
    if traits.serves and faults:
        pipelines = [outline_pipeline(doc, listed.nodes, listed.host_of)]
    elif traits.serves:
        pipelines = [build_pipeline(block, listed.host_of) for block in blocks_of(doc)]
    return Cluster(
        path=Path(os.path.abspath(path)),
        name=doc.get("deploy", "name", default=Cluster.name),
        workload=workload,
        settings={
            key: doc.get("deploy", key, default=one.get("default")) for key, one in traits.keys.items()
        },
        until=doc.get("deploy", "until"),
        hosts=hosts,
        controller=listed.controller,
        pipeline=next(iter(pipelines), None),
        other_pipelines=tuple(pipelines[1:]),
        supply=_supply(doc),
        drivers=drivers,
        network=network,
        trusted_network=network is not None or doc.get("deploy", "network") == "trusted",
        ssh_config=doc.path("deploy", "ssh_config"),
        home=doc.get("deploy", "home"),
        stall_timeout=float(doc.get("deploy", "stall_timeout", default=Cluster.stall_timeout)),
        notices=report.findings(),
        faults=faults,
        merged=masked(doc.whole, tokens),
        join=flodl.build_join(defaults.join.given, listed.controller, None) if defaults.join else None,
        admission=admission,
        checkpoint_path=doc.get("deploy", "checkpoint_path"),
        requirements=tuple(doc.get("deploy", "requirements", default=())),
        extras=tuple(doc.get("deploy", "extras", default=())),
        launcher=launcher,
        secrets=secrets if traits.has_runs else (),
        max_tries=doc.get("deploy", "max_tries", default=Cluster.max_tries),
        stop_timeout=doc.get("deploy", "stop_timeout", default=Cluster.stop_timeout),
        hang_timeout=doc.get("deploy", "hang_timeout", default=Cluster.hang_timeout),
        hang_restart=doc.get("deploy", "hang_restart", default=Cluster.hang_restart),
        image_variants=tuple(doc.get("deploy", "image", "variants", default=())),
        image_keeps=tuple(doc.get("deploy", "image", "keep", default=())),
        files=layers.files,
        farm=layers.farm,
        tokens=tokens,
        api_key=api_key if traits.serves else None,
        certificate=certificate if traits.serves else (),
        host_defaults=defaults,
        places={dotted(keys): str(place) for keys, place in doc.places.items()},
    )


def _recipes(doc: Document) -> list[Keys]:
    overrides = [("deploy", "hosts", name, "join") for name in doc.get("deploy", "hosts", default={})]
    return [keys for keys in (("join",), *overrides) if doc.given(*keys)]


def _workload(doc: Document) -> str | None:
    at, key = ("deploy", "workload"), pipeline_key(doc)
    chosen: str | None = doc.get(*at)
    if not doc.given(*at) and doc.given(key) and _recipes(doc):
        cause = f"The file has both a pipeline and a join recipe (at {doc.place(*_recipes(doc)[0])})."
        doc.flag((key,), "conflict", cause, "Choose one with deploy.workload: pipeline or flodl.")
    if traits_of(chosen).serves and not doc.given(key):
        doc.flag(
            at, "missing-key", f"The workload is {chosen}, and there is no such block.", "Add `pipeline:`."
        )
    if traits_of(chosen).has_launcher and not (_recipes(doc) or doc.given("cluster")):
        doc.flag(at, "missing-key", f"The workload is {chosen}, and there is no recipe.", "Add `join:`.")
    return chosen or ("pipeline" if doc.given(key) else "flodl" if _recipes(doc) else None)


def _check_agents(doc: Document, hosts: tuple[Host, ...]) -> None:
    if not (recipes := _recipes(doc)):
        return
    agents = [host for host in hosts if host.join and not host.worker]
    if any(host.join and not (host.join.bin or host.join.source) for host in agents):
        cause = "The recipe has neither bin nor source, so an agent would have nothing to run."
        doc.flag(recipes[0], "nothing-to-run", cause, "Add one before you deploy.", WARNING)
    names: dict[str, str] = {}
    for host in agents:
        name = host.join.host if host.join and host.join.host else host.name
        if (first := names.setdefault(name, host.name)) != host.name:
            cause = f"{first} and {host.name} would both join as {name}, and the second would be refused."
            at = ("deploy", "hosts", host.name, "join", "host")
            fix = "Remove join.host, or set it for each host under deploy.hosts."
            doc.flag(at if doc.given(*at) else ("join", "host"), "duplicate-host", cause, fix)


def _refuse_local_sources(doc: Document) -> None:
    for keys in ((*recipe, "source", "from") for recipe in _recipes(doc)):
        if is_local_source(doc.get(*keys, default="")):
            cause = f"{dotted(keys)} is a folder on this machine, and floDl's agents fetch their own source."
            fix = "For a PyTorch script set deploy.workload: torch. For a folder on the hosts, write file:///path."
            doc.flag(keys, "bad-value", cause, fix)


def _check_farm_key(doc: Document, farm: Farm) -> None:
    at = ("join", "ssh", "identity_file")
    if (key := farm.key_for(doc.get(*at))) and not (os.path.isfile(key) and os.access(key, os.R_OK)):
        cause = f"Cannot read the farm's key, {key}."
        doc.flag(at, "file-unreadable", cause, f"Restore it, or run `fdl join-config {farm.name}` again.")


def _check_deploy(doc: Document, traits: Traits) -> None:
    until = doc.get("deploy", "until", default="ready")
    if traits.name is None and until != "ready" and not doc.broken("deploy", "workload"):
        cause = f"deploy.until is {until}, but the file has no workload to join."
        doc.flag(("deploy", "until"), "conflict", cause, "Use ready, or add a `pipeline:` or `join:` block.")
    if traits.has_runs and doc.given(*flodl.WINDOW, "min_rank_start") and not doc.given(*_CHECKPOINTS):
        cause = "The cohort may go on without rank 0's host, and no other host would have its checkpoints."
        fix = "Set deploy.checkpoint_path, shared or not, and have the script save there."
        doc.flag((*flodl.WINDOW, "min_rank_start"), "no-checkpoint-path", cause, fix, WARNING)
    if doc.given("deploy", "wheels") and doc.given("deploy", "index"):
        doc.flag(("deploy", "index"), "conflict", "deploy has both wheels and index.", "Keep one of the two.")
    if traits.has_runs and doc.get("deploy", "hang_restart") and doc.get("deploy", "hang_timeout") == 0:
        cause = "deploy.hang_restart is not used, because hang_timeout is 0."
        doc.flag(("deploy", "hang_restart"), "no-effect", cause, "Remove one of the two.", WARNING)


def _check_unused(doc: Document, traits: Traits) -> None:
    """Warn of the keys that only another workload uses, under `deploy` or under one of its hosts."""
    unused: list[Keys] = [] if traits.trains else _recipes(doc)
    if not traits.serves:
        unused += [(pipeline_key(doc),)]
    if not traits.has_controller:
        unused += [("deploy", "controller"), ("deploy", "port")]
    blocks = [("deploy",), *(("deploy", "hosts", name) for name in doc.get("deploy", "hosts", default={}))]
    others = dict.fromkeys(key for one in WORKLOADS.values() for key in one.keys if key not in traits.keys)
    unused += [(*at, key) for key in others for at in blocks if doc.get(*at, key) is not None]
    for keys in (keys for keys in unused if doc.given(*keys)):
        reason = f"the workload is {traits.name}" if traits.name else "the file has no workload"
        cause = f"{dotted(keys)} is not used, because {reason}."
        doc.flag(keys, "no-effect", cause, "Remove it, or change deploy.workload.", WARNING)


def _check_libtorch(doc: Document) -> None:
    given = {name: doc.get("deploy", f"libtorch_{name}") for name in ("mirror", "wheel", "sha256")}
    cases: dict[Keys, dict[str, object]] = {
        ("libtorch_mirror",): {"mirror": given["mirror"]},
        ("libtorch_wheel",): {"mirror": given["mirror"] and "any", "wheel": given["wheel"]},
        **{
            ("libtorch_sha256", name): {"sha256": {name: one}}
            for name, one in (given["sha256"] or {}).items()
        },
    }
    for keys, settings in cases.items():
        try:
            Origin.from_json(settings)
        except Refusal as refusal:
            doc.flag(("deploy", *keys), "bad-value", refusal.findings[0].cause, refusal.findings[0].fix)


def _supply(doc: Document) -> Supply:
    deploy = doc.get("deploy", default={})
    index, mirror = deploy.get("index", ()), deploy.get("libtorch_mirror")
    wheel, hashes = deploy.get("libtorch_wheel", ""), deploy.get("libtorch_sha256", {})
    channel = deploy.get("conda_channel", Supply.conda_channel)
    return Supply(
        wheels=doc.path("deploy", "wheels"),
        index=(index,) if isinstance(index, str) else tuple(index),
        conda_channel=str(doc.path("deploy", "conda_channel")) if channel[0] in "./~" else channel,
        cache_gb=float(deploy["cache_gb"]) if "cache_gb" in deploy else None,
        weights_from=deploy.get("weights_from", Supply.weights_from),
        libtorch_mirror=str(doc.path("deploy", "libtorch_mirror"))
        if mirror and "://" not in mirror
        else mirror,
        libtorch_wheel=str(doc.path("deploy", "libtorch_wheel")) if wheel.endswith(".whl") else wheel or None,
        libtorch_sha256={
            name: (one,) if isinstance(one, str) else tuple(one) for name, one in hashes.items()
        },
    )
