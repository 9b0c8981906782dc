"""Asks a Python environment what it holds, and judges whether its torch drives the host's GPUs."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..base import commands
from ..base.findings import refuse
from .torch_builds import card_of, described
from .variants import coverage

IMPORT_WAIT = 300.0  # importing torch prints nothing, and is slow from a network file system
_MARK = "flodl-facts "
_PROGRAM = """
import importlib.metadata, importlib.util, json, platform, sys
facts = {"version": platform.python_version(), "torch": None, "packages": {}}
for one in importlib.metadata.distributions():
    if one.metadata and one.metadata.get("Name"):
        facts["packages"].setdefault(one.metadata["Name"], one.version)
if importlib.util.find_spec("torch"):
    import torch, torch.distributed.run
    hip, cuda, xpu = (getattr(torch.version, name, None) for name in ("hip", "cuda", "xpu"))
    build = "xpu" if xpu else "cpu"
    if hip or cuda:
        build = "rocm" + ".".join(hip.split(".")[:2]) if hip else "cu" + "".join(cuda.split(".")[:2])
    facts["torch"] = {
        "version": str(torch.__version__),
        "build": build,
        "vendor": "amd" if hip else "nvidia" if cuda else "intel" if xpu else None,
        "archs": torch._C._cuda_getArchFlags() if hip or cuda else None,
        "available": sys.argv[2] == "True" and (torch.xpu if xpu else torch.cuda).is_available(),
    }
print("\\n" + sys.argv[1] + json.dumps(facts))
"""


def interpreter_at(path: Path) -> Path:
    """`deploy.python` may name an environment's folder. A link is not followed, as that would leave it."""
    python = path / "bin" / "python" if path.is_dir() else path
    if not (python.is_file() and os.access(python, os.X_OK)):
        cause = f"deploy.python is {path}, and there is no Python to run at {python}."
        raise refuse("python-unusable", cause, "Create that environment, or correct the path.")
    return python


def describe_python(
    python: Path, gpus: Sequence[Mapping[str, Any]], env: Mapping[str, str], stall: float
) -> dict[str, Any]:
    """Its `version`, `packages` and `torch`. Refuses a torch that cannot use these GPUs. Writes nothing."""
    lines: list[str] = []
    command = [str(python), "-E", "-B", "-c", _PROGRAM, _MARK, str(bool(gpus))]
    ended = commands.run(
        command,
        stall=max(stall, IMPORT_WAIT),
        env={**os.environ, **env},
        cwd=Path("/"),
        on_line=lambda line: lines.append(line) if line.startswith(_MARK) else None,
    )
    if not (ended.ok and lines):
        cause = f"{python} is no Python of 3.8 or newer, or its torch cannot be imported."
        raise refuse("python-unusable", cause, "See the log.", log=ended.output[-4000:])
    facts: dict[str, Any] = json.loads(lines[-1][len(_MARK) :])
    torch = facts["torch"]
    if torch and gpus and (why := _objection(torch, gpus)):
        cause = f"torch {torch['version']} cannot drive {described(gpus)}: {why}."
        fix = "Use a build of torch for these GPUs and their driver, or set join.libtorch: cpu."
        raise refuse("no-torch-build", cause, fix, permanent=True)
    return facts


def _objection(torch: Mapping[str, Any], gpus: Sequence[Mapping[str, Any]]) -> str | None:
    if any(gpu["vendor"] != torch["vendor"] for gpu in gpus):
        return f"it is the build {torch['build']}"
    if torch["archs"] and not all(coverage(torch["archs"], card_of(gpu)) for gpu in gpus):
        return f"it has kernels only for {torch['archs']}"
    return None if torch["available"] else f"that build, {torch['build']}, finds no GPU with this driver"
