"""What we tell a user when something is wrong: a stable code, the cause and the fix.

A finding or a refusal masks the secrets of every URL in it, so callers may quote settings and other programs.
"""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass, field, replace
from typing import Any, Collection, Iterable, List, Mapping

from .diffs import hide_url_secrets

ERROR = "error"
WARNING = "warning"
NOTICE = "notice"
OUT_OF_MEMORY = "out-of-memory"  # a code on which the agent and the controller act
MEMORY_FAULTS = "FLODL_MEMORY_FAULTS"  # a service's variable: how often its agent has seen it end so


@dataclass(frozen=True)
class Finding:
    code: str
    cause: str
    fix: str
    severity: str = ERROR
    hosts: tuple[str, ...] = field(default=(), compare=False)  # those at fault, where one task judges all

    def __post_init__(self) -> None:
        for name in ("cause", "fix"):
            if isinstance(text := getattr(self, name), str):  # `from_json` takes what a peer has sent
                object.__setattr__(self, name, hide_url_secrets(text))

    def on(self, *hosts: str) -> Finding:
        return replace(self, hosts=tuple(dict.fromkeys(hosts)))

    def to_json(self) -> dict[str, Any]:
        text = {"code": self.code, "cause": self.cause, "fix": self.fix, "severity": self.severity}
        return {**text, "hosts": list(self.hosts)} if self.hosts else text

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Finding:
        finding = cls(data["code"], data["cause"], data["fix"], data.get("severity", ERROR))
        return finding.on(*data.get("hosts", ()))

    def __str__(self) -> str:
        return f"{self.cause} [{self.code}]" + (f"\nFix: {self.fix}" if self.fix else "")


class Refusal(Exception):
    """Work cannot go on. A permanent refusal exits 2: trying again unchanged will not help."""

    def __init__(self, findings: Iterable[Finding], *, permanent: bool = False, log: str = "") -> None:
        self.findings = tuple(findings)
        self.permanent = permanent
        self.log = log = hide_url_secrets(str(log or ""))
        super().__init__("\n".join(map(str, self.findings)) + (f"\nLog:\n{log}" if log else ""))

    @property
    def exit_code(self) -> int:
        return 2 if self.permanent else 1

    def on(self, *hosts: str) -> Refusal:
        """The same refusal, with these hosts at fault."""
        return Refusal([one.on(*hosts) for one in self.findings], permanent=self.permanent, log=self.log)

    def by_host(self, known: Collection[str], otherwise: Collection[str]) -> dict[str, Refusal]:
        """Each host's share. A finding that names none of the `known` hosts goes to those in `otherwise`."""
        shares: dict[str, list[Finding]] = {}
        for finding in self.findings:
            for host in [name for name in finding.hosts if name in known] or otherwise:
                shares.setdefault(host, []).append(finding.on())
        return {host: Refusal(own, permanent=self.permanent, log=self.log) for host, own in shares.items()}

    def to_json(self) -> dict[str, Any]:
        return {
            "findings": [finding.to_json() for finding in self.findings],
            "permanent": self.permanent,
            "log": self.log,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Refusal:
        findings = [Finding.from_json(finding) for finding in data["findings"]]
        return cls(findings, permanent=bool(data.get("permanent")), log=data.get("log", ""))


def refuse(code: str, cause: str, fix: str, *, permanent: bool = False, log: str = "") -> Refusal:
    """A refusal with one finding, ready to raise."""
    return Refusal([Finding(code, cause, fix)], permanent=permanent, log=log)


def record_damaged(path: str) -> Finding:
    cause = f"{path} is damaged, and counts as missing."
    fix = "If this comes again, mend or restore it, or else delete it. A list's sound entries still count."
    return Finding("record-damaged", cause, fix, WARNING)


class _DamagedRecords(List[str]):
    """The paths of those that this process and its children have met.

    A list, because one thread may read it while another adds to it. Two may then add the same path.
    """

    is_collected = False  # by a module or an action, whose standard error is not for the user

    def note(self, paths: Iterable[str]) -> None:
        for path in (path for path in paths if path not in self):
            self.append(path)
            if not self.is_collected:
                with contextlib.suppress(OSError):
                    sys.stderr.write(f"warning: {record_damaged(path)}\n")


damaged_records = _DamagedRecords()


def gb(size: float) -> str:
    """A byte count as people read it, in powers of ten."""
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
