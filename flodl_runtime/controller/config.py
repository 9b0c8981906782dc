"""What the controller is told."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ..settings import Settings


@dataclass(frozen=True)
class Planned:
    addr: str
    host: str
    layers: tuple[int, int]
    precision: str
    device: str

    @property
    def span(self) -> str:
        return f"{self.layers[0]}:{self.layers[1]}"


@dataclass(frozen=True)
class ControllerConfig:
    cluster: str
    release: str
    bind: str
    port: int
    token: str = field(repr=False)
    state_dir: Path
    model_name: str
    commit: str | None
    signature: str
    model_dir: Path
    context: int
    max_requests: int
    seed: int | None
    stall_timeout: float
    stages: tuple[Planned, ...]
    api_key_check: str | None = None  # stands for the user's own API key

    @classmethod
    def parse(cls, settings: Settings) -> ControllerConfig:
        model = settings.section("model")
        stages = tuple(
            Planned(
                one.text("addr"), one.text("host"), one.layers(), one.text("precision"), one.text("device")
            )
            for one in settings.sections("stages")
        )
        starts, stops = [one.layers[0] for one in stages], [one.layers[1] for one in stages]
        if starts != [0, *stops[:-1]] or len({one.addr for one in stages}) != len(stages):
            raise settings.wrong("stages", "distinct nodes whose layers follow on from 0")
        return cls(
            cluster=settings.text("cluster"),
            release=settings.text("release"),
            bind=settings.text("bind"),
            port=settings.count("port", 65535),
            token=settings.token(),
            state_dir=settings.path("state_dir"),
            model_name=model.text("name"),
            commit=model.optional_text("commit"),
            signature=model.text("signature"),
            model_dir=model.path("dir"),
            context=settings.count("context"),
            max_requests=settings.count("max_requests"),
            seed=settings.seed(),
            stall_timeout=settings.seconds("stall_timeout"),
            stages=stages,
            api_key_check=settings.optional_text("api_key_check"),
        )
