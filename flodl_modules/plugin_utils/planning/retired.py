"""Nodes that `fdl-deploy drain` has retired. The hosts remember them, so that a redeploy leaves them so."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...module_utils.findings import refuse
from ..config import Cluster
from .deployed import deployed_manifests


def retired_before(cluster: Cluster, surveys: Mapping[str, Any]) -> list[str]:
    return list(next((manifest.get("retired", ()) for manifest in deployed_manifests(cluster, surveys)), ()))


def with_retired(cluster: Cluster, surveys: Mapping[str, Any], orders: Mapping[str, bool]) -> Cluster:
    """`orders` says by addr whom this run retires, and whom it takes back."""
    assert cluster.pipeline
    before = retired_before(cluster, surveys)
    nodes = cluster.pipeline.nodes
    if unknown := sorted(set(orders) - {node.addr for node in nodes}):
        fix = f"Name one of {', '.join(node.addr for node in nodes)}."
        raise refuse("not-in-cluster", f"{unknown[0]} is not a node of {cluster.path}.", fix, permanent=True)
    # Once the file itself says draining, it alone decides.
    retired = tuple(n.addr for n in nodes if n.role != "draining" and orders.get(n.addr, n.addr in before))
    nodes = tuple(replace(node, role="draining") if node.addr in retired else node for node in nodes)
    if retired and all(node.role == "draining" for node in nodes):
        cause = f"With {', '.join(retired)} retired, no node would be left to hold the model."
        raise refuse("no-nodes", cause, "Add a node first, or stop with `fdl-deploy down`.", permanent=True)
    return replace(cluster, pipeline=replace(cluster.pipeline, nodes=nodes, retired=retired))
