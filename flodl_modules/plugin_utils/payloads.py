"""Keeps the payloads that Ansible builds for our modules from one run to the next, and adds their bytecode.

Ansible parses all of a module's imports once in every run, and a host compiles them for every task. Together
that is most of a deploy's CPU time. A payload holds code alone, never a task's arguments. This leans on how
ansible-core caches payloads within a run; where that differs, nothing is kept and Ansible does the work.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import fcntl
import hashlib
import importlib.util
import io
import marshal
import os
import shutil
import stat
import sys
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

from ansible import constants
from ansible.release import __version__

_PREFIX = "flodl-payloads-"
_KEPT_SECONDS = 86400  # for those of other versions of our code
_UNCHECKED_HASH = (1).to_bytes(4, "little") + bytes(8)  # a .pyc header that is good for any source


@contextlib.contextmanager
def kept_payload(module: str) -> Iterator[None]:
    """Wrap a call of one of our modules in this."""
    run = Path(constants.DEFAULT_LOCAL_TMP, "ansiballz_cache")
    pattern, kept = f"ansible_collections.flodl.cluster.plugins.modules.{module}-*-none", None
    with contextlib.suppress(OSError):
        kept = _private_folder(run.parents[1] / (_PREFIX + _VERSION))
        run.mkdir(exist_ok=True)
        for file in kept.glob(pattern):
            with contextlib.suppress(FileExistsError):
                os.link(file, run / file.name)
    yield
    with contextlib.suppress(Exception):  # the task is done, whatever form Ansible gives its cache
        for file in run.glob(pattern) if kept else ():
            assert kept
            _keep(file, kept / file.name)


def _version() -> str:
    plugins = sys.modules.get("ansible_collections.flodl.cluster.plugins")  # it may be installed apart
    root = Path(plugins.__path__[0]) if plugins else Path(__file__).parents[1]
    digest = hashlib.sha256(__version__.encode() + importlib.util.MAGIC_NUMBER)
    for file in sorted([*root.glob("modules/*.py"), *root.glob("module_utils/**/*.py")]):
        digest.update(f"\0{file.relative_to(root)}\0".encode() + file.read_bytes())
    return digest.hexdigest()[:16]


_VERSION = _version()  # at import, so that the workers inherit it


def _private_folder(path: Path) -> Path:
    """Payloads are pickles, and Ansible's temporary folder may lie in a shared one."""
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
        for other in path.parent.glob(_PREFIX + "*"):
            if _is_private(other) and other.lstat().st_mtime < time.time() - _KEPT_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
    if not _is_private(path):
        raise PermissionError(path)
    return path


def _is_private(path: Path) -> bool:
    status = path.lstat()
    return status.st_uid == os.geteuid() and status.st_mode == stat.S_IFDIR | 0o700


def _keep(built: Path, kept: Path) -> None:
    from ansible.executor.module_common import _CachedModule

    if kept.exists():
        return
    with (kept.parent / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # else another host's worker is at it
        payload = _CachedModule.load(str(built))
        compiled = base64.b64encode(_with_bytecode(base64.b64decode(payload.zip_data)))
        fresh = kept.parent / "fresh"
        dataclasses.replace(payload, zip_data=compiled).dump(str(fresh))
        with fresh.open("rb") as stream:
            os.fsync(stream.fileno())
        fresh.replace(kept)


def _with_bytecode(archive: bytes) -> bytes:
    """A host with another Python than ours passes the bytecode over, and compiles the source beside it."""
    data = io.BytesIO(archive)
    with zipfile.ZipFile(data, "a", zipfile.ZIP_DEFLATED) as payload:
        for entry in [entry for entry in payload.infolist() if entry.filename.endswith(".py")]:
            code = compile(payload.read(entry), entry.filename, "exec", dont_inherit=True, optimize=0)
            pyc = importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + marshal.dumps(code)
            payload.writestr(
                zipfile.ZipInfo(entry.filename + "c", entry.date_time), pyc, zipfile.ZIP_DEFLATED
            )
    return data.getvalue()
