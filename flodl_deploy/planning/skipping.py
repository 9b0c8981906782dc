"""The hosts that a run goes on without.

A discovered host that fails is left out with a warning. A dead one fails the run, once the rest are prepared.
"""

from __future__ import annotations

from flodl_modules.module_utils.base.findings import WARNING, Finding
from flodl_modules.module_utils.base.records import Report
from flodl_modules.module_utils.probe.report import conclude, errors_of

SKIPPED = "host-skipped"


def skipping(host: str, fault: Finding) -> Finding:
    """The warning that a discovered host is skipped for this fault."""
    cause = f"{host} of discover.ssh_hosts is skipped ({fault.code}): {fault.cause}"
    return Finding("host-skipped", cause, fault.fix, WARNING)


def left_out(report: Report) -> Report:
    """A failed report, with each error turned into the warning that its host is skipped."""
    errors = errors_of(report)
    findings = [
        (skipping(report["host"], finding) if finding in errors else finding).to_json()
        for finding in map(Finding.from_json, report["findings"])
    ]
    return {**conclude({**report, "findings": findings}, {}, strict=False), "left_out": True}


def reason_of(report: Report | None) -> Finding | None:
    """Why a report's host was left out."""
    return next(
        (Finding.from_json(f) for f in (report["findings"] if report else ()) if f["code"] == SKIPPED), None
    )


def is_dead(report: Report) -> bool:
    """Whether the host's only error is that it cannot be reached."""
    return {finding.code for finding in errors_of(report)} == {"unreachable"}
