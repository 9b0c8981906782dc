"""What the probe, the planner, the image builder and the commands ask of a workload."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.layout import FORMAT
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.base.proof import fingerprint
from flodl_modules.module_utils.base.records import Manifest, Report, Service, Surveys

from ..config import Cluster, Host
from ..planning.records import Plan
from ..planning.work import Work, schedule
from ..supply.app import app_digest
from ..supply.models.model import Model
from ..supply.requirements import Needs
from ..supply.target import Target

USUAL = Target("linux", "x86_64")  # stands for the hosts where they are not asked

Check = Callable[[], object]  # raises a Refusal
Platforms = Sequence[tuple[Target, str | None]]  # each with the GPU build that was chosen, if any
Fetched = tuple[dict[str, Any], list[str]]  # the fields for `fetch --json`, and the names to print


@dataclass(frozen=True)
class PlanInputs:
    """What a run has learnt by the time that it plans."""

    surveys: Surveys  # of the hosts that it may change
    ended: Surveys  # of those that have dropped out
    outside: list[str]  # the hosts outside --limit
    outsiders: Surveys  # of those of them that answered
    report: Callable[[str], Report]
    token: str | None  # always set for a workload that `has_controller`
    api_key: str | None
    drain: Mapping[str, bool]  # by addr, whom this run retires and whom it takes back
    say: Say
    scratch: Path | None  # stands in for the cache in check mode


@dataclass(frozen=True)
class Bake:
    """One variant of an image."""

    cluster: Cluster
    builder: Host
    variant: str
    variants: Sequence[str]  # all that the image has
    python: str
    model: Callable[[], Model]


class Workload(Protocol):
    """How a kind of job is checked, planned and baked. Its folder has one instance, `WORKLOAD`."""

    def faults(self, cluster: Cluster) -> Iterable[Finding]:
        """What a deploy would refuse, by the file alone."""

    def supply_checks(self, cluster: Cluster) -> Iterable[list[Check]]:
        """Offline checks of the file's sources. Each list holds alternatives, of which one must pass."""

    def fetch(self, cluster: Cluster, wanted: Platforms, say: Say) -> Fetched:
        """Download all that a deploy needs."""

    def probe_request(self, cluster: Cluster, host: Host, dialled: str | None) -> dict[str, Any]:
        """The workload's fields of the probe's `Request`. `dialled` is the address that ssh connects to."""

    def plan(self, cluster: Cluster, inputs: PlanInputs) -> Plan: ...

    def waits_for(self, cluster: Cluster, dead: str) -> bool:
        """Whether no service may switch while this host is unreachable."""

    def image_builds(self, cluster: Cluster) -> list[str]:
        """The variants that an image may have. Refuses where a clone could never join."""

    def image_needs(self, variant: str) -> Needs | None:
        """What the environment of the variant's release holds."""

    def image_manifest(self, bake: Bake) -> Manifest:
        """A clone's manifest, with a placeholder for its name. Its key arrives at boot."""


def checked_plan(works: Mapping[str, Work], surveys: Surveys) -> Plan:
    """The plan for this work. Refuses with all that would stop it."""
    if findings := [finding.on(name) for name, work in works.items() for finding in work.obstacles()]:
        raise Refusal(findings)
    return schedule(works, surveys)


class Standalone:
    """A `Workload` with no controller: every host runs its one service, in the host's own Python.

    The service is a package. Its `__main__.py` runs until it is stopped, and its `check.py` exits 0 once the
    host has joined. The argument of each is a JSON file with the `settings`.
    """

    def settings(self, cluster: Cluster, host: Host) -> dict[str, Any]:
        """Of the host's service. The probe checks that a `port` among them is free, or already its own."""
        return dict(cluster.settings)

    def faults(self, cluster: Cluster) -> Iterable[Finding]:
        return ()

    def supply_checks(self, cluster: Cluster) -> Iterable[list[Check]]:
        return ()

    def fetch(self, cluster: Cluster, wanted: Platforms, say: Say) -> Fetched:
        return {}, []

    def probe_request(self, cluster: Cluster, host: Host, dialled: str | None) -> dict[str, Any]:
        port = self.settings(cluster, host).get("port")
        ports = [{"address": "0.0.0.0", "port": port, "use": "node"}] if port else []
        return {"training": False, "address": None, "ports": ports}

    def plan(self, cluster: Cluster, inputs: PlanInputs) -> Plan:
        token = inputs.token and fingerprint(inputs.token)
        works = {
            host.name: Work(host.name, self.manifest(cluster, host, survey["python"], token), survey)
            for host in cluster.hosts
            if (survey := inputs.surveys.get(host.name))
        }
        return {**checked_plan(works, inputs.surveys), "until": cluster.until or "joined"}

    def manifest(self, cluster: Cluster, host: Host, python: str, token: str | None) -> Manifest:
        name, (module,) = str(cluster.workload), cluster.traits.services
        service: Service = {"module": module, "env": dict(host.env), "settings": self.settings(cluster, host)}
        return {
            "format": FORMAT,
            "cluster": cluster.name,
            "workload": name,
            "host": host.name,
            "app": app_digest([module]),
            "token": token,
            "python": python,
            "environment": None,
            "model_files": {},
            "nodes": {},
            "services": {name: {**service, "check": f"{module}.check"}},
        }

    def waits_for(self, cluster: Cluster, dead: str) -> bool:
        return False

    def image_builds(self, cluster: Cluster) -> list[str]:
        cause = f"The workload {cluster.workload} has no image."
        raise refuse("not-supported", cause, "Deploy its hosts with `up`.", permanent=True)

    def image_needs(self, variant: str) -> Needs | None:
        return None

    def image_manifest(self, bake: Bake) -> Manifest:
        return self.manifest(bake.cluster, bake.builder, bake.python, None)
