"""Finds the active libtorch and its NCCL as floDl does, and has the system's loader try them."""

from __future__ import annotations

import os
import re
import shutil
import struct
from pathlib import Path
from typing import Any, Sequence

from ..base.account import Account
from ..base.findings import Finding, refuse
from ..base.looks import Seen, entries, is_mac, quoted, read, run_once
from ..base.request import Request
from ..system.gpus.amd import runtime_folder
from ..system.hardware import glibc_version
from ..system.programs import install_commands
from ..system.variants import variant_named, vendor_of
from .sharing import Sharing

SONAME = "libnccl.so.2"
SYSTEM_FOLDERS = (
    "usr/local/lib",
    "usr/lib/{machine}-linux-gnu",
    "usr/lib64",
    "usr/local/cuda/lib64",
    "opt/cuda/lib64",
)
INSTALL = "Set `libtorch: auto` under join, run `fdl libtorch download`, or give the probe --libtorch-path."
REINSTALL = "Install the variant again with `fdl libtorch download`."


def look_at_nccl(search: Sequence[Path], root: Path) -> Seen:
    """`search` is the job's library path. The findings count only on a host that needs NCCL."""
    system = [root / folder.format(machine=os.uname().machine) for folder in SYSTEM_FOLDERS]
    preloaded = [Path(name) for name in os.environ.get("LD_PRELOAD", "").replace(":", " ").split()]
    ahead = [path for path in preloaded if _is_nccl(path)] + _libraries(search)
    found = ahead + _libraries(system)
    try:
        path, version = _load_nccl(str(ahead[0]) if ahead else SONAME, found)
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


def _load_nccl(name: str, found: Sequence[Path]) -> tuple[str, str]:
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


def look_at_libtorch(request: Request, account: Account, home: Path) -> Seen:
    name, folder = _locate(request, account, home)
    notes = dict(line.strip().partition("=")[::2] for line in read(folder / ".arch").splitlines())
    known = variant_named(folder.name)
    info: dict[str, Any] = {"path": name, "valid_dir": os.path.isdir(folder / "lib")}
    info.update({key: notes[key].strip() for key in ("torch", "cuda", "archs") if notes.get(key, "").strip()})
    seen = Seen({"libtorch": info})
    if not info["valid_dir"]:
        cause = f"libtorch {name} has no lib folder that {account.name} can read at {folder}."
        seen.findings.append(Finding("libtorch-invalid", cause, REINSTALL))
        return seen
    version = read(folder / "build-version").strip().partition("+")[0]
    if version and notes:  # with no .arch, floDl reports neither
        info.setdefault("torch", version)
    if known and known.cuda and notes:
        info.setdefault("cuda", known.cuda)
    archs = _compiled_archs(folder) or info.get("archs")
    if not archs and known:
        archs = known.archs_on(os.uname().machine)
    if archs and known:  # the first release noted these for ROCm's downloads, which do not run on them
        archs = archs.replace("gfx900 gfx906 ", "")
    if "archs" not in info:
        cause = f"{folder / '.arch'} has no archs= line, which floDl needs."
        fix = "Add the line, with the archs that this build has kernels for"
        fix += f", probably: archs={archs}" if archs else " (`cpu` for none)."
        seen.findings.append(Finding("libtorch-archs-unknown", cause, fix))
    vendor = vendor_of(folder.name) or _vendor_by_archs(archs or "")
    info.update(directory=str(folder), vendor=vendor, kernels=archs)
    runtime = runtime_folder(Path(request.root)) if vendor == "amd" else None
    search = [*filter(None, [runtime]), folder / "lib", *_library_path()]
    seen.findings += _load(folder / "lib", ":".join(map(str, search)))
    return seen


def look_at_its_nccl(request: Request, account: Account, home: Path) -> Seen:
    """A variant's own lib folder comes first on the job's library path."""
    try:
        own = [_locate(request, account, home)[1] / "lib"]
    except Exception:  # the look at libtorch reports it
        own = []
    return look_at_nccl([*own, *_library_path()], Path(request.root))


def _library_path() -> list[Path]:
    return [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]


