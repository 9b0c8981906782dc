"""What a deploy refuses whatever its hosts are like, found by the deploy's own checks and with no network."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.libtorch.ensure import download_named
from flodl_modules.module_utils.system.torch_builds import BUILDS
from flodl_modules.module_utils.system.variants import VARIANTS

from .config import Cluster, unsupported
from .config.support import require_ssh_config
from .planning.cohort import AGENT, cohort_faults
from .planning.training import training_faults
from .supply.kits import Kits
from .supply.libtorch import origin_of, wanted_by
from .supply.models.folder import weights_in
from .supply.requirements import Needs
from .supply.script import ScriptNeeds
from .supply.target import CONDA_SUBDIRS, Target

USUAL = Target("linux", "x86_64")  # stands for the hosts, which are not asked

Check = Callable[[], object]


def refusals_of(cluster: Cluster) -> list[Finding]:
    """For a first deploy, and by the file alone: an inventory's variables may yet mend some."""
    findings = unsupported(cluster)
    if cluster.workload is None and not cluster.hosts:
        cause = f"{cluster.path} names no host and no workload, so there is nothing to deploy."
        findings.append(Finding("no-hosts", cause, "Write a starter file with `fdl-deploy init`."))
    if cluster.workload == "torch" and not (cluster.takes_inventory and cluster.join):
        findings += cohort_faults(cluster)
    if cluster.workload == "flodl":
        findings += training_faults(cluster, cluster.hosts)
    for ways in _checks(cluster):
        faults = [_faults(way) for way in ways]
        findings += faults[0] if faults and all(faults) else ()
    return list(dict.fromkeys(finding.on() for finding in findings))


def _faults(check: Check) -> tuple[Finding, ...]:
    try:
        check()
    except Refusal as refusal:
        return refusal.findings
    return ()


def _checks(cluster: Cluster) -> Iterator[list[Check]]:
    """Each check in all the ways that a host may call for. It fails if they all do."""
    kits, hosts = Kits(cluster, lambda _: None), cluster.hosts or (cluster.host_defaults,)
    yield [partial(require_ssh_config, cluster)]
    if cluster.pipeline:
        if Path(cluster.pipeline.model).is_absolute():
            yield [partial(weights_in, Path(cluster.pipeline.model))]
        yield [partial(kits.require_wheels, USUAL, Needs("cpu" if cluster.pipeline.nodes else None))]
    elif cluster.workload == "torch":
        yield [partial(kits.require_wheels, USUAL, AGENT)]
        for named in dict.fromkeys(
            join.libtorch for join in (cluster.join, *(h.join for h in hosts)) if join
        ):
            builds = [named] if named and named in BUILDS else list(BUILDS)
            yield [partial(_require_script_needs, kits, build) for build in builds]
    else:
        for named in filter(None, dict.fromkeys(map(wanted_by, hosts))):
            yield _archive_checks(cluster, named)


def _require_script_needs(kits: Kits, build: str) -> None:
    kits.require_wheels(USUAL, ScriptNeeds.of(build, kits.cluster.requirements, USUAL))


def _archive_checks(cluster: Cluster, named: str) -> list[Check]:
    """None where libtorch comes from a server."""
    origin, one = origin_of(cluster), download_named(named)
    return [
        partial(origin.files, variant, platform)
        for variant in (VARIANTS if named == "auto" else [one] if one else [])
        for platform in CONDA_SUBDIRS
        if not (origin.url(variant, platform) or origin.needs_pip(platform))
    ]
