"""Clusters that share a home share one `.active`. It names the variant of one, and each runs its own."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..base.installed import NAME, POINTER, SITE, Record
from ..base.layout import path_name


@dataclass(frozen=True)
class Sharing:
    """One cluster's reading of the record that claims.py keeps in a libtorch folder."""

    folder: Path
    cluster: str
    host: str

    @property
    def own(self) -> str | None:
        """The variant that this cluster's last deploy left ready here."""
        record = Record(self.folder / NAME, f"{self.cluster}/{path_name(self.host)}")
        return next((entry.facts.get("ready") for entry in record.own(SITE)), None)

    def is_anothers(self, variant: str | None) -> bool:
        claims = Record(self.folder / NAME, "").entries(SITE)
        return any(
            one.facts.get("variant") == variant and one.site.split("/")[0] != self.cluster for one in claims
        )

    def chosen(self, active: str | None) -> str | None:
        """What this cluster runs on. A variant that the user has activated holds for all."""
        pointers = Record(self.folder / NAME, "").own(POINTER)
        deployed = any(active in entry.facts["ours"] for entry in pointers) or self.is_anothers(active)
        return (self.own if deployed else None) or active
