"""The rules for nodes' `layers` that need no model. The planner checks the rest."""

from __future__ import annotations

from typing import Any

from ...module_utils.findings import WARNING
from .document import Document
from .values import parse_layers

_NODES = ("pipeline", "nodes")


def check_layers(doc: Document, nodes: list[dict[str, Any]]) -> None:
    manual = doc.get("pipeline", "placement", "policy") == "manual"
    end = 0  # of the last pinned range
    # Whether a node since then may take the layers that follow it. Unless the policy is manual, the
    # planner judges both ends of the model.
    open_ended = not manual
    for index, node in enumerate(nodes):
        keys, role = (*_NODES, index, "layers"), node.get("role", "active")
        if role == "standby" and "layers" in node:
            cause = f"pipeline.nodes[{index}].layers is not used, because a standby copies another's layers."
            doc.flag(keys, "no-effect", cause, "Remove it. standby_for says whose.", WARNING)
        if role != "active" or doc.broken(*_NODES, index, "role"):
            open_ended = open_ended or role != "standby"  # a standby may take a draining node's place
        elif "layers" in node:
            first, stop = parse_layers(node["layers"])
            if first < end or (first > end and not open_ended):
                fault = "a gap" if first > end else "an overlap"
                cause = f"Layers {first}:{stop} make {fault}: the next layer to serve is {end}."
                doc.flag(keys, "layers-not-contiguous", cause, f"Start this range at {end}. 0:16 ends at 15.")
            end, open_ended = stop, False
        else:
            if manual and node and not doc.given(*keys):
                cause = f"pipeline.nodes[{index}] has no layers, which policy: manual needs."
                fix = 'Add a range such as layers: "0:16", or change the policy.'
                doc.flag(keys, "missing-key", cause, fix)
            open_ended = True
