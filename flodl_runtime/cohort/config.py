"""What the controller of a torch cluster is told."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ..settings import Settings
from ..window import Rules


@dataclass(frozen=True)
class CohortConfig:
    cluster: str
    release: str
    bind: str
    port: int
    token: str = field(repr=False)
    state_dir: Path
    rules: Rules
    max_tries: int
    stall_timeout: float

    @classmethod
    def parse(cls, settings: Settings) -> CohortConfig:
        return cls(
            cluster=settings.text("cluster"),
            release=settings.text("release"),
            bind=settings.text("bind"),
            port=settings.count("port", 65535),
            token=settings.token(),
            state_dir=settings.path("state_dir"),
            rules=Rules.parse(settings.section("window")),
            max_tries=settings.count("max_tries"),
            stall_timeout=settings.seconds("stall_timeout"),
        )
