"""What the controller of a torch cluster is told."""

from __future__ import annotations

from dataclasses import dataclass

from ..control.config import CommonConfig
from ..control.window import Rules
from ..settings import Settings


@dataclass(frozen=True)
class CohortConfig(CommonConfig):
    rules: Rules
    max_tries: int

    @classmethod
    def parse(cls, settings: Settings) -> CohortConfig:
        return cls(
            **vars(CommonConfig.parse(settings)),
            rules=Rules.parse(settings.section("window")),
            max_tries=settings.count("max_tries"),
        )
