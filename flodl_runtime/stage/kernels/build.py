"""Compiling the kernels with the C compiler in Zig's wheel, which builds for any machine from any other."""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import importlib.metadata
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from flodl_modules.module_utils.base.files import write_atomically
from flodl_modules.module_utils.base.findings import refuse

FOLDER = Path(__file__).parent
ZIG_VERSION = "0.17.1"  # one version, so that every control node builds the same bytes
ZIG = "ziglang/zig"  # the program, within the wheel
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


def compiler() -> Path | None:
    """Zig's program, if our version of it is installed."""
    try:
        wheel = importlib.metadata.distribution("ziglang")
    except importlib.metadata.PackageNotFoundError:
        return None
    return Path(str(wheel.locate_file(ZIG))) if wheel.version == ZIG_VERSION else None


def build_key(built: Variant | tuple[Variant, ...] = VARIANTS) -> str:
    """A digest of all that decides the libraries' bytes."""
    sources = [file.read_bytes() for file in sorted(FOLDER.glob("*.[ch]"))]
    return hashlib.sha256(repr((sources, ZIG_VERSION, _FLAGS, built)).encode()).hexdigest()[:16]


def needs_compiler() -> bool:
    """Whether `libraries` must be given one."""
    return not compiler() and not all(map(_kept, VARIANTS))


def compiled(variant: Variant, zig: Path | None = None) -> bytes:
    """The shared library, which is kept as Python keeps bytecode. `zig` defaults to the installed one."""
    if library := _kept(variant):
        return library
    library = _compile(variant, zig or compiler())
    for place in _places(variant):
        with contextlib.suppress(OSError):
            write_atomically(place, library)
            break
    return library


def libraries(zig: Path | None = None) -> dict[str, bytes]:
    """Every variant by its file's name, for the zipapp."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(pool.map(lambda one: (f"{one.name}.so", compiled(one, zig)), VARIANTS))


def _places(variant: Variant) -> list[Path]:
    own = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "flodl", "kernels")
    return [folder / f"{variant.name}-{build_key(variant)}.so" for folder in (FOLDER / "__pycache__", own)]


def _kept(variant: Variant) -> bytes | None:
    for place in _places(variant):
        with contextlib.suppress(OSError):
            return place.read_bytes()
    return None


def _compile(variant: Variant, zig: Path | None) -> bytes:
    with tempfile.TemporaryDirectory() as work:
        command = [str(zig or ZIG), "cc", "-target", f"{variant.machine}-linux-gnu"]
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
        except OSError as error:
            log = f"The compiler cannot run: {error}"
    cause = f"The {variant.name} kernels could not be compiled."
    fix = f"See the log. If the compiler is at fault: pip install --force-reinstall ziglang=={ZIG_VERSION}"
    raise refuse("kernels-not-built", cause, fix, log=log)
