"""What comes before each attempt to join: GPUs, data, libtorch, the build and its model's signature."""

from __future__ import annotations

import os
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Callable, Mapping, Sequence
from urllib.parse import unquote

from ..base.files import free_bytes
from ..base.findings import Refusal, gb, refuse
from ..base.gpu_faults import record_faults
from ..base.layout import Layout
from ..base.request import Request
from ..data.mount import ensure_data
from ..install.release import JOIN
from ..libtorch.ensure import ensure_libtorch
from ..libtorch.judge import find_gpus
from ..libtorch.origin import Origin
from ..libtorch.store import Libtorch, libtorch_environment
from ..source import Build, Source, ensure_build, last_build, ready_to_run
from ..system.gpus.gpu import Gpu
from ..system.health.cards import usable_by_job
from .health import faults_of
from .recipe import Place, Program, Recipe, stamps_of
from .signature import model_signature
from .tunnel import options_for

# With any of these set, floDl's binary would take itself for a launcher, a relay or a rank.
OTHER_ROLES = (
    "RELAY_JSON",
    "FULL_CLUSTER_JSON",
    "CLUSTER_JSON",
    "LOCAL_RANK",
    "AGENT_JSON",
    "MODEL_SIG_PROBE",
)
GPU_WAIT = 30.0
LOW_DISK = 1 << 30
SLOW_PROBE = 5.0  # one that takes longer to fail is not asked again while a window waits


