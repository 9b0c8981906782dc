"""libtorch archives under a mirror's paths. Serve `folder`, or name it as deploy.libtorch_mirror."""

import asyncio
import functools
import json
import os
import platform
import random
import re
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

from flodl_deploy.supply.target import Target
from flodl_deploy.supply.wheelhouses import install_conda
from flodl_modules.module_utils.base.files import locked, staged

VERSION = "2.10.0"
SPEC = f"libtorch =={VERSION} cpu_generic*"  # with OpenBLAS: MKL would double the download
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flodl-deploy-tests")


def archive_path(folder, variant="cpu"):
    path = Path(folder) / variant / f"libtorch-shared-with-deps-{VERSION}+{variant}.zip"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


@functools.cache
def real_libtorch() -> Path:
    """conda-forge's libtorch, laid out as PyTorch's zip is. It is downloaded once, for all runs."""
    folder = CACHE / f"libtorch-{VERSION}"
    with locked(CACHE / "lock", 500):
        if not folder.exists():
            with staged(folder) as partial, tempfile.TemporaryDirectory(dir=CACHE) as work:
                asyncio.run(
                    install_conda(Path(work), Target("linux", platform.machine()), "conda-forge", SPEC)
                )
                _lay_out(Path(work, "prefix"), partial)
    return folder


def _lay_out(prefix, folder):
    """libtorch's own files, and each library of the environment that it loads."""
    (record,) = prefix.glob("conda-meta/libtorch-*.json")
    names = [name for name in json.loads(record.read_text())["files"] if re.match("(include|share)/", name)]
    linked = subprocess.run(["ldd", prefix / "lib/libtorch.so"], capture_output=True, text=True, check=True)
    needed = re.findall(rf"^\s*(\S+) => {re.escape(str(prefix))}/", linked.stdout, re.M)
    for name in (*names, *(f"lib/{library}" for library in ("libtorch.so", *needed))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(prefix / name, folder / name)
    copies = {(prefix / "lib" / name).resolve(): name for name in needed}
    for alias in prefix.glob("lib/*.so.?"):  # ldd lists a library under only one of its names
        if alias.resolve() in copies and alias.name not in needed:
            (folder / "lib" / alias.name).symlink_to(copies[alias.resolve()])
    (folder / "build-version").write_text(f"{VERSION}+cpu\n")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)  # for every user of a test host


def real_archive(folder, compression=zipfile.ZIP_STORED) -> Path:
    """`real_libtorch` as the `cpu` variant."""
    path = archive_path(folder)
    with zipfile.ZipFile(path, "w", compression) as zipped:
        for file in filter(Path.is_file, sorted(real_libtorch().rglob("*"))):
            name = f"libtorch/{file.relative_to(real_libtorch())}"
            if file.is_symlink():
                link = zipfile.ZipInfo(name)
                link.external_attr = file.lstat().st_mode << 16
                zipped.writestr(link, os.readlink(file))
            else:
                zipped.write(file, name)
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
