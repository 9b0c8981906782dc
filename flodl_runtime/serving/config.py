"""The settings of a pipeline's controller."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from flodl_modules.module_utils.install.release import TAKEN_UP
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.precision import Precision

from ..control.config import CommonConfig
from ..control.window import JoinRules
from ..integrity import Integrity
from ..protocol import Message, Range
from ..settings import Settings
from .assignment import Assignment, Chain


@dataclass(frozen=True)
class PlannedStage:
    """A node as the deploy planned it."""

    addr: str
    host: str
    layers: Range
    precision: Precision
    device: str
    covers: str | None  # the node whose standby it is

    @classmethod
    def parse(cls, one: Settings) -> PlannedStage:
        texts = {key: one.text(key) for key in ("addr", "host", "device")}
        return cls(
            layers=one.layers(), precision=one.precision(), covers=one.optional_text("covers"), **texts
        )


@dataclass(frozen=True)
class PipelineConfig(CommonConfig):
    plan_file: Path | None  # these settings, in whichever release is active
    model_name: str
    commit: str | None
    signature: str
    model_dir: Path
    weights: tuple[Path, ...]  # one file for each unit, if it hands them out
    integrity: Integrity
    context: int
    max_requests: int
    speculation: bool
    draft: Message | None  # the settings of the draft model, as a stage reads them
    draft_architecture: Architecture | None
    seed: int | None
    heartbeat_timeout: float
    stages: tuple[PlannedStage, ...]
    api_key_check: str | None  # stands for the user's own API key
    admission: JoinRules | None  # only where nodes outside the plan may join

    @classmethod
    def parse(cls, settings: Settings) -> PipelineConfig:
        model = settings.section("model")
        draft = settings.section("draft") if settings.has("draft") else None
        config = cls(
            **vars(CommonConfig.parse(settings)),
            plan_file=settings.optional_path("plan_file"),
            model_name=model.text("name"),
            commit=model.optional_text("commit"),
            signature=model.text("signature"),
            model_dir=model.path("dir"),
            weights=settings.paths("weights"),
            integrity=Integrity.parse(settings),
            context=settings.count("context"),
            max_requests=settings.count("max_requests"),
            speculation=not settings.has("speculation") or settings.flag("speculation"),
            draft=draft.values if draft else None,
            draft_architecture=draft.architecture(draft.section("config").values) if draft else None,
            seed=settings.seed(),
            api_key_check=settings.optional_text("api_key_check"),
            heartbeat_timeout=settings.heartbeat_timeout(),
            stages=tuple(map(PlannedStage.parse, settings.sections("stages"))),
            admission=JoinRules.parse(settings.section("admission")) if settings.has("admission") else None,
        )
        starts, stops = ([part.layers[end] for part in config.chain] for end in (0, 1))
        distinct = len({one.addr for one in config.stages}) == len(config.stages)
        if not distinct or (starts != [0, *stops[:-1]] and (config.stages or not config.discovers)):
            raise settings.wrong("stages", "distinct nodes whose layers follow on from 0")
        return config

    @cached_property
    def chain(self) -> Chain:
        return tuple(Assignment(one.addr, one.host, one.layers) for one in self.stages if not one.covers)

    @property
    def discovers(self) -> bool:
        return self.admission is not None

    def planned(self, addr: str) -> PlannedStage | None:
        return next((stage for stage in self.stages if stage.addr == addr), None)

    def expects(self, addr: str, layers: Range | None) -> bool:
        planned = self.planned(addr)
        return planned.layers == layers if planned else self.discovers and layers is None

    def same_process(self, other: PipelineConfig) -> bool:
        """Whether the two differ only in what a running controller can take up."""
        names = ("release", "model_dir", *TAKEN_UP)
        return dataclasses.replace(self, **{name: getattr(other, name) for name in names}) == other
