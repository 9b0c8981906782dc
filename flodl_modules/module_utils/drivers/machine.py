"""What a host is, as far as its driver goes. None of it needs a driver to be there."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from ..base.findings import refuse
from ..base.looks import entries, read
from ..system.gpus.gpu import cards_on_bus

NVIDIA, AMD, MELLANOX = "0x10de", "0x1002", "0x15b3"
MAXWELL = 0x1340  # NVIDIA's device ids rise with its generations, and no current driver has older cards
# Vega 20, 10 and 12, then Navi and Instinct. Older Radeons lie between them, and a Ryzen's graphics below.
AMD_CARDS = (range(0x66A0, 0x66B0), range(0x6860, 0x6880), range(0x69A0, 0x69B0), range(0x7310, 0x7600))
# Where DKMS keeps the certificate of its signing key, and where Ubuntu has it do so.
DKMS_CERTIFICATE, UBUNTU_CERTIFICATE = "var/lib/dkms/mok.pub", "var/lib/shim-signed/mok/MOK.der"
DKMS_KEY, UBUNTU_KEY = "var/lib/dkms/mok.key", "var/lib/shim-signed/mok/MOK.priv"
SIGNING_FILES = (DKMS_CERTIFICATE, DKMS_KEY, UBUNTU_CERTIFICATE, UBUNTU_KEY)


@dataclass(frozen=True)
class Machine:
    family: str  # debian, ubuntu or rhel; else the distribution's own name
    release: str  # 12, 24.04, 9.6
    arch: str
    kernel: str | None  # the one to build for; None where none is installed, as in a container
    nvidia: Sequence[int] = ()  # the device ids of its cards
    amd: Sequence[int] = ()
    fabric: str | None = None  # "switches" on the PCI bus, or "bridges" to the switches of NVLink 5


def read_machine(root: Path = Path("/")) -> Machine:
    told = dict(re.findall(r"""^(\w+)=["']?([^"'\n]*)""", read(root / "etc/os-release"), re.MULTILINE))
    name, system = told.get("ID", os.uname().sysname), os.uname()
    is_rhel = "rhel" in told.get("ID_LIKE", "").split() or told.get("PLATFORM_ID", "").startswith(
        "platform:el"
    )
    kernels = [one.name for one in entries(root / "lib/modules") if (one / "kernel").is_dir()]
    return Machine(
        family="rhel" if is_rhel else name,
        release=told.get("VERSION_ID", ""),
        arch=system.machine,
        # A builder may be a chroot, whose kernel is not the one that runs.
        kernel=system.release if system.release in kernels else max(kernels, key=version_key, default=None),
        nvidia=[device for device in _device_ids(root, NVIDIA) if device >= MAXWELL],
        amd=[device for device in _device_ids(root, AMD) if any(device in ids for ids in AMD_CARDS)],
        fabric=_fabric(root),
    )


def version_key(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]+", version)]


def _device_ids(root: Path, vendor: str) -> list[int]:
    files = (root / "sys/bus/pci/devices" / address / "device" for address in cards_on_bus(root, vendor))
    return [int(read(file).strip() or "0", 16) for file in files]


def _fabric(root: Path) -> str | None:
    for device in entries(root / "sys/bus/pci/devices"):
        vendor = read(device / "vendor").strip()
        if vendor == NVIDIA and read(device / "class").startswith("0x0680"):
            return "switches"
        if vendor == MELLANOX and "SW_MNG" in read(device / "vpd"):
            return "bridges"
    return None


def _bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def require_loadable(machine: Machine, root: Path = Path("/")) -> None:
    """Under Secure Boot, the kernel takes a module from DKMS only if the firmware has DKMS's certificate."""

    def variable(name: str) -> bytes:
        files = [
            *entries(root / "sys/firmware/efi/efivars", name),
            root / "sys/firmware/efi/mok-variables" / name,
        ]
        return b"".join(map(_bytes, files))

    if not variable("SecureBoot-").endswith(b"\1") or variable("MokSBStateRT").endswith(b"\1"):
        return
    settings = [root / "etc/dkms/framework.conf", *entries(root / "etc/dkms/framework.conf.d")]
    named = re.findall(r"""^mok_certificate=["']?/([^"'\s]+)""", "\n".join(map(read, settings)), re.MULTILINE)
    path = named[-1] if named else UBUNTU_CERTIFICATE if machine.family == "ubuntu" else DKMS_CERTIFICATE
    certificate = _bytes(root / path)
    if certificate and certificate in variable("MokListRT") + variable("db-"):
        return
    make = {"ubuntu": "update-secureboot-policy --new-key"}.get(machine.family, "dkms generate_mok")
    if (machine.family, machine.release) == ("debian", "12"):  # whose dkms lacks that command
        make = f"openssl req -x509 -nodes -days 36500 -subj /CN=DKMS -keyout /{DKMS_KEY} -outform DER"
        make += f" -out /{path}"
    cause = f"Secure Boot is on, and the firmware does not trust /{path}, so the driver would not load."
    first = "Run" if certificate else f"Install dkms, run `sudo {make}`, then"
    fix = (
        f"{first} `sudo mokutil --import /{path}`, "
        "and confirm the key at the console during the next boot. Or turn Secure Boot off."
    )
    raise refuse("secure-boot", cause, fix, permanent=True)
