"""What we tell a user when something is wrong: a stable code, the cause and the fix."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Iterable, Mapping

ERROR = "error"
WARNING = "warning"
NOTICE = "notice"


@dataclass(frozen=True)
class Finding:
    code: str
    cause: str
    fix: str
    severity: str = ERROR

    def to_json(self) -> dict[str, str]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Finding:
        return cls(data["code"], data["cause"], data["fix"], data.get("severity", ERROR))

    def __str__(self) -> str:
        return f"{self.cause} [{self.code}]" + (f"\nFix: {self.fix}" if self.fix else "")


class Refusal(Exception):
    """Work cannot go on. A permanent refusal exits 2: trying again unchanged will not help."""

    def __init__(self, findings: Iterable[Finding], *, permanent: bool = False, log: str = "") -> None:
        self.findings = tuple(findings)
        self.permanent = permanent
        self.log = log
        super().__init__("\n".join(map(str, self.findings)) + (f"\nLog:\n{log}" if log else ""))

    @property
    def exit_code(self) -> int:
        return 2 if self.permanent else 1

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


def gb(size: float) -> str:
    """A byte count as people read it, in powers of ten."""
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
