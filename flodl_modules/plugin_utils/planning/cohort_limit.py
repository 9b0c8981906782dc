"""What a run with --limit may not do to a torch cluster, as the hosts outside it would not follow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ...module_utils.findings import Finding, Refusal
from ...module_utils.release import CONTROLLER, JOIN
from ...module_utils.script.record import ORIGIN_DIGITS
from ..config import Cluster
from .cohort import manifest_for

Manifest = Mapping[str, Any]


def require_whole(
    cluster: Cluster, planned: Mapping[str, Any], outsiders: Mapping[str, Mapping[str, Any]], token: str
) -> None:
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
    yield from (key for key in ("token", "controller") if deployed.get(key) != wanted[key])
    trainers = [_settings(one, JOIN)["recipe"] for one in ours if JOIN in one["services"]]
    job = _job(deployed)
    if job and job != _job(wanted) and any(recipe["sig_probe"] for recipe in trainers):
        yield "the script and its arguments"
    window = _settings(deployed, CONTROLLER).get("window")
    if window and not window["discovery"] and any(one["host"] not in window["roster"] for one in trainers):
        yield "which hosts may join"


def _settings(manifest: Manifest, service: str) -> Mapping[str, Any]:
    settings: Mapping[str, Any] = manifest["services"].get(service, {}).get("settings", {})
    return settings


def _job(manifest: Manifest) -> tuple[str, list[str]] | None:
    settings = _settings(manifest, JOIN)
    if "script" not in settings:
        return None
    return settings["script"][:ORIGIN_DIGITS], list(settings["recipe"]["args"])
