"""What the controller of a torch cluster is told."""

from __future__ import annotations

from dataclasses import dataclass

from ..controller_config import CommonConfig
from ..settings import Settings
from ..window import Rules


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
