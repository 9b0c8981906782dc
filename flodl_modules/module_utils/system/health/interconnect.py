"""What collectives need beyond the cards: InfiniBand, PCIe switches, peer memory, memlock and /dev/shm.

This reads files and runs no program, so it may run as root, who alone can read a PCIe bridge's settings.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from ...base.account import Account
from ...base.findings import ERROR, WARNING, Finding, gb
from ...base.looks import Seen, entries, listed, read
from ...base.request import Request
from ..gpus.gpu import MIB, Gpu, cards_on_bus
from ..gpus.nvidia import NVSWITCHES
from ..interfaces import interface_matches

PCI_VENDORS = {"nvidia": "0x10de", "amd": "0x1002"}
ACS, ACS_REDIRECTS = 0x000D, 0x000C  # the capability's id, and its bits for requests and completions
LOW_MEMLOCK = 64 * MIB  # the usual defaults are 64 KiB, 8 MiB and this
LEAST_SHM = 256 * MIB  # a container's default is 64 MiB
PEER_MEMORY = ("sys/module/nvidia_peermem", "sys/module/nv_peer_mem")
DMA_BUF_SINCE = (5, 12)  # the kernel from which a NIC reaches a GPU's memory without such a module


class Port(NamedTuple):
    name: str
    infiniband: bool  # else RDMA over Ethernet
    active: bool
    link: str  # its physical state
    has_dropped: bool


def look_at_interconnect(request: Request, gpus: Sequence[Gpu], account: Account) -> Seen:
    """`gpus` are those that the job may use, and `account` is the service's."""
    root, trains = Path(request.root), request.training or request.script
    env = {**os.environ, **request.env}
    over_tcp = str(env.get("NCCL_IB_DISABLE")) == "1" or str(env.get("NCCL_NET")).lower() == "socket"
    ports = list(_ports(root)) if request.peers and not over_tcp else []
    if chosen := re.sub(r":[0-9:]*", "", str(env.get("NCCL_IB_HCA", ""))):  # by adapter, whatever its ports
        ports = [port for port in ports if interface_matches(chosen, port.name.partition(":")[0])]
    active = [port for port in ports if port.active]
    has_infiniband = any(port.infiniband for port in active)
    several = len(gpus) > 1 and (trains or len(request.node_devices) > 1)
    findings = list(_ports_down(ports))
    over_pcie = several and (bool(active) or not entries(root / NVSWITCHES))
    if (over_pcie or has_infiniband) and _has_peer_access(gpus[0]):
        findings += _acs(root, gpus[0].vendor)
    if has_infiniband and _has_peer_access(gpus[0]):
        findings += _peer_memory(root, gpus[0])
    if active:
        findings += _memlock(request, account, ERROR if trains and has_infiniband else WARNING)
    if several or trains:
        findings += _shared_memory(root)
    return Seen(findings=findings)


def _has_peer_access(gpu: Gpu) -> bool:
    """Whether other devices can reach its memory directly, and gain by that."""
    return not (gpu.unified or "GeForce" in gpu.name)


def _ports(root: Path) -> Iterator[Port]:
    for device in entries(root / "sys/class/infiniband"):
        for port in entries(device / "ports"):
            state, link = (read(port / name).partition(":")[2].strip() for name in ("state", "phys_state"))
            yield Port(
                f"{device.name}:{port.name}",
                read(port / "link_layer").strip() == "InfiniBand",
                state == "ACTIVE",
                link,
                read(port / "counters/link_downed").strip() not in ("", "0"),
            )


def _ports_down(ports: Sequence[Port]) -> Iterator[Finding]:
    """A port that is disabled and was never up has no cable."""
    for port in ports:
        if port.infiniband and not port.active and (port.link != "Disabled" or port.has_dropped):
            cause = f"InfiniBand port {port.name} is not active ({port.link}), so collectives may be slow."
            fix = "Reseat or replace its cable, and reset the port at the switch."
            if port.link == "LinkUp":
                fix = "Its link is up: start a subnet manager, such as opensm."
            yield Finding("infiniband-down", cause, fix, WARNING)


