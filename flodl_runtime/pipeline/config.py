"""What one stage is told."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from flodl_modules.module_utils.model.architecture import Architecture, parse_architecture
from flodl_modules.module_utils.model.memory import WIDTHS

from ..settings import Settings

DEVICES = ("cpu", "cuda", "rocm")


@dataclass(frozen=True)
class StageConfig:
    cluster: str
    release: str
    addr: str
    host: str
    address: str
    port: int
    peers: tuple[str, ...]
    controller: tuple[str, int]
    token: str = field(repr=False)
    progress_file: Path
    model_name: str
    signature: str
    architecture: Architecture
    weights: tuple[Path, ...]
    layers: tuple[int, int]
    precision: str
    device: str
    threads: int
    context: int
    max_requests: int
    seed: int | None
    stall_timeout: float

    @classmethod
    def parse(cls, settings: Settings) -> StageConfig:
        model, controller = settings.section("model"), settings.section("controller")
        architecture = parse_architecture(model.section("config").values)
        if settings.layers()[1] > architecture.layers:
            raise settings.wrong("layers", f"within the model's {architecture.layers}")
        return cls(
            cluster=settings.text("cluster"),
            release=settings.text("release"),
            addr=settings.text("addr"),
            host=settings.text("host"),
            address=settings.text("address"),
            port=settings.count("port", 65535),
            peers=tuple(settings.texts("peers")),
            controller=(controller.text("address"), controller.count("port", 65535)),
            token=settings.token(),
            progress_file=settings.path("progress_file"),
            model_name=model.text("name"),
            signature=model.text("signature"),
            architecture=architecture,
            weights=tuple(map(Path, settings.texts("weights"))),
            layers=settings.layers(),
            precision=settings.choice("precision", WIDTHS),
            device=settings.choice("device", DEVICES),
            threads=settings.count("threads", 4096),
            context=settings.count("context"),
            max_requests=settings.count("max_requests"),
            seed=settings.seed(),
            stall_timeout=settings.seconds("stall_timeout"),
        )
