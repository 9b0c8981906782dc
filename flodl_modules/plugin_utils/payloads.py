"""What a host is sent to run one of our modules: `module_utils/base/launch.py`, the call, and the payload.

A payload holds the module and all that it imports, as source and as bytecode, and never a task's arguments.
It is kept from one run to the next. Ansible's own would be built anew in every run, and compiled on the host
for every task, which is most of a deploy's CPU time.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import marshal
import os
import re
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import Any

from ansible.utils.display import Display

from flodl_deploy.login import reply_in

from ..module_utils.base.files import locked, write_atomically
from .forecast import run_folder
from .interpreter import OLDEST

# As the oldest Python 2 can parse it, and any login shell quote it. A shell or a traceback may repeat it
# when a module dies, so it must not itself hold the words that `lacks_python` looks for.
BOOTSTRAP = (
    f'import sys;sys.version_info<{OLDEST} and sys.exit("This requires "+"Python {OLDEST[0]}.{OLDEST[1]}.");'
    "sys.path[:]=filter(None,sys.path);exec(eval(sys.stdin.buffer.readline()))"
)
_PACKAGE = "flodl_modules"
_PREFIX = "flodl-payloads-"
_KEPT_SECONDS = 86400  # for those of other versions of our code
_BUILD_WAIT = 300.0
_IMPORT = re.compile(r"^ *from (\.+)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)

_collection = sys.modules.get("ansible_collections.flodl.cluster.plugins")  # it may be installed apart
_ROOT = Path(_collection.__path__[0]) if _collection else Path(__file__).parents[1]


def _version() -> str:
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for file in sorted(map(str, [*_ROOT.glob("modules/*.py"), *_ROOT.glob("module_utils/**/*.py")])):
        with open(file, "rb") as stream:
            digest.update(f"\0{file.removeprefix(str(_ROOT))}\0".encode() + stream.read())
    return digest.hexdigest()[:16]


# At import, so that the workers inherit them.
_VERSION = _version()
_LAUNCHER = ascii((_ROOT / "module_utils/base/launch.py").read_text(encoding="utf-8"))


def module_input(module: str, arguments: Mapping[str, Any], *, check_mode: bool, diff: bool) -> bytes:
    """The standard input for a Python that runs `BOOTSTRAP`."""
    name = f"{_PACKAGE}.modules.{module}"
    Display().vvv(f"Using module file {_file_of(name)}")  # as Ansible says it
    call = {"module": name, "arguments": arguments, "check_mode": check_mode, "diff": diff}
    return f"{_LAUNCHER}\n{json.dumps(call)}\n".encode() + _payload(name)


def result_in(done: Mapping[str, Any]) -> dict[str, Any] | None:
    """The module's result, from its command's status and output. None if its arguments were declined."""
    try:
        reply = dict(reply_in(done["stdout"]))
        if "declined" in reply:
            Display().vvv(f"Ansible runs this module itself, because of {reply['declined']!a}.")
            return None
        result = dict(reply["result"])
    except (ValueError, TypeError, KeyError):
        output = {"rc": done["rc"], "module_stdout": done["stdout"], "module_stderr": done["stderr"]}
        return {"failed": True, "msg": f"The module ended with status {done['rc']} and no result.", **output}
    # Ansible would take these as orders, which are not a host's to give.
    orders = ("_", "ansible_", "add_host", "add_group")
    return {"changed": False, **{key: value for key, value in result.items() if not key.startswith(orders)}}


def _payload(name: str) -> bytes:
    file = f"{name}-{MAGIC_NUMBER.hex()}"
    with contextlib.suppress(OSError):
        return _kept(_private_folder(run_folder().parent / (_PREFIX + _VERSION)) / file, name)
    return _kept(run_folder() / file, name)


def _kept(file: Path, name: str) -> bytes:
    if not file.exists():
        with locked(run_folder() / f"{name}.lock", _BUILD_WAIT):
            if not file.exists():
                write_atomically(file, build_payload(name))
    return file.read_bytes()


def _private_folder(path: Path) -> Path:
    """Hosts run what lies there, and Ansible's temporary folder may lie in a shared one."""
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


def build_payload(module: str) -> bytes:
    """The index and the files. A host with another Python than ours compiles the source."""
    files: dict[str, dict[str, Any]] = {}
    data, wanted = bytearray(), [module]
    while wanted:
        name = wanted.pop()
        if name in files or not (file := _file_of(name)):
            continue
        source, code = file.read_bytes(), SourceFileLoader(name, str(file)).get_code(name)
        files[name] = {"path": str(file.relative_to(_ROOT.parent))}
        for part, content in (("source", source), ("code", marshal.dumps(code))):
            packed = zlib.compress(content, 3)
            files[name][part] = len(data), len(data) + len(packed)
            data += packed
        parent = name.rpartition(".")[0]
        wanted += [parent, *_imports(source.decode(), name if file.stem == "__init__" else parent)]
    return json.dumps({"magic": MAGIC_NUMBER.hex(), "files": files}).encode() + b"\n" + data


def _file_of(name: str) -> Path | None:
    """None for a name that is no module of ours, such as a function's."""
    path = _ROOT.joinpath(*name.split(".")[1:])
    for file in (path / "__init__.py", path.parent / f"{path.name}.py") if name else ():
        if file.is_file() and file.name in os.listdir(file.parent):  # a Mac's disk ignores case
            return file
    return None


def _imports(source: str, package: str) -> Iterator[str]:
    """All that may be modules of ours, which host code imports only by relative names."""
    for dots, path, names in _IMPORT.findall(source):
        base = ".".join(filter(None, [package.rsplit(".", len(dots) - 1)[0], path]))
        yield base
        yield from (f"{base}.{name}" for name in re.findall(r"\w+", names))
