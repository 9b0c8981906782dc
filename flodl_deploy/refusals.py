"""What a deploy refuses whatever its hosts are like, found by the deploy's own checks and with no network."""

from __future__ import annotations

from functools import partial
from itertools import chain

from flodl_modules.module_utils.base.findings import Finding, Refusal

from .config import Cluster, unsupported
from .config.support import require_ssh_config
from .workloads import workload_of
from .workloads.base import Check


def refusals_of(cluster: Cluster) -> list[Finding]:
    """What a first deploy would refuse by the file alone. An inventory's variables may yet mend some."""
    workload = workload_of(cluster)
    findings = [*unsupported(cluster), *workload.faults(cluster)]
    checks: list[list[Check]] = [[partial(require_ssh_config, cluster)]]
    for ways in chain(checks, workload.supply_checks(cluster)):  # one fails if all its ways do
        faults = [_faults(way) for way in ways]
        findings += faults[0] if faults and all(faults) else ()
    return list(dict.fromkeys(finding.on() for finding in findings))


def _faults(check: Check) -> tuple[Finding, ...]:
    try:
        check()
    except Refusal as refusal:
        return refusal.findings
    return ()
