"""libtorch archives under a mirror's paths. Serve `folder`, or name it as deploy.libtorch_mirror."""

import functools
import importlib.util
import random
import subprocess
import tempfile
import zipfile
from pathlib import Path

VERSION = "2.10.0"
# The Python bindings, and torch's own test libraries.
UNNEEDED = ("libtorch_python", "test.so", "libaoti_custom_ops", "libbackend_with_compiler")


def archive_path(folder, variant="cpu"):
    path = Path(folder) / variant / f"libtorch-shared-with-deps-{VERSION}+{variant}.zip"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def real_archive(folder, compression=zipfile.ZIP_STORED) -> Path:
    """The installed torch's libtorch as the `cpu` variant. It claims 2.10.0, whatever torch's version."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    path = archive_path(folder)
    with zipfile.ZipFile(path, "w", compression, strict_timestamps=False) as zipped:
        zipped.writestr("libtorch/build-version", f"{VERSION}+cpu\n")
        for part in ("lib", "include", "share"):
            for file in sorted((torch / part).rglob("*")):
                if file.is_file() and not any(word in file.name for word in UNNEEDED):
                    zipped.write(file, f"libtorch/{file.relative_to(torch)}")
    return path


@functools.cache
def library(source="int torch_answer(void) { return 42; }") -> bytes:
    """A real shared library."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-Wl,-z,now", "-x", "c", "-", "-o", f"{folder}/lib.so"]
        subprocess.run(command, input=source, text=True, check=True)
        return Path(folder, "lib.so").read_bytes()


def write_zip(path, files) -> Path:
    with zipfile.ZipFile(path, "w") as zipped:
        for name, content in files.items():
            zipped.writestr(name, content)
    return path


def small_archive(folder, variant="cpu", *, padding=20_000, files=None) -> Path:
    """A stand-in whose libtorch.so has one function, `torch_answer`. `files` adds or replaces entries."""
    content = {
        "libtorch/build-version": f"{VERSION}+{variant}\n",
        "libtorch/lib/libtorch.so": library(),
        "libtorch/include/torch/answer.h": "int torch_answer(void);\n",
        "libtorch/share/padding": random.Random(0).randbytes(padding),
    }
    return write_zip(archive_path(folder, variant), {**content, **(files or {})})
