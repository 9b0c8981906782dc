"""The NCCL library that a job would load, and its version by its own word."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Sequence

from ..base.findings import Finding
from ..base.looks import Seen, entries, quoted
from ..system.programs import install_commands

SONAME = "libnccl.so.2"
SYSTEM_FOLDERS = (
    "usr/local/lib",
    "usr/lib/{machine}-linux-gnu",
    "usr/lib64",
    "usr/local/cuda/lib64",
    "opt/cuda/lib64",
)


def look_at_nccl(search: Sequence[Path], root: Path) -> Seen:
    """`search` is the job's library path. The findings count only on a host that needs NCCL."""
    system = [root / folder.format(machine=os.uname().machine) for folder in SYSTEM_FOLDERS]
    preloaded = [Path(name) for name in os.environ.get("LD_PRELOAD", "").replace(":", " ").split()]
    ahead = [path for path in preloaded if _is_nccl(path)] + _libraries(search)
    found = ahead + _libraries(system)
    try:
        path, version = _load(str(ahead[0]) if ahead else SONAME, found)
    except (OSError, AttributeError) as error:
        fix = (
            f"From NVIDIA's repository: {install_commands('libnccl2', 'libnccl')}. In a container: `docker`."
        )
        if not found:
            cause = "No libnccl.so is in libtorch, on LD_LIBRARY_PATH or in the system's library folders."
            return Seen({"nccl": None}, [Finding("nccl-missing", cause, fix)])
        finding = Finding("nccl-unloadable", f"{found[0]} does not load: {quoted(str(error))}", fix)
        return Seen({"nccl": {"library_path": str(found[0]), "count": len(set(found))}}, [finding])
    return Seen({"nccl": {"library_path": path, "count": len(set(found)) or 1, "version": version}})


def _is_nccl(path: Path) -> bool:
    """libtorch's zips carry it under a name with a hash. libnccl-net and its like are plugins."""
    stem, _, suffix = path.name.partition(".")
    hashed = (
        len(stem) == 16 and stem.startswith("libnccl-") and all(c in "0123456789abcdef" for c in stem[8:])
    )
    return (stem == "libnccl" or hashed) and suffix.startswith("so")


def _libraries(folders: Sequence[Path]) -> list[Path]:
    found = []
    for folder in folders:
        here = [path for path in entries(folder, "libnccl") if _is_nccl(path)]
        found += sorted(here, key=lambda path: path.name != SONAME)
    return found


def _load(name: str, found: Sequence[Path]) -> tuple[str, str]:
    import ctypes

    try:
        library = ctypes.CDLL(name, os.RTLD_LAZY)
    except OSError:
        if name != SONAME or not found:
            raise
        library = ctypes.CDLL(str(found[0]), os.RTLD_LAZY)  # in a folder that floDl knows and the loader not
    code = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(code))
    where = (ctypes.c_char_p * 4)()  # Dl_info, whose first field is the file
    ctypes.CDLL("libdl.so.2").dladdr(library.ncclGetVersion, where)
    major, rest = divmod(code.value, 10000 if code.value >= 10000 else 1000)  # the code widened in 2.9
    return os.fsdecode(where[0] or name), f"{major}.{rest // 100}.{rest % 100}"