@dataclass(frozen=True)
class Preparation:
    recipe: Recipe
    place: Place
    say: Callable[[str], None]
    deployed: bool

    def program(self, last: Program | None = None) -> Program:
        """`last` lends its signature, if it has one and nothing that it rests on has changed."""
        recipe = self.recipe
        gpus = self._gpus()
        options = options_for(recipe, self.place, "data")
        data_path = ensure_data(recipe.data_path, recipe.data_source, options, check=False)
        self._check_scratch()
        libtorch = self.libtorch(gpus)
        env = {
            name: value
            for name, value in os.environ.items()
            if name.partition("FLODL_INTERNAL_")[2] not in OTHER_ROLES
        }
        libraries = libtorch_environment(libtorch, env) if libtorch else {}
        build = self._build(libraries, libtorch) if recipe.source else None
        if build:
            ready_to_run(self.place.work / "source", build)
        search = [*map(str, build.library_path if build else ()), {**env, **libraries}.get("LD_LIBRARY_PATH")]
        if any(search):
            env["LD_LIBRARY_PATH"] = ":".join(filter(None, search))
        facts = {
            "libtorch": libtorch.name if libtorch else "",
            "local_devices": None if recipe.devices is None else list(recipe.devices),
            "data_path": data_path,
            "gpu_ram_share": recipe.gpu_ram_share,
            "run_id": build and build.run,
        }
        args = build.args if build and build.args is not None else recipe.args
        command = [str(build.binary if build else given_binary(recipe)), *args]
        env["FLODL_HOST_NAME"], cwd = recipe.host, build.cwd if build else None
        stamps = stamps_of(self._inputs(command, cwd, libtorch, data_path))
        is_tree = bool(recipe.source and not recipe.source["from_"].startswith("git+"))
        lasts = not (is_tree if self.deployed else recipe.source)
        program = Program(command, str(cwd) if cwd else None, env, facts, stamps, lasts)
        if not recipe.sig_probe:
            return program
        began = time.monotonic()
        signature = last.facts.get("model_sig_hex") if last and last.identity == program.identity else None
        signature = signature or model_signature(command, env=env, cwd=cwd, say=self.say)
        lasts = lasts and (signature is not None or time.monotonic() - began > SLOW_PROBE)
        return replace(program, facts={**facts, "model_sig_hex": signature}, lasts=lasts)

    def _inputs(
        self, command: Sequence[str], cwd: Path | None, libtorch: Libtorch | None, data_path: str | None
    ) -> list[str]:
        """What a program rests on. An argument may name the file that describes its model."""
        named = (os.path.join(cwd or os.getcwd(), word.rpartition("=")[2]) for word in command[1:])
        files = [
            one for one in named if not (data_path and one.startswith(data_path)) and os.path.isfile(one)
        ]
        if self.recipe.source:
            files.append(str(self.place.work / "source/records/build.json"))
        if libtorch:
            files.append(str(libtorch.folder / "lib"))
        return [command[0], *files, *([f"mount:{data_path}"] if data_path else [])]

    def _gpus(self) -> list[Gpu]:
        try:
            gpus = find_gpus(self.recipe.devices, {}, GPU_WAIT)
        except Refusal as refusal:
            raise Refusal(refusal.findings, permanent=True) from None
        if not any(gpu.offered and gpu.vendor != "apple" for gpu in gpus):
            cause = "This host offers no NVIDIA or AMD GPU, and floDl needs one."
            raise refuse(
                "gpu-missing", cause, "See `fdl-deploy probe --local`, and check `devices`.", permanent=True
            )
        faults = faults_of(usable_by_job(gpus, Request()))
        if self.deployed:
            record_faults(Layout(self.place.work).service_file(JOIN, "health"), faults)
        if faults:
            raise Refusal(faults)
        return gpus

    def _check_scratch(self) -> None:
        """floDl's ranks stage data in both places."""
        for folder in (Path.home() / ".flodl" / "data", Path(os.environ.get("TMPDIR") or "/tmp")):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
                    trial.write(b"trial")
            except OSError as error:
                cause = f"Cannot write in {folder}: {error.strerror}."
                raise refuse(
                    "scratch-unwritable", cause, "Make it writable, with room.", permanent=True
                ) from None
            if free_bytes(folder) < LOW_DISK:
                self.say(f"warning: {folder} has only {gb(free_bytes(folder))} free")

    def libtorch(self, gpus: Sequence[Gpu]) -> Libtorch | None:
        recipe, work = self.recipe, self.place.work
        outcome = ensure_libtorch(
            Path(recipe.libtorch_root).expanduser() if recipe.libtorch_root else self.place.home,
            None if self.deployed else recipe.libtorch,
            gpus,
            origin=Origin.from_json(recipe.libtorch_origin),
            stall=recipe.stall_timeout,
            say=self.say,
            switch=recipe.libtorch_root is None,
            site=(work.parents[1].name, unquote(work.name)) if self.deployed else None,
            check=False,
        )
        if outcome.why:
            self.say(outcome.why)
        if recipe.libtorch and not outcome.active:
            raise refuse(
                "libtorch-missing", "No libtorch is active here any more.", "Deploy again.", permanent=True
            )
        return outcome.active

    def _build(self, libraries: Mapping[str, str], libtorch: Libtorch | None) -> Build:
        """A deployed git ref moves only with a deploy. A tree is fetched each time, for `fdl publish`."""
        source, folder = Source(**(self.recipe.source or {})), self.place.work / "source"
        identity = libtorch.identity if libtorch else ""
        last = last_build(folder) if self.deployed else None
        if last and last.libtorch == identity and source.from_.startswith("git+"):
            return last
        outcome = ensure_build(
            folder,
            source,
            libtorch_env=libraries,
            libtorch_identity=identity,
            ssh_options=options_for(self.recipe, self.place, "source"),
            stall=self.recipe.stall_timeout,
            say=self.say,
            check=False,
        )
        assert outcome.build
        return outcome.build


def given_binary(recipe: Recipe) -> Path:
    binary = Path(os.path.abspath(os.path.expanduser(recipe.bin or "")))
    if not (binary.is_file() and os.access(binary, os.X_OK)):
        cause = f"join.bin is {binary}, and there is no program to run there."
        raise refuse(
            "binary-missing", cause, "Put it there with mode 0755, or correct `bin`.", permanent=True
        )
    return binary
