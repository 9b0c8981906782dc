"""Inventory variables, which win over the file and obey the same schema."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flodl_modules.module_utils.base.findings import WARNING, Refusal
from flodl_modules.module_utils.base.remote import parse_host

from .flodl import build_join, patch_recipe
from .model import Cluster, Host, Node, Ssh
from .schema import Document, Schema, child, cluster_schema
from .syntax import MAX_DEPTH, Item, Place, Report, Unreadable, parse_yaml, quoted, too_deep
from .values import names_this_machine, parse_devices

# Each variable, and the key of the file whose rules it follows.
_KEYS = {
    **{f"flodl_{key}": f"deploy.hosts.<name>.{key}" for key in ("user", "home", "become", "env", "join")},
    **{
        f"flodl_{key}": f"pipeline.nodes[].{key}" for key in ("ckpt_dir", "device", "precision", "max_ram_gb")
    },
    "flodl_address": "deploy.hosts.<name>.address",
    "flodl_until": "deploy.until",
}
HOST_VARIABLES = tuple(_KEYS)
_DECIDING = ("flodl_user", "flodl_home", "flodl_become", "flodl_address")
_OF_NODES = {name: key.rpartition(".")[2] for name, key in _KEYS.items() if key.startswith("pipeline.")}


def with_inventory(
    cluster: Cluster,
    variables: Mapping[str, Mapping[str, Any]],
    guests: Sequence[str] = (),
    *,
    lenient: bool = False,
) -> Cluster:
    """The cluster with each host's templated variables applied. Names outside HOST_VARIABLES are left alone.

    A file that names no hosts takes the inventory's. `guests`, the builders of an image, are taken always.
    """
    report = Report()
    hosts = cluster.hosts
    if cluster.takes_inventory:
        hosts += tuple(_adopted(cluster, str(name), report) for name in variables if not cluster.host(name))
    named = {host.name for host in hosts}
    hosts += tuple(_adopted(cluster, name, report) for name in guests if name not in named)
    schema = _schema()
    docs = {
        host.name: _read(_place(cluster, host.name), variables.get(host.name, {}), schema, report)
        for host in hosts
    }
    hosts = tuple(_host(cluster, host, docs[host.name]) for host in hosts)
    until = _until(cluster, docs)
    if lenient:
        report.excuse(lambda _, keys: keys[0] not in _DECIDING)
    report.raise_errors()

    pipelines, places = [], dict(cluster.places)
    for pipeline in cluster.pipelines:
        for index, node in enumerate(pipeline.nodes):
            for name in (name for name in _OF_NODES if docs[node.host].given(name)):
                places[f"{pipeline.key}.nodes[{index}].{_OF_NODES[name]}"] = f"{name} of {node.host}"
        pipelines.append(replace(pipeline, nodes=tuple(_node(one, docs[one.host]) for one in pipeline.nodes)))
    notices = tuple(dict.fromkeys(cluster.notices + report.findings()))
    cluster = cluster.with_pipelines(*pipelines)
    return replace(cluster, hosts=hosts, until=until, places=places, notices=notices)


def with_flags(cluster: Cluster, host: Host, flags: Mapping[str, Any]) -> Host:
    """The host with `fdl-deploy join`'s flags, given as keys of the recipe, laid over its own."""
    report = Report()
    doc = _read(Place(cluster.path, label="The command line"), {"flodl_join": flags}, _schema(), report)
    host = _host(replace(cluster, workload="flodl"), host, doc)
    try:
        report.raise_errors()
    except Refusal as refusal:
        findings = [replace(one, cause=one.cause.replace("flodl_join", "join")) for one in refusal.findings]
        raise Refusal(findings, permanent=True) from None
    return host


def _schema() -> Schema:
    return {"type": "object", "properties": {name: _rules(key) for name, key in _KEYS.items()}}


def _rules(key: str) -> Schema:
    found: Any = cluster_schema()
    for part in key.replace("[]", ".[]").split("."):
        found = child(found, 0 if part == "[]" else part)
    return dict(found)


def _place(cluster: Cluster, host: str) -> Place:
    return Place(cluster.path, label=f"Inventory host {host}")


