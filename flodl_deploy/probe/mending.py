"""The faults that a deploy is about to mend, and that therefore must not stop it."""

from __future__ import annotations

from flodl_modules.module_utils.base.findings import ERROR
from flodl_modules.module_utils.base.records import Report

from ..config import Host
from ..supply.libtorch import wanted_by

PACKAGES = ("program-missing", "headers-missing")


def awaits_network(report: Report) -> bool:
    """Whether the host's calls across the private network were left out, or failed."""
    findings = report["findings"]
    failed = any(findings[position]["severity"] == ERROR for position in report["checks"].get("pairs", ()))
    return failed or any(finding["code"] == "network-not-up" for finding in findings)


def without_mendable(report: Report, host: Host, *, network: bool = False) -> Report:
    """Each role refuses what it cannot mend after all, and a second probe then judges the result."""
    checks = ["libtorch", "nccl"] if wanted_by(host) else []
    if host.join and host.join.data_source and not host.worker:
        checks += ["data", "consistency"]
    if network:  # the private network is about to be set up
        checks.append("pairs")
    excused = {position for check in checks for position in report["checks"].get(check, ())}
    findings = [
        finding
        for position, finding in enumerate(report["findings"])
        if position not in excused and finding["code"] not in PACKAGES
    ]
    return {**report, "findings": findings}
