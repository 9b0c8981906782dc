"""What the environment of a stage or a script must hold, and which torch build fits a host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.install.release import SCRIPT_ENVIRONMENTS
from flodl_modules.module_utils.model.vulkan import GGML_BUILD
from flodl_modules.module_utils.script.prepare import bad_requirement
from flodl_modules.module_utils.system.gpus.gpu import VULKAN
from flodl_modules.module_utils.system.torch_builds import BUILDS, Build, best_build, remedy

from .target import OWN_PYTHONS, STANDALONE, Target
from .wheels import companions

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
LLGUIDANCE = "llguidance==1.6.1"  # later wheels need a newer glibc than torch does
SENTENCEPIECE = ("protobuf>=5,<8", "sentencepiece>=0.2,<1")  # for a model that has no tokenizer.json
TEXT = ("jinja2>=3.1.6,<4", LLGUIDANCE, *SENTENCEPIECE, TRANSFORMERS)
STAGE = ("gguf==0.19.0", "greenlet>=3.1,<4", "numpy>=1.26,<3")
TRAINING = ("py-spy>=0.4.1,<0.5",)  # for the stack of a rank that cannot answer
WITHOUT_TORCH = Build(None, 0.1e9, 0.35e9)


@dataclass(frozen=True)
class Needs:
    """One environment's contents. A host that runs only the controller has no torch."""

    build: str | None
    text: bool = field(default=True, kw_only=True)  # whether it can run a pipeline's tokenizer
    vulkan: bool = field(default=False, kw_only=True)  # whether it holds ggml's Vulkan backend

    @property
    def requirements(self) -> tuple[str, ...]:
        """Its requirements, other than torch."""
        return CONTROLLER + (TEXT if self.text else TRAINING) + (STAGE if self.build else ())

    @property
    def pythons(self) -> tuple[str, ...]:
        """The versions of a host's own Python that will do. transformers needs 3.11."""
        return tuple(one for one in OWN_PYTHONS if one != "3.10" or TRANSFORMERS not in self.requirements)

    @property
    def imports(self) -> list[str]:
        """The modules that a host imports to check the built environment."""
        return [
            "cryptography.x509",
            "fastapi",
            "prometheus_client",
            "uvicorn",
            "websockets",
            *(["jinja2", "llguidance", "tokenizers", "transformers"] if self.text else []),
            *(["numpy", "torch"] if self.build else []),
        ]

    @property
    def torch(self) -> list[str]:
        """Requirements that give a working torch, best first. PyPI's is CUDA 13, which also runs on a CPU."""
        if self.build is None:
            return []
        if self.build == "mps":
            return [f"torch=={TORCH}"]
        # `==` matches every build, such as +cpu, and `===` only PyPI's.
        fallbacks = {"cpu": [f"torch=={TORCH}"], "cu130": [f"torch==={TORCH}"]}
        return [f"torch=={TORCH}+{self.build}", *fallbacks.get(self.build, [])]

    @property
    def name(self) -> str:
        """The environment's name: the same on every control node, whatever versions the index offers."""
        torch = [one.replace("===", "==") for one in self.torch]  # as in the names that hosts already have
        ggml = f"-ggml{GGML_BUILD}" * self.vulkan
        return f"{self.build or 'controller'}{ggml}-{digest([self.requirements, torch])[:8]}"

    @property
    def size(self) -> Build:
        return BUILDS[self.build] if self.build else WITHOUT_TORCH


@dataclass(frozen=True)
class ScriptNeeds(Needs):
    """The environment of a torchrun script: torch, and the script's own requirements."""

    wanted: tuple[str, ...] = ()

    @classmethod
    def of(cls, build: str, lines: Iterable[str], target: Target) -> ScriptNeeds:
        python = target.python if target.python in OWN_PYTHONS else STANDALONE
        markers = {**Target(target.os, target.machine, python).markers(), "extra": ""}
        wanted = {"numpy"}  # without it, torch warns at each import
        for need in filter(None, (_parse(line, markers) for line in lines)):
            if need.name != "torch":
                wanted.add(str(need))
            elif not any(need.specifier.contains(one) for one in (TORCH, f"{TORCH}+{build}")):
                fix = "Loosen it or drop it: the deploy chooses each host's build of torch."
                raise bad_requirement(f"they ask for {need}, and hosts get torch {TORCH}", fix)
        return cls(build, tuple(sorted(wanted)))

    @property
    def requirements(self) -> tuple[str, ...]:
        return self.wanted

    @property
    def imports(self) -> list[str]:
        """With torchvision and torchaudio: one for another build of torch fails only on import."""
        return ["torch.distributed.run", *companions(self.wanted)]

    @property
    def name(self) -> str:
        return f"{SCRIPT_ENVIRONMENTS}{super().name}"


def _parse(line: str, markers: dict[str, str]) -> Requirement | None:
    """One line of requirements, or None where its marker is for other hosts."""
    with contextlib.suppress(ValueError, LookupError):
        need = Requirement(line)
        if need.marker and not need.marker.evaluate(markers):
            return None
        if not need.url:
            need.marker, need.name = None, canonicalize_name(need.name)
            return need
    shown = line.partition("://")[0][:100]  # a URL may hold a password
    fix = "Write a name and a version, and put a wheel of your own in deploy.wheels or deploy.index."
    raise bad_requirement(f"{shown!r} does not name a package on an index", fix)


def stage_needs(host: str, gpus: Sequence[Mapping[str, Any]]) -> Needs:
    """The environment of a host whose stages use these GPUs."""
    return Needs(build_for(host, gpus), vulkan=any(gpu["vendor"] == VULKAN for gpu in gpus))


def build_for(host: str, gpus: Sequence[Mapping[str, Any]]) -> str:
    """The build that drives all of these GPUs."""
    if name := best_build(BUILDS, gpus):
        return name
    found = ", ".join(
        f"{gpu['name']} ({gpu['arch']}, driver {gpu.get('driver') or 'unknown'})" for gpu in gpus
    )
    cause = f"No one build of torch {TORCH} drives the GPUs chosen on {host}: {found}."
    raise refuse("no-torch-build", cause, remedy(gpus), permanent=True)
