"""ggml's Vulkan backend for hosts: two libraries of conda-forge's llama.cpp, as a wheel like any other.

So they are cached, sent and checked with the rest of an environment. The build is pinned, as ggml has no
stable ABI.
"""

from __future__ import annotations

import base64
import hashlib
import zipfile
from pathlib import Path

from flodl_modules.module_utils.model.vulkan import GGML_BUILD, LIBRARIES, PACKAGE

from .target import Target

SPEC = f"llama.cpp =={GGML_BUILD} cpu_*"  # on Linux that build has Vulkan too, and no CUDA


def write_wheel(folder: Path, prefix: Path, licence: Path, target: Target) -> None:
    """`prefix` is where the conda package is installed. The same package gives the same bytes."""
    tag, info = f"py3-none-linux_{target.machine}", f"{PACKAGE}-{GGML_BUILD}.dist-info"
    files = {
        f"{PACKAGE}/__init__.py": b"",
        **{f"{PACKAGE}/{name}": (prefix / "lib" / name).read_bytes() for name in LIBRARIES},
        f"{info}/LICENSE": licence.read_bytes(),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {GGML_BUILD}\n".encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
    }
    lines = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*lines, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(folder / f"{PACKAGE}-{GGML_BUILD}-{tag}.whl", "w") as wheel:
        for name, data in files.items():
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=3)


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
