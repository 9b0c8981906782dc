"""What a host's environment must hold, and which torch build fits its devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.system.torch_builds import BUILDS, Build, drives

from .target import OWN_PYTHONS

TORCH = "2.13.0"
UV = "uv>=0.11,<1"
CONTROLLER = (
    "cryptography>=45,<51",
    "fastapi>=0.115,<1",
    "h11>=0.16,<1",
    "prometheus-client>=0.20,<1",
    "pydantic>=2.8,<3",
    "uvicorn>=0.35,<1",
    "websockets>=15",
)
TRANSFORMERS = "transformers==5.27.1"  # one version, as token ids may differ between two
TEXT = ("jinja2>=3.1.6,<4", TRANSFORMERS)
STAGE = ("numpy>=1.26,<3",)
WITHOUT_TORCH = Build(None, 0.1e9, 0.35e9)


@dataclass(frozen=True)
class Needs:
    """One environment's contents. A host that runs only the controller has no torch."""

    build: str | None
    text: bool = field(default=True, kw_only=True)  # whether it can run a pipeline's tokenizer

    @property
    def requirements(self) -> tuple[str, ...]:
        """All but torch."""
        return CONTROLLER + (TEXT if self.text else ()) + (STAGE if self.build else ())

    @property
    def pythons(self) -> tuple[str, ...]:
        """The versions of a host's own Python that will do. transformers needs 3.11."""
        return tuple(one for one in OWN_PYTHONS if one != "3.10" or TRANSFORMERS not in self.requirements)

    @property
    def imports(self) -> list[str]:
        return [
            "cryptography.x509",
            "fastapi",
            "prometheus_client",
            "uvicorn",
            "websockets",
            *(["jinja2", "tokenizers", "transformers"] if self.text else []),
            *(["numpy", "torch"] if self.build else []),
        ]

    @property
    def torch(self) -> list[str]:
        """Requirements that give a working torch, best first. PyPI's is CUDA 13, which also runs on a CPU."""
        if self.build is None:
            return []
        if self.build == "mps":
            return [f"torch=={TORCH}"]
        return [
            f"torch=={TORCH}+{self.build}",
            *([f"torch=={TORCH}"] if self.build in ("cpu", "cu130") else []),
        ]

    @property
    def name(self) -> str:
        """The same on every control node, whatever versions its index offered."""
        return f"{self.build or 'controller'}-{digest([self.requirements, self.torch])[:8]}"

    @property
    def size(self) -> Build:
        return BUILDS[self.build] if self.build else WITHOUT_TORCH


def build_for(host: str, gpus: Sequence[Mapping[str, Any]]) -> str:
    """The build that drives all of these GPUs."""
    if not gpus:
        return "cpu"
    for name, build in BUILDS.items():
        if all(drives(build, gpu) for gpu in gpus):
            return name
    found = ", ".join(
        f"{gpu['name']} ({gpu['arch']}, driver {gpu.get('driver') or 'unknown'})" for gpu in gpus
    )
    raise refuse(
        "no-torch-build",
        f"No one build of torch {TORCH} drives the GPUs chosen on {host}: {found}.",
        "cu126 needs driver 525.60.13 and capability 5.0 to 9.0; cu130 needs driver 580 and capability 7.5 "
        "or more. Upgrade the driver, use GPUs of one kind, or set device: cpu.",
        permanent=True,
    )
