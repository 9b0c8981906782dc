"""The cluster that a file has deployed, for the commands that only ask or steer it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flodl_modules.module_utils.findings import Refusal
from flodl_modules.plugin_utils.config import Cluster
from flodl_modules.plugin_utils.control import Records
from flodl_modules.plugin_utils.fleet.book import Book
from flodl_modules.plugin_utils.fleet.roster import PRESENT

from .access import controller_client, state_of
from .common import load, note


def load_deployed(file: Path | None, env: str | None, inventories: Sequence[str] | None = None) -> Cluster:
    """The file's cluster, despite harmless faults, and with the name, home and port of its last deploy."""
    cluster = load(file, env, lenient=True)
    if cluster.workload == "flodl":  # it has no controller of ours, and the playbook that asks it does this
        return cluster
    for fault in cluster.faults:
        note(f"warning: {fault}")
    deployed = _as_last_deployed(cluster, inventories or ())
    was, now = _described(deployed), _described(cluster)
    if was != now:
        if _answers(cluster):  # another control node has deployed the edit
            return cluster
        note(f"warning: the file now says {now}. This is {was}, as it was last deployed.")
    return deployed


def _as_last_deployed(cluster: Cluster, inventories: Sequence[str]) -> Cluster:
    book = Book(cluster, inventories)
    book.follow_rename()
    name = min((entry.former for entry in book.roster.having(PRESENT)), default="") or cluster.name
    cluster = replace(cluster, name=name, home=str(book.home) if book.home else cluster.home)
    origin = (Records.of(cluster).access() or {}).get("origin")
    if cluster.controller and origin:
        return replace(cluster, controller=replace(cluster.controller, port=origin["port"]))
    return cluster


def _described(cluster: Cluster) -> str:
    return f"{cluster.name} at {cluster.controller.url}" if cluster.controller else cluster.name


def _answers(cluster: Cluster) -> bool:
    try:
        with controller_client(cluster, asks=False) as client:
            return bool(state_of(client).get("cluster") == cluster.name)
    except Refusal:
        return False
