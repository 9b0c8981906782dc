"""The settings of one stage."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from flodl_modules.module_utils.model.architecture import Architecture
from flodl_modules.module_utils.model.precision import Precision
from flodl_modules.module_utils.model.tensors import is_draft

from ..integrity import Integrity
from ..settings import Settings

DEVICES = ("cpu", "cuda", "rocm", "metal", "oneapi", "vulkan")
KV_CACHES = ("device", "host", "none")


@dataclass(frozen=True)
class Draft:
    """A draft model. The names of its weight files start with `prefix`."""

    name: str
    prefix: str
    architecture: Architecture

    @classmethod
    def parse(cls, settings: Settings) -> Draft:
        architecture = settings.architecture(settings.section("config").values)
        return cls(settings.text("name"), settings.text("prefix"), architecture)


def _endpoint(settings: Settings) -> tuple[str, int]:
    return settings.text("address"), settings.count("port", 65535)


@dataclass(frozen=True)
class StageConfig:
    cluster: str
    release: str
    addr: str
    host: str
    address: str
    port: int
    peers: tuple[str, ...]
    trusted_network: bool  # NCCL may reach other hosts
    controller: tuple[str, int]
    token: str = field(repr=False)
    progress_file: Path
    plan_file: Path | None  # these settings, in whichever release is active
    model_name: str
    signature: str
    architecture: Architecture
    weights: tuple[Path, ...]
    spare_weights: tuple[Path, ...]  # files that may hold other layers
    integrity: Integrity
    fetch_dir: Path | None  # for weights from the controller
    layers: tuple[int, int] | None  # None: it dials in, and the controller chooses
    precision: Precision
    device: str
    devices: tuple[str, ...]  # `device`, then the one that takes what it cannot
    gpu_layers: int | None  # how many of the first layers are on `device`; None: all
    card_layers: tuple[int, ...]  # with several GPUs, how many of `layers` are on each
    kv_cache: str
    cache_blocks: int | None  # the KV cache that the plan leaves room for; None: as free memory allows
    threads: int
    context: int
    max_requests: int
    max_ram: int | None
    reserve: int
    stall_timeout: float
    heartbeat_timeout: float
    draft: Draft | None = None  # planned with `layers`; for others, the controller names it
    draft_weights: tuple[Path, ...] = ()
    standby_controller: tuple[str, int] | None = None
    keys_file: Path | None = None  # its copy of the named keys

    @classmethod
    def parse(cls, settings: Settings) -> StageConfig:
        model, controller = settings.section("model"), settings.section("controller")
        architecture = model.architecture(model.section("config").values)
        layers = settings.layers() if settings.has("layers") else None
        if layers and layers[1] > architecture.layers:
            raise settings.wrong("layers", f"within the model's {architecture.layers}")
        device = settings.choice("device", DEVICES)
        devices, gpu_layers = settings.values.get("devices") or [device], settings.values.get("gpu_layers")
        if devices not in ([device], [device, "cpu"]):
            raise settings.wrong("devices", "the stage's device, alone or followed by cpu")
        if gpu_layers is not None and (type(gpu_layers) is not int or gpu_layers < 0):
            raise settings.wrong("gpu_layers", "a number of layers, or null")
        card_layers = settings.counts("card_layers") if settings.has("card_layers") else []
        if card_layers and not (layers and device != "cpu" and sum(card_layers) <= layers[1] - layers[0]):
            raise settings.wrong("card_layers", "a share of the stage's layers for each of its GPUs")
        own, spare = settings.paths("weights"), settings.paths("spare_weights")
        standby = _endpoint(controller.section("standby")) if controller.has("standby") else None
        return cls(
            cluster=settings.text("cluster"),
            release=settings.text("release"),
            addr=settings.text("addr"),
            host=settings.text("host"),
            address=settings.text("address"),
            port=settings.count("port", 65535),
            peers=tuple(settings.texts("peers")),
            trusted_network=settings.has("trusted_network") and settings.flag("trusted_network"),
            controller=_endpoint(controller),
            standby_controller=standby,
            keys_file=settings.optional_path("keys_file"),
            token=settings.token(),
            progress_file=settings.path("progress_file"),
            plan_file=settings.optional_path("plan_file"),
            model_name=model.text("name"),
            signature=model.text("signature"),
            architecture=architecture,
            weights=tuple(file for file in own if not is_draft(file.name)),
            spare_weights=tuple(file for file in spare if not is_draft(file.name)),
            draft=Draft.parse(settings.section("draft")) if settings.has("draft") else None,
            draft_weights=tuple(file for file in (*spare, *own) if is_draft(file.name)),
            integrity=Integrity.parse(settings),
            fetch_dir=settings.optional_path("fetch_dir"),
            layers=layers,
            precision=settings.precision(),
            device=device,
            devices=tuple(devices),
            gpu_layers=gpu_layers if len(devices) > 1 else None,
            kv_cache=settings.choice("kv_cache", KV_CACHES) if settings.has("kv_cache") else "device",
            card_layers=tuple(card_layers),
            cache_blocks=settings.optional_count("cache_blocks", 1 << 62),
            threads=settings.count("threads", 4096),
            context=settings.count("context"),
            max_requests=settings.count("max_requests"),
            max_ram=settings.size("max_ram"),
            reserve=settings.size("reserve") or 0,
            stall_timeout=settings.seconds("stall_timeout"),
            heartbeat_timeout=settings.heartbeat_timeout(),
        )