def _adopted(cluster: Cluster, name: str, report: Report) -> Host:
    try:
        parse_host(name)
    except ValueError:
        fix = "Rename it, and put its address in ansible_host."
        report.add(_place(cluster, quoted(name)), "bad-value", "This is not a usable host name.", fix)
    local = names_this_machine(name)
    ssh = None if local else Ssh(name)
    return replace(cluster.host_defaults, name=name, address=name, ssh=ssh, ssh_implied=not local)


def _read(place: Place, given: Mapping[str, Any], schema: Schema, report: Report) -> Document:
    entries = {}
    for name in (name for name in HOST_VARIABLES if given.get(name) is not None):
        try:
            value = given[name]
            if isinstance(value, str) and schema["properties"][name].get("type") == "object":
                value = _map_from_text(value, place)
            entries[name] = _item(value, place)
        except Unreadable as error:
            _, code, cause, fix = error.finding
            report.add(place, code, f"{name}: {cause}", fix)
    return Document(Item(entries, place), schema, report)


def _map_from_text(text: str, place: Place) -> Any:
    """A map as an INI inventory or `-e key=value` hands it over."""
    report = Report()
    tree = parse_yaml(str(text), place.file, report)
    return tree if isinstance(tree.value, dict) and not report.findings() else text


def _item(value: Any, place: Place, depth: int = 0) -> Item:
    if depth > MAX_DEPTH:
        raise too_deep(place)
    if isinstance(value, Item):
        return _item(value.value, place, depth)
    if isinstance(value, Mapping):
        return Item({str(key): _item(entry, place, depth + 1) for key, entry in value.items()}, place)
    if isinstance(value, list | tuple):
        return Item([_item(entry, place, depth + 1) for entry in value], place)
    if value is None:
        return Item(None, place)
    # Joining drops the tags of Ansible's str subclasses, one of which would have it templated again.
    return Item(json.dumps(value) if isinstance(value, bool) else "".join(list(str(value))), place, "quoted")


def _host(cluster: Cluster, host: Host, doc: Document) -> Host:
    changes = {
        key: doc.get(f"flodl_{key}") for key in ("user", "home", "become") if doc.given(f"flodl_{key}")
    }
    if address := doc.get("flodl_address"):
        changes["address"] = parse_host(address)
    if doc.get("flodl_join") is not None and cluster.workload and not cluster.traits.trains:
        cause = f"flodl_join is not used, because the workload is {cluster.workload}."
        doc.flag((), "no-effect", cause, "Remove it for this host.", WARNING)
    elif doc.get("flodl_join") is not None:
        recipe = patch_recipe(doc, host.join.given if host.join else {}, ("flodl_join",))
        shared = cluster.merged.get("cluster", {}).get("gpu_ram_share")
        changes["join"] = build_join(
            recipe, cluster.controller, host.worker.gpu_ram_share if host.worker else shared
        )
    return replace(host, env={**host.env, **doc.get("flodl_env", default={})}, **changes)


def _node(node: Node, doc: Document) -> Node:
    changes = {key: doc.get(name) for name, key in _OF_NODES.items() if doc.get(name) is not None}
    if "device" in changes:
        changes.update(devices=parse_devices(changes.pop("device")), any_device=False)
    if "precision" in changes:
        changes["has_precision"] = True
    if "max_ram_gb" in changes:
        changes["max_ram_gb"] = float(changes["max_ram_gb"])
    return replace(node, **changes)


def _until(cluster: Cluster, docs: Mapping[str, Document]) -> Any:
    """One state for the whole cluster, from whichever hosts ask for one."""
    asking = {name: doc for name, doc in docs.items() if doc.get("flodl_until")}
    if not asking:
        return cluster.until
    first = next(iter(asking))
    until = asking[first].get("flodl_until")
    for doc in asking.values():
        if doc.get("flodl_until") != until:
            cause = f"flodl_until is {doc.get('flodl_until')}, but {until} for {first}."
            doc.flag((), "conflict", cause, "Set it once, for all hosts.")
    if cluster.workload is None and until != "ready":
        asking[first].flag(
            (), "conflict", f"flodl_until is {until}, but the file has no workload.", "Use ready."
        )
    return until
