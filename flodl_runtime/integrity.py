"""What a process checks its weights against, as it reads them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from flodl_modules.module_utils.base.files import sha256_file
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.ledger import DamageReports, Ledger

from .settings import Settings

DIGEST_HEADER = "x-flodl-sha256"  # of a unit that the controller sends
FETCHED_LEDGER = "ledger.json"


class Damaged(Refusal):
    """A weight file is not what was delivered."""

    @classmethod
    def at(cls, file: Path, why: str) -> Damaged:
        fix = "Run `fdl-deploy up`, which sends these weights again. If it happens again, check the disk."
        return cls([Finding("weights-damaged", f"{file} is damaged: {why}.", fix)])


@dataclass(frozen=True)
class Integrity:
    """The recorded hashes of weight files. They are read at each use, as a deploy may repair a file."""

    ledgers: tuple[Path, ...]  # none for a process that no deploy has set up, which has nothing to go by
    reports: DamageReports
    checkpoint: Mapping[str, str] = field(default_factory=dict)  # the user's files, and this model's hashes

    @classmethod
    def parse(cls, settings: Settings) -> Integrity:
        if not settings.has("integrity"):
            return cls((), DamageReports(settings.path("fault_file").parent))
        section, fetched = settings.section("integrity"), settings.optional_path("fetch_dir")
        return cls(
            (*section.paths("ledgers"), *([fetched / FETCHED_LEDGER] if fetched else [])),
            DamageReports(section.path("reports")),
            section.section("checkpoint").values,
        )

    def sha256_of(self, file: Path) -> str | None:
        """None for a file that is unknown, has changed, or is known to be damaged."""
        if not self.ledgers:
            return sha256_file(file)
        hashes = (Ledger(path).hash_of(file) for path in self.ledgers)
        return None if self.reports.has(file) else next(filter(None, hashes), None)

    def report(self, file: Path, why: str) -> Damaged:
        self.reports.add(file)
        return Damaged.at(file, why)

    def checker(self) -> Callable[[Path, str, str], None] | None:
        """A check of each part of a file, by its name and the SHA-256 that it was read with."""
        ledgers = list(map(Ledger, self.ledgers))

        def check(file: Path, part: str, sha256: str) -> None:
            ledger = next((one for one in ledgers if one.parts(file)), None)
            if not ledger or self.checkpoint.get(str(file)) not in (None, ledger.last_hash(file)):
                raise Damaged.at(file, "no deploy has found it to be this model's")
            if self.reports.has(file):
                raise Damaged.at(file, "it has failed its check before")
            if (ledger.parts(file) or {}).get(part) != sha256:
                raise self.report(file, f"{part} has another SHA-256 than when it was delivered")

        return check if ledgers else None
