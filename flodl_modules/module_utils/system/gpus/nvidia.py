"""NVIDIA GPUs, as nvidia-smi tells of them."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from ...base.findings import NOTICE, WARNING, Finding
from ...base.looks import listed, quoted, run, run_once
from ..variants import DRIVER_FLOORS, driver_suffices
from .gpu import Detected, Gpu, cards_on_bus

QUERY = "index,name,compute_cap,memory.total,driver_version,uuid,memory.free"
FORMAT = "--format=csv,noheader,nounits"
WSL_TOOLS = "usr/lib/wsl/lib"  # on the PATH of a WSL terminal, but not of an ssh login
NVSWITCHES = "proc/driver/nvidia-nvswitch/devices"

INTEGRATED = ("53", "62", "72", "87", "101", "110", "121")  # the compute capabilities of Jetson and GB10
MIG_SHARE = 0.85  # an instance has at least this much of the GiB in its profile's name

_HIDDEN = r"\[[^\]]*\]|N/A"  # [N/A], [Insufficient Permissions], [GPU requires reset] and their like
_ROW = re.compile(
    rf"(?:(?P<index>\d{{1,4}})|{_HIDDEN}), (?:{_HIDDEN}|(?P<name>.+?)), "
    rf"(?:(?P<major>\d{{1,2}})\.(?P<minor>\d)|{_HIDDEN}), "
    rf"(?:(?P<total>\d{{1,9}})|{_HIDDEN}), (?:(?P<driver>\d{{1,4}}(?:\.\d{{1,4}})+)|{_HIDDEN})"
    rf"(?:, (?:(?P<uuid>[\w-]+)|{_HIDDEN}), (?:(?P<free>\d{{1,9}})|{_HIDDEN}))?",
    re.ASCII,
)
_HOLDER = re.compile(rf"^(?:(\d{{1,10}})|{_HIDDEN}), ([^,\n]+), (?:(\d{{1,9}})|{_HIDDEN})$", re.ASCII | re.M)
_LOST = re.compile(r"Unable to determine the device handle.*: (?:Unknown Error|GPU is lost)")

NO_DRIVER_EXITS = (6, 9, 12)  # what nvidia-smi in an image says on a machine without a card
REINSTALL = "Install the NVIDIA driver for the running kernel, then reboot."
FIXES = {
    4: "Let the service's user open /dev/nvidia* (often the group video).",
    6: "The driver sees no card: read `dmesg | grep NVRM`.",
    8: "Check the card's power cables.",
    9: REINSTALL,
    12: REINSTALL,
    15: "The card has left the bus: power-cycle the host, and read `dmesg | grep Xid`.",
    18: "Reboot: the driver was upgraded, and the old kernel module is still loaded.",
}


class Holder(NamedTuple):
    """A process that computes on a card. A number that the driver hides is 0."""

    pid: int
    uuid: str  # the card's
    held_mb: int


def find_smi(root: Path) -> str | None:
    return shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=str(root / WSL_TOOLS))


def is_hidden(value: str) -> bool:
    """Whether nvidia-smi has printed a reason in place of a value."""
    return bool(re.fullmatch(_HIDDEN, value))


def list_holders(root: Path) -> list[Holder] | None:
    """None where nvidia-smi fails. It may hang, so call this in a child process."""
    if not (tool := find_smi(root)):
        return []
    status, output, _ = run([tool, "--query-compute-apps=pid,gpu_uuid,used_gpu_memory", FORMAT])
    rows = _HOLDER.findall(output)
    return None if status else [Holder(int(pid or 0), uuid, int(size or 0)) for pid, uuid, size in rows]


def sections(output: str) -> dict[int, str]:
    """What `nvidia-smi -L` or `nvidia-smi nvlink` prints under each GPU, by its index."""
    parts = re.split(r"^GPU (\d{1,4}): .*$", output, flags=re.M | re.ASCII)
    return dict(zip(map(int, parts[1::2]), parts[2::2]))


def detect_nvidia(root: Path) -> Detected:
    tool = find_smi(root)
    if tool is None:
        if not _signs_of_a_card(root):
            return Detected()
        cause = f"This host has an NVIDIA GPU ({listed(_signs_of_a_card(root))}), but no nvidia-smi on PATH."
        return Detected(faults=[Finding("nvidia-smi-missing", cause, REINSTALL)])
    status, output, errors = run_once([tool, f"--query-gpu={QUERY}", FORMAT])
    if lost := _LOST.search(f"{output}\n{errors}"):
        # Newer drivers go on to list the other cards, on which CUDA then often fails too.
        cause = f"The NVIDIA driver has lost a card. nvidia-smi says {quoted(lost[0])}"
        return Detected(faults=[Finding("nvidia-smi-failed", cause, FIXES[15])])
    if status == 0:
        found = parse_rows(output)
        found.faults += _size_hidden_memory(tool, found.gpus)
        return found
    said = f"nvidia-smi exits {status}: {quoted(output + ' ' + errors)}"
    if status in NO_DRIVER_EXITS and not _signs_of_a_card(root):
        cause = f"This is a CPU host: it has no NVIDIA device, and {said}"
        return Detected(faults=[Finding("nvidia-no-card", cause, "", NOTICE)])
    if status == 2:  # drivers before 510 do not know compute_cap
        driver = run([tool, "--query-gpu=driver_version", FORMAT])[1].partition("\n")[0].strip()
        if re.fullmatch(r"\d{1,4}(\.\d{1,4})+", driver) and not driver_suffices(driver, "12"):
            cause = f"The NVIDIA driver is {driver}; CUDA 12 builds need {DRIVER_FLOORS[12]} or newer."
            return Detected(faults=[Finding("driver-too-old", cause, "Upgrade the driver, then reboot.")])
    fix = FIXES.get(
        18 if "version mismatch" in said else status, "Run nvidia-smi there, and repair the driver."
    )
    return Detected(faults=[Finding("nvidia-smi-failed", f"The NVIDIA driver does not work. {said}", fix)])


def parse_rows(output: str) -> Detected:
    found, strange = Detected(), []
    for line in filter(None, map(str.strip, output.splitlines())):
        row = _ROW.fullmatch(line) if len(line) < 500 else None
        index = int(row["index"]) if row and row["index"] else len(found.gpus)
        if row is None or any(gpu.index == index for gpu in found.gpus):
            strange.append(line)
            continue
        name, capability = row["name"] or "NVIDIA GPU", f"{row['major'] or 0}{row['minor'] or 0}"
        gpu = Gpu(
            index=index,
            name=name,
            vendor="nvidia",
            arch=f"sm_{capability}",
            vram_mb=int(row["total"] or 0),
            uuid=row["uuid"],
            driver=row["driver"],
            free_mb=int(row["free"]) if row["free"] else None,
            unified="nvgpu" in name or (row["total"] is None and capability in INTEGRATED),
        )
        found.gpus.append(gpu)
    if strange or not found.gpus:
        cause = f"nvidia-smi gave an answer that the probe cannot read: {quoted(' | '.join(strange))}"
        fix = f"Run `nvidia-smi --query-gpu={QUERY} {FORMAT}` there. If the GPUs are well, report this."
        found.faults.append(Finding("gpu-unparsable", cause, fix))
    return found


def _size_hidden_memory(tool: str, gpus: list[Gpu]) -> list[Finding]:
    """Under MIG only root may read a card's memory. A process gets the first instance, so that counts."""
    hidden = [gpu for gpu in gpus if not (gpu.vram_mb or gpu.unified)]
    instances = sections(run([tool, "-L"])[1]) if hidden else {}
    findings = []
    for gpu in hidden:
        cause, fix = f"nvidia-smi does not tell how much memory {gpu} has", "Run `nvidia-smi` there."
        if profile := re.search(r"MIG (\S*g\.(\d{1,4})gb)", instances.get(gpu.index, "")):
            gpu.vram_mb = int(int(profile[2]) * 1024 * MIG_SHARE)
            cause += f". It counts as its first MIG instance, {profile[1]}"
            fix = f"To use the whole card, run `sudo nvidia-smi -i {gpu.index} -mig 0`."
        findings.append(Finding("gpu-memory-hidden", f"{cause}.", fix, NOTICE if profile else WARNING))
    return findings


def _signs_of_a_card(root: Path) -> list[str]:
    nodes = ("dev/nvidiactl", "proc/driver/nvidia", "dev/nvgpu", f"{WSL_TOOLS}/libcuda.so.1")
    on_bus = [f"PCI {address}" for address in cards_on_bus(root, "0x10de")]
    return on_bus or [f"/{node}" for node in nodes if os.path.exists(root / node)]
