"""The programs, headers and files that a job needs on its host."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ..base.account import Account
from ..base.commands import SERVICE_PATH
from ..base.findings import Finding
from ..base.looks import Seen, listed, run
from ..base.request import Request

# Packages for apt and for dnf, where they are not named after the program.
PACKAGES = {
    "c++": ("g++", "gcc-c++"),
    "sshfs": ("sshfs", "fuse-sshfs"),
    "wg": ("wireguard-tools", "wireguard-tools"),
    "ip": ("iproute2", "iproute"),
    "nft": ("nftables", "nftables"),
    "ssh": ("openssh-client", "openssh-clients"),
}

STAND_INS = {"curl": "wget", "wireguard-go": "wireguard"}

CUDA_HEADERS = ("cuda_runtime.h", "crt/host_config.h", "cublas_v2.h", "cusolverDn.h", "cusparse.h")
ROCM_LIBRARIES = ("rccl", "hipblas", "hipblas-common", "hipblaslt", "hipsolver", "hipsparse")
HEADERS = {
    "nvidia": {**dict.fromkeys(CUDA_HEADERS, "cuda-toolkit"), "nccl.h": "libnccl-dev"},
    "amd": {"hip/hip_runtime.h": "hip-dev", **{f"{name}/{name}.h": f"{name}-dev" for name in ROCM_LIBRARIES}},
}
TOOLKITS = {"nvidia": ("CUDA_HOME", "usr/local/cuda"), "amd": ("ROCM_PATH", "opt/rocm")}


def install_commands(apt: str, dnf: str) -> str:
    return f"`sudo apt install {apt}` or `sudo dnf install {dnf}`"


def packages_of(program: str) -> tuple[str, str]:
    """Its package for apt, and for dnf."""
    return PACKAGES.get(program, (program, program))


def install_fix(program: str) -> str:
    return f"Run {install_commands(*packages_of(program))}."


def look_at_programs(request: Request, account: Account) -> Seen:
    seen = Seen()
    path = request.env.get("PATH", SERVICE_PATH) if request.service else os.environ.get("PATH", os.defpath)
    for program in request.programs:
        search = f"{account.home}/.cargo/bin:{path}" if program == "cargo" else path
        if not any(shutil.which(name, path=search) for name in (program, STAND_INS.get(program, program))):
            cause = f"{program} is not on {account.name}'s PATH."
            seen.findings.append(Finding("program-missing", cause, install_fix(program)))
    if request.project_path and not os.path.isdir(account.expand(request.project_path)):
        cause = f"{account.name} finds no folder at the worker's path, {request.project_path}."
        seen.findings.append(
            Finding("project-missing", cause, "Check the project out there, or correct `path`.")
        )
    if request.binary:
        binary = account.expand(request.binary)
        if not (os.path.isfile(binary) and os.access(binary, os.R_OK if request.script else os.X_OK)):
            cause = f"join.bin is {binary}, and {account.name} finds no program to run there."
            seen.findings.append(
                Finding("binary-missing", cause, "Put it there with mode 0755, or correct `bin`.")
            )
    return seen


def _toolkit(vendor: str, root: Path) -> Path:
    variable, default = TOOLKITS[vendor]
    return Path(os.environ.get(variable) or root / default)


def missing_headers(vendor: str, root: Path) -> list[str]:
    folders = (_toolkit(vendor, root) / "include", root / "usr/include", root / "usr/local/include")
    missing = [
        name for name in HEADERS[vendor] if not any(os.path.exists(folder / name) for folder in folders)
    ]
    if missing and shutil.which("c++"):  # it may know more folders
        source = "".join(
            f"#if __has_include(<{name}>)\nhas {number}\n#endif\n" for number, name in enumerate(missing)
        )
        known = run(["c++", "-E", "-P", "-x", "c++", "-"], stdin=source)[1].splitlines()
        missing = [name for number, name in enumerate(missing) if f"has {number}" not in known]
    return missing


def look_at_headers(vendor: str, severity: str, root: Path) -> Seen:
    variable, toolkit, missing = TOOLKITS[vendor][0], _toolkit(vendor, root), missing_headers(vendor, root)
    if not missing:
        return Seen()
    apt = " ".join(dict.fromkeys(HEADERS[vendor][name] for name in missing))
    commands = install_commands(apt, apt.replace("-dev", "-devel"))
    fix = f"Set {variable}, or install them from the vendor's repository: {commands}."
    cause = f"A build against this libtorch needs headers that {toolkit} lacks: {listed(missing)}."
    return Seen(findings=[Finding("headers-missing", cause, fix, severity)])
