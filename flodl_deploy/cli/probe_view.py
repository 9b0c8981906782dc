"""Probe reports as text for people, and as JUnit XML."""

from __future__ import annotations

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from flodl_modules.module_utils.base.findings import ERROR, NOTICE, WARNING, Finding, gb
from flodl_modules.module_utils.base.owned import with_digest
from flodl_modules.module_utils.base.records import Deep, Report

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def render(reports: Sequence[Report]) -> str:
    """A row for each host, each finding once with the hosts that have it, and the verdict."""
    rows = [_row(report) for report in reports]
    columns = [
        [title, *(row[title] or "-" for row in rows)] for title in rows[0] if any(row[title] for row in rows)
    ]
    widths = [max(map(len, column)) for column in columns]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in zip(*columns, strict=True)]
    struck = defaultdict(list)
    for report in reports:
        for finding in map(Finding.from_json, report["findings"]):
            struck[finding].append(report["host"])
    for finding in sorted(struck, key=lambda finding: (NOTICE, WARNING, ERROR).index(finding.severity)):
        lines += [
            "",
            f"{finding.severity} on {', '.join(struck[finding])}:",
            textwrap.indent(str(finding), "  "),
        ]
    red = [report["host"] for report in reports if not report["ready"]]
    verdict = f"Not ready: {', '.join(red)} ({len(red)} of {len(reports)})."
    taken = sum(not report["left_out"] for report in reports)
    lines += ["", verdict if red else f"Ready: {taken} of {len(reports)}."]
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in "\n".join(lines))


def gpus_of(report: Report) -> str:
    kinds = Counter(
        f"{gpu['name']} ({gpu['vram_mb'] / 1024:.0f} GiB)" for gpu in report["gpus"] if gpu["offered"]
    )
    return ", ".join(f"{count} x {kind}" for kind, count in kinds.items())


def _row(report: Report) -> dict[str, str | None]:
    memory, data, nccl = report["memory"], report["data_path"] or {}, report["nccl"] or {}
    trips = [pair["rtt_ms"] for pair in report["pairs"] if pair["rtt_ms"] is not None]
    rates = [pair["mbps"] for pair in report["pairs"] if pair["mbps"] is not None]
    good = sum(not pair["faults"] for pair in report["pairs"])
    return {
        "HOST": report["host"],
        "STATE": "skipped" if report["left_out"] else "ready" if report["ready"] else "NOT READY",
        "CORES": str(report["cpu"]["cores"]) if report["cpu"] else None,
        "FREE RAM": gb(memory["available"]) if memory else None,
        "FREE DISK": gb(min(disk["free"] for disk in report["disks"].values())) if report["disks"] else None,
        "GPUS": gpus_of(report),
        "LIBTORCH": report["libtorch"]["path"].rstrip("/").rpartition("/")[2] if report["libtorch"] else None,
        "NCCL": nccl.get("version") or nccl.get("via_docker"),
        "DATA": data.get("fs_type") if data.get("readable") else None,
        "PEERS": f"{good}/{len(report['pairs'])}" if report["pairs"] else None,
        "WORST RTT": f"{max(trips):.2f} ms" if trips else None,
        "LEAST RATE": f"{min(rates):.0f} Mbit/s" if rates else None,
        **_speeds(report.get("deep") or {"devices": [], "all_reduces": []}),
    }


def _speeds(deep: Deep) -> dict[str, str | None]:
    """Of the deep probe's results, the host's slowest of each sort."""
    columns = {
        "TFLOP/S": [device["tflops"] for device in deep["devices"]],
        "MEMORY GB/S": [device["memory_gbps"] for device in deep["devices"]],
        "ALL-REDUCE GB/S": [group["gbps"] for group in deep["all_reduces"]],
    }
    least = {title: min(filter(None, values), default=None) for title, values in columns.items()}
    return {title: None if value is None else f"{value:.4g}" for title, value in least.items()}


def junit_xml(reports: Sequence[Report]) -> str:
    """A suite for each host. A check that ran only on other hosts is a skipped case."""
    checks = list(dict.fromkeys(check for report in reports for check in report["checks"]))
    suites = ElementTree.Element("testsuites", name="fdl-deploy probe")
    for report in reports:
        suite = ElementTree.SubElement(suites, "testsuite", name=report["host"])
        for check in checks:
            case = ElementTree.SubElement(suite, "testcase", classname=report["host"], name=check)
            if check not in report["checks"]:
                ElementTree.SubElement(case, "skipped", message="not checked on this host")
                continue
            findings = [Finding.from_json(report["findings"][at]) for at in report["checks"][check]]
            if errors := [finding for finding in findings if finding.severity == ERROR]:
                failure = ElementTree.SubElement(
                    case, "failure", type=errors[0].code, message=errors[0].cause
                )
                failure.text = "\n".join(map(str, errors))
            if others := [f"{finding.severity}: {finding}" for finding in findings if finding not in errors]:
                ElementTree.SubElement(case, "system-out").text = "\n".join(others)
    for group in (suites, *suites):
        for total, tag in (
            ("tests", "testcase"),
            ("failures", "failure"),
            ("errors", "error"),
            ("skipped",) * 2,
        ):
            group.set(total, str(len(group.findall(f".//{tag}"))))
    ElementTree.indent(suites)
    text = _NOT_XML.sub("\ufffd", ElementTree.tostring(suites, encoding="unicode"))
    return with_digest(f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n', "<!-- {} -->")
