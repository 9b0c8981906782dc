"""Probe reports as JUnit XML: a suite per host, a case per check."""

from __future__ import annotations

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from flodl_modules.module_utils.base.findings import ERROR, Finding
from flodl_modules.module_utils.base.owned import with_digest
from flodl_modules.module_utils.base.records import Report

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(reports: Sequence[Report]) -> str:
    """A check that ran on another host and not on this one is a skipped case."""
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
