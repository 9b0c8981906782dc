"""The shape of a host's report: floDl's fields, then ours."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterable, Mapping

from ..base.findings import ERROR, WARNING, Finding

FORMAT = 1


def blank_report(host: str) -> dict[str, Any]:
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


def conclude(
    report: dict[str, Any], more: Mapping[str, Iterable[Finding]], *, strict: bool
) -> dict[str, Any]:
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
    verdict = {"issues": issues, "warnings": warnings, "ready": not issues}
    return {**report, **verdict, "findings": [one.to_json() for one in findings], "checks": checks}


def errors_of(report: Mapping[str, Any]) -> list[Finding]:
    return [Finding.from_json(one) for one in report["findings"] if one["severity"] == ERROR]