def _locate(request: Request, account: Account, home: Path) -> tuple[str, Path]:
    """The variant's name in the report, and its folder."""
    case = os.environ.get("FDL_LIBTORCH_CASE", "").strip()
    pointer_name = f".active.{case}" if case else ".active"
    if request.libtorch_path is None:
        pointer = (_project(request.cwd) or home) / "libtorch" / pointer_name
    else:
        given = account.expand(request.libtorch_path)
        if given.name.startswith(".active"):
            pointer = given
        elif os.path.exists(given / pointer_name) or os.path.exists(given / ".active"):
            pointer = given / pointer_name
        elif os.path.isdir(given):
            return str(given), given
        else:
            raise refuse("libtorch-missing", f"{account.name} finds no libtorch at {given}.", INSTALL)
    name = read(pointer).strip().partition("\n")[0].strip()
    if request.host and request.libtorch_path is None:
        name = Sharing(pointer.parent, request.cluster, request.host).chosen(name) or ""
    if not name or "\0" in name:
        raise refuse("libtorch-missing", f"No libtorch is active: {pointer} names none.", INSTALL)
    return name, pointer.parent / name


def _project(cwd: str | None) -> Path | None:
    for folder in (Path(cwd), *Path(cwd).parents) if cwd else ():
        if os.path.exists(folder / "libtorch/.active") or "flodl" in read(folder / "Cargo.toml"):
            return folder
    return None


def _compiled_archs(folder: Path) -> str:
    """The compiler's own record, which a CUDA build carries in a header."""
    flags = re.search(r'NVCC_FLAGS_EXTRA "(.*)"', read(folder / "include/ATen/cuda/CUDAConfig.h"))
    codes = re.findall(r"code=(\[[^]]*\]|\w+)", flags[1]) if flags else []
    return " ".join(re.findall(r"(?:sm|compute)_\w+", " ".join(codes)))


def _vendor_by_archs(archs: str) -> str:
    return "amd" if "gfx" in archs else "cpu" if archs == "cpu" else "nvidia"


def _load(lib: Path, search: str) -> list[Finding]:
    suffix = "dylib" if is_mac() else "so"
    main = lib / f"libtorch.{suffix}"
    if not os.path.exists(main):
        return [Finding("libtorch-invalid", f"{main} is missing.", REINSTALL)]
    parts = [
        main,
        *filter(os.path.exists, (lib / f"libtorch_{part}.{suffix}" for part in ("cpu", "cuda", "hip"))),
    ]
    said = next(filter(None, map(_cut_short, parts)), None) or _loader_complaint(parts, search)
    if not said:
        return []
    if re.search(r"version `?(GLIBC|GLIBCXX|CXXABI)_", said):
        cause = f"libtorch needs a newer system than this one (glibc {glibc_version()}): {quoted(said)}"
        return [
            Finding("libtorch-glibc", cause, "Use a newer distribution, or build with `fdl libtorch build`.")
        ]
    fix = f"Install what it lacks, or put that on LD_LIBRARY_PATH in `env`. If it is damaged: {REINSTALL}"
    return [Finding("libtorch-unloadable", f"libtorch in {lib} does not load: {quoted(said)}", fix)]


def _cut_short(library: Path) -> str | None:
    """The loader maps a truncated library without complaint, and the job dies later of SIGBUS."""
    try:
        with library.open("rb") as stream:
            header, size = stream.read(64), os.fstat(stream.fileno()).st_size
    except OSError as error:
        return f"{library}: {error.strerror}"
    if len(header) == 64 and header.startswith(b"\x7fELF\x02\x01"):
        sections_at, entry_size, count = struct.unpack_from("<Q10xHH", header, 40)
        if sections_at + entry_size * count > size:
            return f"{library} is cut short at {size} bytes"
    return None


def has_ldd() -> bool:
    """Without glibc's, the check loads libtorch into its own process."""
    return bool(glibc_version() and shutil.which("ldd"))


def _loader_complaint(parts: list[Path], search: str) -> str:
    if not has_ldd():
        import ctypes

        try:
            ctypes.CDLL(str(parts[0]))
        except OSError as error:
            return str(error)
        return ""
    # This links and relocates as a start does, at a tenth of the cost of running libtorch's initialisers.
    linked = ""
    for part in parts:
        if f"\t{part.name} => " in linked:
            continue
        status, output, errors = run_once(["ldd", "-d", str(part)], LD_LIBRARY_PATH=search)
        lines = (output + errors).splitlines()
        faults = [line for line in lines if "not found" in line or "undefined symbol" in line]
        if faults or status:
            return " ".join(dict.fromkeys(faults or lines)) or f"ldd exits {status}"
        linked += output
    return ""
