"""The zipapp that a host's agent and runtime run from."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import io
import zipfile
from pathlib import Path

import yaml

import flodl_runtime
from flodl_modules import module_utils
from flodl_modules.module_utils.base.layout import APP

from .parcel import Parcel

PACKED = {".py", ".html", ".css", ".js", ".svg"}
MAIN = "from flodl_modules.module_utils.main import main\n\nmain()\n"


@functools.cache
def app_parcel() -> Parcel:
    """The same sources give the same bytes on any control node, so an unchanged host stays unchanged."""
    files = {"__main__.py": MAIN.encode(), "flodl_modules/__init__.py": b"", **_yaml_files()}
    for package in (module_utils, flodl_runtime):
        name, folder = package.__name__.replace(".", "/"), Path(package.__path__[0])
        packed = (file for file in folder.rglob("*") if file.suffix in PACKED)
        files |= {f"{name}/{file.relative_to(folder)}": file.read_bytes() for file in packed}
    from flodl_runtime.stage.kernels.build import libraries

    files |= {f"flodl_runtime/stage/kernels/{name}": library for name, library in libraries().items()}
    return Parcel.of(APP, [_zipped(files, zipfile.ZIP_STORED)])


@functools.cache
def yaml_zip() -> bytes:
    """PyYAML for a module, whose payload can hold only this collection's files."""
    return _zipped(_yaml_files(), zipfile.ZIP_DEFLATED)


def _yaml_files() -> dict[str, bytes]:
    """PyYAML's pure-Python part and its licence. A host reads floDl's run manifest with it."""
    sources = [file for file in Path(yaml.__file__).parent.glob("*.py") if file.name != "cyaml.py"]
    licences = [file for file in importlib.metadata.files("PyYAML") or () if file.name == "LICENSE"]
    return {
        **{f"yaml/{file.name}": file.read_bytes() for file in sources},
        **{f"yaml/{file.name}": file.read_binary() for file in licences},
    }


def _zipped(files: dict[str, bytes], compression: int) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], compression)
    return data.getvalue()
