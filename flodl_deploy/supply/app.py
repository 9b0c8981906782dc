"""The zipapp that a host's services run from. Each workload has its own, with only the runtime that it needs.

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
from flodl_modules.module_utils.base.progress import Say
from flodl_runtime.stage.kernels.build import build_key

from ..config import Cluster
from .kernels import kernel_libraries
from .upload import Upload

PACKED = {".py", ".html", ".css", ".js", ".svg"}
MAIN = "from flodl_modules.module_utils.main import main\n\nmain()\n"
STAGE = "flodl_runtime.stage"
# The runtime's packages that each workload runs. None imports another, and all share the rest of the runtime.
SERVICES = {"flodl": (), "torch": ("flodl_runtime.training",), "pipeline": ("flodl_runtime.serving", STAGE)}
# Host code that a deploy or a clone's boot runs, and that no service imports.
DEPLOY_ONLY = tuple(
    f"flodl_modules/module_utils/{name}/" for name in ("deploy", "image", "probe", "tasks", "teardown")
)


def app_digest(workload: str) -> str:
    """Changes with any source of the workload's zipapp."""
    return _digest(SERVICES[workload], ())


def service_digest(package: str) -> str:
    """Changes only with the code that this package of the runtime and its agent can run."""
    return _digest((package,), DEPLOY_ONLY)


def app_upload(cluster: Cluster, say: Say, *, check: bool = False) -> Upload:
    """The cluster's zipapp. `check` leaves the cache as it is, and may therefore lack the kernels."""
    workload = cluster.workload or "flodl"
    return pack(workload, kernel_libraries(cluster, say, check=check) if STAGE in SERVICES[workload] else {})


def pack(workload: str, kernels: Mapping[str, bytes]) -> Upload:
    """The same sources give the same bytes on any control node."""
    libraries = {f"flodl_runtime/stage/kernels/{name}": library for name, library in kernels.items()}
    return Upload.of(APP, [_zipped(_files_for(SERVICES[workload]) | libraries, zipfile.ZIP_STORED)])


@functools.cache
def _digest(packages: tuple[str, ...], without: tuple[str, ...]) -> str:
    files = {name: data for name, data in _files_for(packages).items() if not name.startswith(without)}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    if STAGE in packages:
        hashes["kernels"] = build_key()
    return digest(hashes)


def _files_for(packages: Collection[str]) -> dict[str, bytes]:
    others = {package for listed in SERVICES.values() for package in listed}.difference(packages)
    folders = tuple(
        f"{package.replace('.', '/')}/" for package in (others if packages else ["flodl_runtime"])
    )
    return {name: data for name, data in _sources().items() if not name.startswith(folders)}


@functools.cache
def _sources() -> dict[str, bytes]:
    files = {"__main__.py": MAIN.encode(), "flodl_modules/__init__.py": b"", **_yaml_files()}
    for package in (module_utils, flodl_runtime):
        name, folder = package.__name__.replace(".", "/"), Path(package.__path__[0])
        packed = (file for file in folder.rglob("*") if file.suffix in PACKED)
        files |= {f"{name}/{file.relative_to(folder)}": file.read_bytes() for file in packed}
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
