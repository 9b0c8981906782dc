"""What the probe, the planner, the image builder and the commands ask of a workload."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from flodl_modules.module_utils.base.findings import Finding
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.base.records import Manifest, Report, Surveys

from ..config import Cluster, Host
from ..planning.records import Plan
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
    """A kind of job. `WORKLOADS` has one instance for each name."""

    has_controller: bool  # one of ours runs, so a token is made and hosts outside --limit must agree
    has_runs: bool  # that controller forms numbered runs, which outlast an agent's restart
    serves: bool  # it answers requests, and has no job that a deploy must let finish
    parts: Sequence[str]  # the roles that prepare a host before its release, in order
    services: tuple[str, ...]  # the packages of the runtime that its zipapp holds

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
