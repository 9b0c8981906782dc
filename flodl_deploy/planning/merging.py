"""Makes one host's manifest from its parts in each pipeline, and decides whether the controller restarts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.records import DeployedPipeline, Manifest
from flodl_modules.module_utils.install.release import CONTROLLER, TAKEN_UP, model_of

from .manifest import keyed


def merge(parts: Sequence[Manifest], deployed: Manifest | None = None) -> Manifest:
    """Join the parts. A stage keeps the restart key of its own, so no other pipeline bears on it."""
    manifest: Manifest = {
        **parts[0],
        "nodes": dict(parts[0]["nodes"]),
        "services": dict(parts[0]["services"]),
    }
    for position, part in enumerate(parts[1:], 1):
        own = {key: value for key, value in part.items() if key in DeployedPipeline.__annotations__}
        manifest.setdefault("other_pipelines", []).append(cast(DeployedPipeline, own))
        manifest["services"].update(part["services"])
        if part["services"].keys() - {CONTROLLER}:
            manifest["environment"] = part["environment"]
        for name, node in part["nodes"].items():
            if name != CONTROLLER:
                manifest["nodes"][name] = {**node, "pipeline": position}
            elif (part["model"]["signature"], node["units"]) not in _whole_models(manifest):
                manifest["nodes"][f"{name}-{position + 1}"] = {**node, "pipeline": position}
    if service := manifest["services"].get(CONTROLLER):
        pipelines = [one for part in parts for one in _controller_settings(part)["pipelines"]]
        settings = {**service["settings"], "pipelines": pipelines}
        settings["generation"] = _generation(pipelines, _controller_settings(deployed))
        manifest["services"][CONTROLLER] = keyed(manifest, CONTROLLER, {**service, "settings": settings})
    return manifest


def replaced(manifest: Manifest, deployed: Manifest | None) -> list[str]:
    """A node of each deployed pipeline that does not go on as one of the manifest's."""
    if CONTROLLER not in manifest["services"]:
        return []
    staying = {
        (_identity(one), stage["addr"])
        for one in _controller_settings(manifest)["pipelines"]
        for stage in one["stages"]
    }
    before = _controller_settings(deployed).get("pipelines", ())
    if len(before) == 1 and _identity(before[0]) in {identity for identity, _ in staying}:
        return []  # it is followed, even where all its nodes are new
    return [
        one["stages"][0]["addr"]
        for one in before
        if one["stages"] and not any((_identity(one), stage["addr"]) in staying for stage in one["stages"])
    ]


def _whole_models(manifest: Manifest) -> list[tuple[str, list[str]]]:
    """What the controller's host keeps for `serve_weights`, so that copies need it once."""
    nodes = (node for name, node in manifest["nodes"].items() if name.startswith(CONTROLLER))
    return [(model_of(manifest, node)["signature"], node["units"]) for node in nodes]


def _controller_settings(manifest: Manifest | None) -> Mapping[str, Any]:
    service = manifest["services"].get(CONTROLLER) if manifest else None
    return service["settings"] if service else {}


def _identity(pipeline: Mapping[str, Any]) -> str:
    """A digest of the settings that a running pipeline cannot take up."""
    return digest({key: value for key, value in pipeline.items() if key not in TAKEN_UP})


def _generation(pipelines: Sequence[Mapping[str, Any]], deployed: Mapping[str, Any]) -> str:
    """A value that stays while any pipeline does. A new one restarts the controller."""
    wanted = set(map(_identity, pipelines))
    stays = not wanted.isdisjoint(map(_identity, deployed.get("pipelines", ())))
    return str(deployed["generation"]) if stays else digest(sorted(wanted))
