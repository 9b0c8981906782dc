import os

import pytest

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.system.gpus.gpu import Gpu

from .archive import library, write_zip


def card(arch, index=0, driver="580.65.06", **more):
    if arch.startswith("gfx"):
        return Gpu(index, "Card", "amd", arch, 8192, **more)
    return Gpu(index, "Card", "nvidia", arch, 8192, driver=driver, **more)


def refused(code, work, *arguments, **options):
    with pytest.raises(Refusal) as caught:
        work(*arguments, **options)
    assert code in [finding.code for finding in caught.value.findings], str(caught.value)
    return caught.value


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def visible(store):
    """All that is in the store's two levels, but for the lock."""
    found = [*store.glob("*"), *store.glob("precompiled/*")]
    return sorted(os.path.relpath(path, store) for path in found if path.name not in (".lock", "precompiled"))


def compiled(store, name, archs):
    """What `fdl libtorch build` leaves."""
    (store / name / "lib").mkdir(parents=True)
    (store / name / "lib/libtorch.so").write_bytes(library())
    (store / name / ".arch").write_text(f"cuda=12.8\ntorch=2.10.0\narchs={archs}\nsource=compiled\n")


def wheel(folder, name, version, machine="x86_64", files=None, requires=()):
    folder.mkdir(exist_ok=True)
    tag = f"cp311-cp311-manylinux_2_28_{machine}" if name == "torch" else f"py3-none-manylinux2014_{machine}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    content = {
        f"{name}-{version}.dist-info/METADATA": metadata + "".join(f"Requires-Dist: {r}\n" for r in requires),
        f"{name}-{version}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    if name == "torch":
        content["torch/version.py"] = f"from typing import Optional\n\n__version__ = '{version}'\n"
        content |= {"torch/lib/libtorch.so": library(), "torch/nn/__init__.py": "", "torch/include/a.h": ""}
    return write_zip(folder / f"{name}-{version}-{tag}.whl", {**content, **(files or {})})
