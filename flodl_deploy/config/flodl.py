"""floDl's `cluster` and `join` blocks: their rules across keys, and their dataclasses."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import WARNING
from flodl_modules.module_utils.base.remote import parse_endpoint, parse_host

from .model import Admission, Controller, Join, Source, Ssh, Worker
from .schema import Document
from .syntax import Keys, dotted
from .values import names_this_machine, same_as

WINDOW = ("cluster", "controller", "join")
WORKERS = ("cluster", "workers")
_VARIANTS = {"12.6": "cu126", "12.8": "cu128"}
_VARIANTS |= {"rocm70": "rocm7.0", "7.0": "rocm7.0", "rocm71": "rocm7.1", "7.1": "rocm7.1"}


def build_ssh(block: Mapping[str, Any], target: str) -> Ssh:
    key = block.get("identity_file")
    return Ssh(
        target=parse_host(block["target"]) if "target" in block else target,
        user=block.get("user"),
        port=block.get("port"),
        identity_file=Path(key) if key else None,
        options=tuple(block.get("options", ())),
    )


def _gpus(value: Any) -> tuple[int, ...] | None:
    return tuple(value) if isinstance(value, list) else None


def _share(value: float | None) -> float | None:
    return None if value is None else float(value)


def build_worker(entry: Mapping[str, Any], cluster_share: float | None) -> Worker:
    plain = ("nccl_socket_ifname", "path", "arch", "data_path", "docker", "tunnel")
    return Worker(
        local_devices=_gpus(entry.get("local_devices")),
        gpu_ram_share=_share(entry.get("gpu_ram_share", cluster_share)),
        ssh=build_ssh(entry["ssh"], parse_host(entry["host"])) if "ssh" in entry else None,
        **{key: entry[key] for key in plain if key in entry},
    )


def build_join(block: Mapping[str, Any], controller: Controller | None, share: float | None) -> Join:
    host, port = parse_endpoint(block["controller"]) if "controller" in block else ("127.0.0.1", None)
    if controller and "controller" not in block:
        host, port = (host if "ssh" in block else controller.address), controller.port
    source = dict(block.get("source", {}))
    return Join(
        controller=join_address(host, port or Controller.port),
        ssh=build_ssh(block["ssh"], "") if "ssh" in block else None,
        source=Source(source.pop("from"), **source) if "from" in source else None,
        libtorch=_VARIANTS.get(block.get("libtorch", ""), block.get("libtorch")),
        devices=_gpus(block.get("devices")),
        data_path=block.get("data_path", "/flodl/data" if "data_source" in block else None),
        gpu_ram_share=_share(block.get("gpu_ram_share", share)),
        args=tuple(block.get("args", ())),
        given={key: value for key, value in block.items() if key != "token"},
        **{key: block[key] for key in ("bin", "host", "persist", "data_source", "sig_probe") if key in block},
    )


def as_recipe(
    worker: Worker, controller: str, recipe: Mapping[str, Any], own: Mapping[str, Any]
) -> dict[str, Any]:
    """The recipe with what a worker's entry says of the same things. The host's `own` override still wins."""
    devices = worker.local_devices and list(worker.local_devices)
    settings = {"devices": devices, "data_path": worker.data_path}
    hop = {"ssh": {"target": controller}} if worker.tunnel else {}
    return {**hop, **recipe, **{key: value for key, value in settings.items() if value and key not in own}}


def patch_recipe(doc: Document, recipe: Mapping[str, Any], at: Keys) -> dict[str, Any]:
    """The recipe with the override at `at` merged in, and checked where that changed it."""
    patch = doc.get(*at, default={})
    block = copy.deepcopy(dict(recipe))
    for key, value in patch.items():
        block[key] = {**block.get(key, {}), **value} if isinstance(value, dict) else value
    for *parents, key in (keys[len(at) :] for keys in doc.deletions if keys[: len(at)] == at):
        (block.get(str(parents[0]), {}) if parents else block).pop(str(key), None)
    for part, needed in (("source", "from"), ("ssh", "target")):
        if part in patch and needed not in block[part] and not doc.given(*at, part, needed):
            cause = f"Neither {dotted((*at, part))} nor the recipe under it has {needed}."
            doc.flag((*at, part), "missing-key", cause, f"Add {needed}.")
    for key, other in (("bin", "source"), ("source", "bin")):
        if key in patch and other in block:
            cause = f"With {dotted((*at, key))}, this host has both bin and source."
            doc.flag((*at, key), "conflict", cause, f"Add `{other}: ~` beside it to drop the recipe's.")
            break
    return block


def check_recipe(doc: Document) -> None:
    if doc.given("join", "bin") and doc.given("join", "source"):
        fix = "Keep bin for a binary that the host has, or source to build one (its artifact is source.bin)."
        doc.flag(("join", "bin"), "conflict", "join has both bin and source.", fix)


def _is_remote(worker: Mapping[str, Any]) -> bool:
    return "ssh" in worker or "host" not in worker or not names_this_machine(parse_host(worker["host"]))


def check_workers(doc: Document, launcher: bool) -> None:
    workers = doc.get(*WORKERS, default=[])
    if launcher and doc.get(*WORKERS) == [] and not _on(doc, "discovery"):
        fix = "List a worker, or set cluster.controller.join.discovery: true with min_rank_start."
        doc.flag(WORKERS, "no-workers", "cluster.workers is empty, and discovery is off.", fix)
    seen: dict[str, int] = {}
    for index, worker in enumerate(workers):
        at = (*WORKERS, index)
        if "host" in worker and (first := seen.setdefault(same_as(worker["host"]), index)) != index:
            cause = f"{worker['host']} is also the worker at {doc.place(*WORKERS, first)}."
            doc.flag((*at, "host"), "duplicate-host", cause, "List each host once, with all its GPUs.")
        if len(workers) > 1 and worker.get("nccl_socket_ifname") == "":
            cause = f"{dotted(at)}.nccl_socket_ifname is blank, and there are several workers."
            doc.flag((*at, "nccl_socket_ifname"), "bad-value", cause, "Name the interface (see `ip addr`).")
        if worker.get("tunnel") and not _is_remote(worker):
            cause = f"{worker['host']} is this machine, so it cannot tunnel."
            doc.flag((*at, "tunnel"), "conflict", cause, "Remove tunnel from this worker.")
        tunnels = worker.get("tunnel") or doc.broken(*at, "tunnel")
        if doc.get(*WINDOW, "tunnel_only") and "host" in worker and _is_remote(worker) and not tunnels:
            cause = f"With tunnel_only, {worker['host']} could not reach the controller."
            doc.flag(at, "conflict", cause, "Add tunnel: true to this worker.")


def _on(doc: Document, key: str) -> bool:
    """Whether a switch of the window is on, or may be once its fault is mended."""
    return bool(doc.get(*WINDOW, key)) or doc.broken(*WINDOW, key) or doc.broken(*WINDOW)


def build_admission(doc: Document) -> Admission:
    window = {key: value for key, value in doc.get(*WINDOW, default={}).items() if key != "token"}
    offers = [_gpus(worker.get("local_devices")) for worker in doc.get(*WORKERS, default=[])]
    capacity = sum(len(offer) for offer in offers if offer) if offers and all(offers) else None
    aimless = window.get("discovery") or window.get("start") == "manual"
    defaults = {
        "min_rank_start": None if window.get("discovery") else capacity,
        "target_ranks": None if aimless else capacity,
        "max_join_timeout": max(Admission.max_join_timeout, window.get("join_timeout", 0)),
    }
    return Admission(**(defaults | window))


def check_window(doc: Document, window: Admission) -> None:
    def conflict(key: str, cause: str, fix: str) -> None:
        doc.flag((*WINDOW, key), "conflict", cause, fix)

    if window.discovery and not doc.given(*WINDOW, "min_rank_start"):
        cause = "With discovery, cluster.controller.join needs min_rank_start."
        doc.flag((*WINDOW, "discovery"), "missing-key", cause, "Add it: the number of GPUs to wait for.")
    quorum, target = window.min_rank_start, window.target_ranks
    sound = not any(doc.broken(*WINDOW, k) for k in ("min_rank_start", "target_ranks", "discovery", "start"))
    if window.start == "manual" and doc.given(*WINDOW, "target_ranks"):
        conflict(
            "target_ranks", "target_ranks has no effect with start: manual.", "Remove it, or use hybrid."
        )
    elif sound and quorum and target and target < quorum:
        key = "target_ranks" if doc.given(*WINDOW, "target_ranks") else "min_rank_start"
        fix = "Lower min_rank_start or raise target_ranks. Unset, each is the number of the workers' GPUs."
        conflict(key, f"target_ranks ({target}) is below min_rank_start ({quorum}).", fix)
    if window.max_join_timeout < window.join_timeout and not doc.broken(*WINDOW, "join_timeout"):
        cause = f"max_join_timeout ({window.max_join_timeout}) is below join_timeout ({window.join_timeout})."
        conflict("max_join_timeout", cause, "Raise it, or lower join_timeout.")
    if window.open_admission and doc.given(*WINDOW, "token"):
        conflict("open_admission", "open_admission is true, and there is a token.", "Remove one of the two.")
    if window.tunnel_only and not _on(doc, "discovery"):
        conflict("tunnel_only", "tunnel_only needs discovery.", "Add discovery: true and min_rank_start.")


def check_admittance(doc: Document) -> None:
    """Refuse a file that describes floDl's launcher and agents that it would never let in."""
    if not doc.get("cluster", "controller") or doc.given(*WINDOW, "token"):
        return
    remote = [worker for worker in doc.get(*WORKERS, default=[]) if _is_remote(worker)]
    on_loopback = _on(doc, "tunnel_only") or (remote and all(worker.get("tunnel") for worker in remote))
    if on_loopback or _on(doc, "open_admission"):
        sources: list[Keys] = [("join", "token"), ("deploy", "token_file"), ("deploy", "token_env")]
        for keys in (keys for keys in sources if doc.given(*keys)):
            cause = f"The agents have {dotted(keys)}, but an open launcher expects them to have no token."
            fix = "Remove it, or make it cluster.controller.join.token and remove any open_admission."
            doc.flag(keys, "token-not-at-launcher", cause, fix, WARNING)
        return
    if key := next((key for key in ("token_file", "token_env") if doc.given("deploy", key)), None):
        cause = f"floDl's launcher does not read deploy.{key}, and makes a new token for each run."
        fix = "Give the launcher the same token as cluster.controller.join.token, in an overlay of its own."
        doc.flag(("deploy", key), "token-not-at-launcher", cause, fix, WARNING)
        return
    cause = "No agent could be admitted: the controller has no token, so it makes a new one for each run."
    fix = "Set cluster.controller.join.token, which the agents get too, or open_admission: true."
    doc.flag(("join", "token") if doc.given("join") else WINDOW, "never-admitted", cause, fix)
