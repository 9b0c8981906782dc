"""The zipapp that a host's services run from. Each workload has its own, with only the runtime that it needs.

A package of the runtime that has a `__main__.py` is a service. None imports another, so a zipapp holds those
that its workload names, and the rest of the runtime, which all share. A service may also be a package in its
workload's own folder.

A plan names a zipapp by its sources, so planning packs nothing and needs no compiler.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import io
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import yaml

import flodl_runtime
from flodl_modules import module_utils
from flodl_modules.module_utils.base.files import digest
from flodl_modules.module_utils.base.layout import APP
from flodl_runtime.stage.kernels.build import build_key

from .upload import Upload

PACKED = {".py", ".html", ".css", ".js", ".svg"}
MAIN = """\
import os
import sys

# An agent is started through the link `current`, which a deploy may move before a late import.
sys.path[0] = os.path.realpath(sys.path[0])

from flodl_modules.module_utils.main import main

main()
"""
STAGE = "flodl_runtime.stage"
# Host code that a deploy or a clone's boot runs, and that no service imports.
DEPLOY_ONLY = tuple(
    f"flodl_modules/module_utils/{name}/"
    for name in ("deploy", "drivers", "image", "probe", "tasks", "teardown")
)


def app_digest(services: Collection[str]) -> str:
    """A digest of all sources of the zipapp for these services."""
    return _digest(tuple(services), ())


def service_digest(service: str) -> str:
    """A digest of only the code that this service and its agent can run."""
    return _digest((service,), DEPLOY_ONLY)


def pack(services: Collection[str], kernels: Mapping[str, bytes]) -> Upload:
    """The zipapp for these services. The same sources give the same bytes on any control node."""
    libraries = {f"flodl_runtime/stage/kernels/{name}": library for name, library in kernels.items()}
    return Upload.of(APP, [_zipped(_files_for(services) | libraries, zipfile.ZIP_STORED)])


@functools.cache
def _digest(services: tuple[str, ...], without: tuple[str, ...]) -> str:
    files = {name: data for name, data in _files_for(services).items() if not name.startswith(without)}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    if STAGE in services:
        hashes["kernels"] = build_key()
    return digest(hashes)


def _files_for(services: Collection[str]) -> dict[str, bytes]:
    """The sources without the other services. With no service, they hold none of the runtime."""
    mains = Path(flodl_runtime.__path__[0]).glob("*/__main__.py")
    others = [main.parent.name for main in mains if f"flodl_runtime.{main.parent.name}" not in services]
    folders = tuple(f"flodl_runtime/{name}/" for name in others) if services else ("flodl_runtime/",)
    files = {name: data for name, data in _sources().items() if not name.startswith(folders)}
    for service in (service for service in services if service.startswith("flodl_deploy.")):
        path = Path(*service.split("."))
        # The packages around it are empty on a host: their code is the control node's.
        files |= {f"{parent}/__init__.py": b"" for parent in path.parents[:-1]}
        files |= _package_files(service, Path(__file__).parents[2] / path)
    return files


def _package_files(package: str, folder: Path) -> dict[str, bytes]:
    packed = (file for file in folder.rglob("*") if file.suffix in PACKED)
    return {f"{package.replace('.', '/')}/{file.relative_to(folder)}": file.read_bytes() for file in packed}


@functools.cache
def _sources() -> dict[str, bytes]:
    files = {"__main__.py": MAIN.encode(), "flodl_modules/__init__.py": b"", **_yaml_files()}
    for package in (module_utils, flodl_runtime):
        files |= _package_files(package.__name__, Path(package.__path__[0]))
    return files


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