def _acs(root: Path, vendor: str) -> Iterator[Finding]:
    """Only a switch can pass traffic between devices by itself, so a root port's setting costs nothing."""
    bridges: dict[str, Path] = {}
    for card in cards_on_bus(root, PCI_VENDORS[vendor]):
        above = (root / "sys/bus/pci/devices" / card).resolve().parents
        chain = [one for one in above if re.fullmatch(r"[0-9a-f]{4,}:\w\w:\w\w\.\w", one.name)]
        bridges.update(
            {one.name: one for one in chain[:-1] if read(one / "vendor").strip() != PCI_VENDORS[vendor]}
        )
    if found := [name for name, bridge in sorted(bridges.items()) if _redirects(bridge)]:
        cause = f"ACS is on at PCIe bridge {listed(found)}, so traffic between devices goes through the CPU."
        fix = "Unless this host runs virtual machines, turn ACS off in its firmware, and reboot."
        yield Finding("pcie-acs-on", cause, fix, WARNING)


def _redirects(bridge: Path) -> bool:
    """Follows the list of extended capabilities, which starts at byte 256."""
    try:
        config = (bridge / "config").read_bytes()
    except OSError:
        return False
    place = 0x100
    for _ in range(len(config) // 8):
        header = int.from_bytes(config[place : place + 4], "little")
        if header & 0xFFFF == ACS:
            return bool(int.from_bytes(config[place + 6 : place + 8], "little") & ACS_REDIRECTS)
        if (place := header >> 20) < 0x100:
            break
    return False


def _peer_memory(root: Path, gpu: Gpu) -> Iterator[Finding]:
    if entries(root / "sys/kernel/mm/memory_peers") or any((root / one).exists() for one in PEER_MEMORY):
        return
    kernel = tuple(map(int, re.findall(r"[0-9]+", read(root / "proc/sys/kernel/osrelease"))[:2]))
    is_open = gpu.vendor == "amd" or "Open Kernel Module" in read(root / "proc/driver/nvidia/version")
    if not (is_open and kernel >= DMA_BUF_SINCE):
        cause = "InfiniBand cannot reach the GPUs' memory directly, so collectives will be slow."
        fix = "Run `sudo modprobe nvidia-peermem`." if gpu.vendor == "nvidia" else "Boot Linux 5.12 or newer."
        yield Finding("peer-memory-missing", cause, fix, WARNING)


def _memlock(request: Request, account: Account, severity: str) -> Iterator[Finding]:
    """A system unit has no limit. A user's has its manager's hard limit, and any other job the login's."""
    root, process = Path(request.root), "self"
    if os.geteuid() == 0 and (request.service or account.uid != 0):  # root's limit is not that of a login
        return
    if request.service:
        group = f"sys/fs/cgroup/user.slice/user-{account.uid}.slice/user@{account.uid}.service/init.scope"
        process = next(iter(read(root / group / "cgroup.procs").split()), process)
    limits = re.search(r"^Max locked memory +(\w+) +(\w+)", read(root / f"proc/{process}/limits"), re.M)
    limit = limits[2 if request.service else 1] if limits else ""
    if limit.isdecimal() and int(limit) <= LOW_MEMLOCK:
        cause = f"{account.name} may lock only {gb(int(limit))} of memory, too little for NCCL over RDMA."
        fix = f"Add `{account.name} - memlock unlimited` to /etc/security/limits.conf"
        if process != "self":
            fix = "Set LimitMEMLOCK=infinity in a drop-in for user@.service"
        fix += ", and reboot. Or set NCCL_IB_DISABLE: 1 in `env` to use TCP."
        yield Finding("memlock-low", cause, fix, severity)


def _shared_memory(root: Path) -> Iterator[Finding]:
    try:
        found = os.statvfs(root / "dev/shm")
    except OSError:
        return
    size, free = found.f_blocks * found.f_frsize, found.f_bavail * found.f_frsize
    if size and free < LEAST_SHM:  # one with no limit has size 0
        cause = f"/dev/shm has {gb(free)} free of {gb(size)}, too little for NCCL and data loaders."
        fix = (
            "Clear it, or enlarge it: `sudo mount -o remount,size=8G /dev/shm`, or a container's --shm-size."
        )
        yield Finding("shm-small", cause, fix, WARNING)
