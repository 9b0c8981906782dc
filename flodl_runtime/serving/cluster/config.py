"""The settings of a pipeline's controller."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from flodl_modules.module_utils.install.release import TAKEN_UP
from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.precision import Precision

from ...control.config import CommonConfig
from ...control.window import JoinRules
from ...integrity import Integrity
from ...protocol import Message, Range
from ...settings import Settings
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


class ControllerPlace(NamedTuple):
    host: str
    address: str
    port: int

    @classmethod
    def parse(cls, one: Settings) -> ControllerPlace:
        return cls(one.text("host"), one.text("address"), one.count("port", 65535))


def pipeline_settings(settings: Settings) -> list[Settings]:
    """Each entry of `pipelines`, laid over the controller's own settings. With none, those describe one."""
    entries = settings.sections("pipelines") if settings.has("pipelines") else []
    return [one.over(settings) for one in entries] or [settings]


@dataclass(frozen=True)
class PipelineConfig(CommonConfig):
    """One pipeline's settings, with those of the controller."""

    plan_file: Path | None  # these settings, in whichever release is active
    generation: str | None  # a release with another one restarts the controller
    model_name: str
    aliases: tuple[str, ...]  # the user's `names` for it
    model_files: str | None  # a digest of the files in `model_dir`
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
    controllers: tuple[ControllerPlace, ...] = ()  # only where there are two
    is_first: bool = True  # of those

    @classmethod
    def parse(cls, settings: Settings) -> PipelineConfig:
        model = settings.section("model")
        draft = settings.section("draft") if settings.has("draft") else None
        pair = settings.sections("controllers") if settings.has("controllers") else []
        config = cls(
            **vars(CommonConfig.parse(settings)),
            plan_file=settings.optional_path("plan_file"),
            generation=settings.optional_text("generation"),
            model_name=model.text("name"),
            aliases=tuple(settings.texts("aliases")) if settings.has("aliases") else (),
            model_files=model.optional_text("files"),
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
            controllers=tuple(map(ControllerPlace.parse, pair)),
            is_first=not pair or settings.flag("is_first"),
        )
        if len(pair) not in (0, 2):
            raise settings.wrong("controllers", "two controllers")
        starts, stops = ([part.layers[end] for part in config.chain] for end in (0, 1))
        distinct = len({one.addr for one in config.stages}) == len(config.stages)
        if not distinct or (starts != [0, *stops[:-1]] and (config.stages or not config.discovers)):
            raise settings.wrong("stages", "distinct nodes whose layers follow on from 0")
        return config

    @cached_property
    def chain(self) -> Chain:
        return tuple(Assignment(one.addr, one.host, one.layers) for one in self.stages if not one.covers)

    @property
    def served_as(self) -> tuple[str, ...]:
        """The names by which clients ask for it."""
        return self.aliases or (self.model_name,)

    @property
    def text_identity(self) -> tuple[object, int]:
        """Equal for pipelines that turn the same text into the same prompt."""
        return self.model_files or self.model_dir, self.context

    @property
    def discovers(self) -> bool:
        return self.admission is not None

    def planned(self, addr: str) -> PlannedStage | None:
        return next((stage for stage in self.stages if stage.addr == addr), None)

    def expects(self, addr: str, layers: Range | None) -> bool:
        planned = self.planned(addr)
        return planned.layers == layers if planned else self.discovers and layers is None

    def same_controller(self, other: PipelineConfig) -> bool:
        """Whether one process can serve both."""
        common = {field.name for field in dataclasses.fields(CommonConfig)} - {"release"}
        names = {"generation", "controllers", "is_first", *common}
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def same_pipeline(self, other: PipelineConfig) -> bool:
        """Whether the two differ only in what a running pipeline can take up."""
        names = ("release", "model_dir", "weights", "integrity", *TAKEN_UP)
        same = dataclasses.replace(self, **{name: getattr(other, name) for name in names}) == other
        return same and bool(self.weights) == bool(other.weights)
