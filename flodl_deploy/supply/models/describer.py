"""Has transformers describe a model that the tuned family does not take, and keeps the result in the cache.

That takes torch, which the control node does not depend on. Where its own Python lacks the pinned versions,
it builds the environment of a CPU stage for itself, once.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement

import flodl_runtime
from flodl_modules.module_utils.base import commands
from flodl_modules.module_utils.base.files import digest, locked, remove, write_json
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.layout import FORMAT, Layout, read_stored
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.install.environment import Recipe, ensure_environment, is_built
from flodl_modules.module_utils.model.description import Description

from ...config import Cluster
from ...records import CACHE_LOCK_WAIT, cache_folder
from ..requirements import STAGE, TRANSFORMERS, Needs
from ..target import Target
from ..torch_releases import TORCH
from ..upload import Span
from ..wheelhouses import Wheelhouses
from .model import Model

PATIENCE = 600.0  # seconds. The largest models take under a minute.
_ROOT = Path(flodl_runtime.__path__[0]).parent
_SOURCES = ("flodl_runtime/stage/generic", "flodl_modules/module_utils/model")
# Our packages come last, as their folder may be a site-packages for another Python.
_PROGRAM = (
    "import sys; sys.path.append(sys.argv.pop(1)); "
    "from flodl_runtime.stage.generic.describe import main; main()"
)


def described(model: Model, cluster: Cluster, say: Say, scratch: Path | None) -> Model:
    """The model, with a description if it needs one. With `scratch`, a new one goes there instead."""
    if model.tuned:
        return model
    tensors = {name: [one.dtype, one.shape] for name, one in model.tensors.items()}
    asked = {
        "config": model.config,
        "tensors": tensors,
        "embedding": model.embedding and model.embedding.to_json(),
    }
    question = json.dumps(asked, sort_keys=True).encode()
    sources = (file.read_bytes() for folder in _SOURCES for file in sorted((_ROOT / folder).glob("*.py")))
    key = digest([hashlib.sha256(b"".join((question, *sources))).hexdigest(), TORCH, TRANSFORMERS])
    files = [folder / "descriptions" / f"{key}.json" for folder in (cache_folder(cluster), scratch) if folder]
    records = filter(None, (read_stored(file, {"digest": str}) for file in files))
    record = next((one for one in records if one["digest"] == digest(one.get("description"))), None)
    if record is None:
        python = sys.executable if _has_runtime() else _environment(cluster, say)
        say(f"asking transformers about {model.name}")
        found = _ask(python, question, model.name)
        record = {"format": FORMAT, "description": found, "digest": digest(found)}
        write_json(files[-1], record)
    return replace(model, description=Description.from_json(record["description"], model.config))


def _has_runtime() -> bool:
    try:
        wanted = map(Requirement, (f"torch=={TORCH}", TRANSFORMERS, *STAGE))
        return all(one.specifier.contains(importlib.metadata.version(one.name)) for one in wanted)
    except importlib.metadata.PackageNotFoundError:
        return False


def _environment(cluster: Cluster, say: Say) -> str:
    """The Python of the environment, which is made from the same wheels as a host's."""
    here = Target.here()
    needs, layout = (
        Needs("mps" if here.os == "darwin" else "cpu"),
        Layout(cache_folder(cluster) / "describer"),
    )
    with locked(layout.root / "building.lock", CACHE_LOCK_WAIT):
        if not is_built(layout.envs / needs.name):
            say("building an environment with torch and transformers on the control node, once")
            target = replace(here, python="{}.{}".format(*sys.version_info))
            house = Wheelhouses(cluster, say).for_host(target, needs)
            for folder in (layout.incoming, layout.envs):
                remove(folder)
                folder.mkdir()
            for upload in filter(None, (*house.wheels, house.python)):
                assert isinstance(upload.parts[0], Span)
                (layout.incoming / upload.sha256).symlink_to(upload.parts[0].path)
            recipe = Recipe(
                needs.name,
                needs.requirements,
                needs.imports,
                wheels={wheel.name: wheel.sha256 for wheel in house.wheels},
                torch=house.torch,
                python=house.python.sha256 if house.python else None,
                index=cluster.supply.index,
            )
            ensure_environment(layout, recipe, stall=cluster.stall_timeout, check=False)
    return str(layout.envs / needs.name / "bin" / "python")


def _ask(python: str, question: bytes, name: str) -> object:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "question.json"), Path(folder, "answer.json")
        source.write_bytes(question)
        # One thread: the tensors are small, and more would only wait for each other.
        env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        env["HF_HUB_OFFLINE"] = "1"  # a config may name another repository, as for a tower's backbone
        options = ["-P"] if python == sys.executable else ["-I"]
        command = [python, *options, "-c", _PROGRAM, str(_ROOT), str(source), str(target)]
        ended = commands.run(command, stall=PATIENCE, env=env)
        if not ended.ok:
            cause = f"Asking transformers about {name} failed with status {ended.status}."
            raise refuse("describing-failed", cause, "See the log, and check the memory.", log=ended.output)
        answer = json.loads(target.read_bytes())
    if "refusal" in answer:
        raise Refusal.from_json(answer["refusal"])
    return answer["description"]
