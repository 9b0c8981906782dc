"""Starts a host's report, and draws its verdict from its findings."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Mapping

from ..base.findings import ERROR, WARNING, Finding
from ..base.records import Report

FORMAT = 1


def blank_report(host: str) -> Report:
    return {
        "host": host,
        "gpus": [],
        "libtorch": None,
        "data_path": None,
        "nccl": None,
        "issues": [],
        "warnings": [],
        "ready": False,
        "format": FORMAT,
        "left_out": False,
        "findings": [],
        "checks": {},
        "system": None,
        "cpu": None,
        "memory": None,
        "memory_pools": [],
        "disks": {},
        "checkpoint_path": None,
        "network": None,
        "ports": [],
        "pairs": [],
    }


def conclude(report: Report, more: Mapping[str, Iterable[Finding]], *, strict: bool) -> Report:
    """The report with more checks' findings, and the verdict that follows from all of them."""

    def weighed(finding: Finding) -> Finding:
        return replace(finding, severity=ERROR) if strict and finding.severity == WARNING else finding

    findings = [weighed(Finding.from_json(one)) for one in report["findings"]]
    checks = {name: list(positions) for name, positions in report["checks"].items()}
    for name, theirs in more.items():
        checks.setdefault(name, [])
        for finding in map(weighed, theirs):
            if finding not in findings:
                findings.append(finding)
            checks[name].append(findings.index(finding))
    issues, warnings = (
        [f"{one.cause} {one.fix}".strip() for one in findings if one.severity == severity]
        for severity in (ERROR, WARNING)
    )
    return {
        **report,
        "issues": issues,
        "warnings": warnings,
        "ready": not issues,
        "findings": [one.to_json() for one in findings],
        "checks": checks,
    }


def errors_of(report: Report) -> list[Finding]:
    return [Finding.from_json(one) for one in report["findings"] if one["severity"] == ERROR]
