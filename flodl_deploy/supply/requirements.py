"""What the environment of a stage or a script must hold, and which torch build fits a host."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from packaging.requirements import Requirement

from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.install.release import SCRIPT_ENVIRONMENTS
from flodl_modules.module_utils.model.vulkan import GGML_BUILD
from flodl_modules.module_utils.script.requirements import bad_requirement
from flodl_modules.module_utils.system.gpus.gpu import VULKAN
from flodl_modules.module_utils.system.torch_builds import (
    BUILDS,
    Build,
    best_build,
    build_named,
    described,
    remedy,
)

from .direct import Direct
from .requirement_lines import OF_PYPIS_TORCH, Wanted
from .target import OWN_PYTHONS, STANDALONE, Target
from .torch_releases import TORCH, TorchRelease
from .wheels import COMPANIONS, companions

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
class Terms:
    """What a script's requirements say besides which packages to install."""

    options: tuple[str, ...] = ()  # pip's, which say where to look
    constraints: tuple[str, ...] = ()
    hashes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by requirement
    direct: tuple[Direct, ...] = ()  # packages that come from a URL

    @property
    def key(self) -> list[object]:
        """For a digest, which stays what it was where there are none."""
        return (
            []
            if self == Terms()
            else [self.options, self.constraints, self.hashes, *map(astuple, self.direct)]
        )

    @property
    def for_uv(self) -> list[str]:
        """The lines of a constraints file, with which uv also checks the hashes."""
        hashed = (" --hash=".join([need, *hashes]) for need, hashes in self.hashes.items())
        return [*self.constraints, *hashed]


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
    def terms(self) -> Terms:
        return Terms()

    @property
    def pythons(self) -> tuple[str, ...]:
        """The versions of a host's own Python that will do. transformers needs 3.11."""
        return tuple(one for one in OWN_PYTHONS if one != "3.10" or TRANSFORMERS not in self.requirements)

    @property
    def standalone(self) -> str:
        """The version of the Python that we bring to a host whose own will not do."""
        return STANDALONE if STANDALONE in self.pythons else self.pythons[0]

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
        return f"{self.build or 'controller'}{ggml}-{digest([self.requirements, torch, *self._identity])[:8]}"

    @property
    def _identity(self) -> list[object]:
        return self.terms.key

    @property
    def size(self) -> Build:
        return build_named(self.build or "") or WITHOUT_TORCH


@dataclass(frozen=True)
class ScriptNeeds(Needs):
    """The environment of a torchrun script: torch, and the script's own requirements."""

    wanted: tuple[str, ...] = ()
    release: TorchRelease = field(default_factory=TorchRelease)
    on_pypi: str = "cu130"  # the build that PyPI has of that release
    given: Terms = field(default_factory=Terms)
    allowed: tuple[str, ...] = OWN_PYTHONS

    @classmethod
    def of(
        cls,
        build: str | None,
        lines: Iterable[str],
        target: Target,
        *,
        gpus: Sequence[Mapping[str, Any]] = (),
        secrets: Collection[str] = (),
        pythons: Sequence[str] = OWN_PYTHONS,
    ) -> ScriptNeeds:
        """With no `build`, the one that the lines pin or that fits the GPUs. `pythons` are a project's."""
        lines = list(lines)

        def read(allowed: Sequence[str]) -> tuple[Wanted, TorchRelease]:
            python = next(one for one in (target.python, STANDALONE, *allowed) if one in allowed)
            wanted = Wanted.of(lines, replace(target, python=python).markers(), secrets)
            named = [need for need in (*wanted.requirements, *wanted.constraints) if need.name == "torch"]
            return wanted, TorchRelease.allowed_by(named)

        wanted, release = read(pythons)
        allowed = tuple(filter(release.has_wheels_for, pythons))
        if not allowed:
            why = f"torch {release.version} has no wheel for Python {pythons[0]}"
            raise bad_requirement(why, "Change requires-python, or pin another torch.")
        if allowed != tuple(pythons):
            wanted, release = read(allowed)
        build, on_pypi = release.choose(build, gpus, wanted.builds), release.on_pypi(target)
        as_written = bool(release.pinned) or build == on_pypi  # else pins and hashes are of another build

        def kept(needs: Iterable[Requirement]) -> list[Requirement]:
            return [need for need in needs if as_written or not OF_PYPIS_TORCH.fullmatch(str(need))]

        hashes = {
            f"{need.name}{need.specifier}": sorted(wanted.hashes[need.name])
            for need in sorted(kept([*wanted.requirements, *wanted.constraints]), key=str)
            if need.name in wanted.hashes and (as_written or need.name not in ("torch", *COMPANIONS))
        }
        constraints = sorted({str(need) for need in kept(wanted.constraints) if need.name != "torch"})
        terms = Terms(tuple(sorted(wanted.options)), tuple(constraints), hashes, tuple(sorted(wanted.direct)))
        packages = {str(need) for need in kept(wanted.requirements) if need.name != "torch"}
        packages.add("numpy")  # without it, torch warns at each import
        return cls(build, tuple(sorted(packages)), release, on_pypi, terms, allowed)

    @property
    def terms(self) -> Terms:
        return self.given

    @property
    def pythons(self) -> tuple[str, ...]:
        return self.allowed

    @property
    def torch(self) -> list[str]:
        version = self.release.version
        if self.build in (None, "mps"):
            return [f"torch=={version}"] * bool(self.build)
        own = f"torch=={version}+{self.build}"
        if self.release.pinned:
            return [own]
        if any(Requirement(need).name == "torch" for need in self.given.hashes):
            return [f"torch==={version}"]
        if self.build == "cpu":
            return [own, f"torch=={version}"]
        return [own, *[f"torch==={version}"] * (self.build == self.on_pypi)]

    @property
    def has_known_gpus(self) -> bool:
        """Whether `BUILDS` says exactly which GPUs its torch drives."""
        return self.release.version == TORCH and self.build in BUILDS

    @property
    def _identity(self) -> list[object]:
        return [*self.terms.key, *[self.allowed] * (self.allowed != OWN_PYTHONS)]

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


def stage_needs(host: str, gpus: Sequence[Mapping[str, Any]]) -> Needs:
    """The environment of a host whose stages use these GPUs."""
    return Needs(build_for(host, gpus), vulkan=any(gpu["vendor"] == VULKAN for gpu in gpus))


def build_for(host: str, gpus: Sequence[Mapping[str, Any]]) -> str:
    """The build that drives all of these GPUs."""
    if name := best_build(BUILDS, gpus):
        return name
    cause = f"No one build of torch {TORCH} drives the GPUs chosen on {host}: {described(gpus)}."
    raise refuse("no-torch-build", cause, remedy(gpus), permanent=True)
