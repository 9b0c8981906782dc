"""Compiling the kernels with the C compiler in Zig's wheel, which builds for any machine from any other."""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from flodl_modules.module_utils.base.files import write_atomically
from flodl_modules.module_utils.base.findings import refuse

FOLDER = Path(__file__).parent
_FLAGS = (
    *("-O2", "-g0", "-s", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Werror"),
    *("-nostdlib", "-ffreestanding", "-fno-stack-protector", "-fno-math-errno"),
    "-ffp-contract=off",  # a multiplication and an addition are fused only where the source says so
)
_PATIENCE = 300


@dataclass(frozen=True)
class Variant:
    name: str
    machine: str
    cpu: str  # as Zig names it
    needs: tuple[str, ...]  # as /proc/cpuinfo names them


_AVX2 = ("avx2", "fma", "f16c", "bmi2", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512_vnni")
VARIANTS = (  # of one machine, the best comes first
    Variant(
        "avx512-bf16",
        "x86_64",
        "x86_64_v4+avx512vnni+avx512bf16+avx512vbmi",
        (*_AVX512, "avx512_bf16", "avx512vbmi"),
    ),
    Variant("avx512", "x86_64", "x86_64_v4+avx512vnni", _AVX512),
    Variant("avx2", "x86_64", "x86_64_v3", _AVX2),
    Variant("neon-dot", "aarch64", "generic+dotprod", ("asimd", "asimddp")),
    Variant("neon", "aarch64", "generic", ("asimd",)),
)


def compiler() -> str | None:
    """Its version, if it is installed."""
    try:
        return importlib.metadata.version("ziglang")
    except importlib.metadata.PackageNotFoundError:
        return None


def compiled(variant: Variant) -> bytes:
    """The shared library. Equal sources give equal bytes, which are kept as Python keeps bytecode."""
    sources = [file.read_bytes() for file in sorted(FOLDER.glob("*.[ch]"))]
    key = hashlib.sha256(repr((sources, compiler(), _FLAGS, variant)).encode()).hexdigest()[:16]
    own = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "flodl", "kernels")
    places = [folder / f"{variant.name}-{key}.so" for folder in (FOLDER / "__pycache__", own)]
    for place in places:
        with contextlib.suppress(OSError):
            return place.read_bytes()
    library = _compile(variant)
    for place in places:
        with contextlib.suppress(OSError):
            write_atomically(place, library)
            break
    return library


def libraries() -> dict[str, bytes]:
    """Every variant by its file's name, for the zipapp. Without a compiler none, and hosts use torch."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(pool.map(lambda one: (f"{one.name}.so", compiled(one)), VARIANTS if compiler() else ()))


def _compile(variant: Variant) -> bytes:
    with tempfile.TemporaryDirectory() as work:
        command = [sys.executable, "-m", "ziglang", "cc", "-target", f"{variant.machine}-linux-gnu"]
        command += [f"-mcpu={variant.cpu}", *_FLAGS, str(FOLDER / "layers.c"), "-o", "kernels.so"]
        env = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": work, "ZIG_LOCAL_CACHE_DIR": work}
        try:
            ended = subprocess.run(
                command, cwd=work, env=env, capture_output=True, text=True, timeout=_PATIENCE, check=False
            )
            if ended.returncode == 0:
                return Path(work, "kernels.so").read_bytes()
            log = ended.stderr
        except subprocess.TimeoutExpired:
            log = f"The compiler did not end in {_PATIENCE} s."
    cause = f"The {variant.name} kernels could not be compiled."
    raise refuse(
        "kernels-not-built", cause, "See the log. Reinstall flodl-deploy if ziglang is damaged.", log=log
    )
