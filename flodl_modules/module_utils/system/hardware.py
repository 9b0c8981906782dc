"""The system, its processors and its memory, within any cgroup's limits."""

from __future__ import annotations

import math
import os
import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from ..base.account import Account
from ..base.findings import Finding
from ..base.looks import Seen, is_mac, numbers, read, run, side_by_side
from ..base.request import Request

COPY_BYTES = 16 << 20  # for each thread
COPY_THREADS = 8
COPY_ROUNDS = 2
COPY_SECONDS = 0.05


def look_at_machine(request: Request, account: Account, home: Path) -> Seen:
    root = Path(request.root)
    system = {
        "os": sys.platform,
        "machine": os.uname().machine,
        "libc": glibc_version(),
        "python": ".".join(map(str, sys.version_info[:3])),
        "python_path": sys.executable,
        "hostname": os.uname().nodename,
        "machine_id": read(root / "etc/machine-id").strip() or None,
        "user": account.name,
        "home": str(home),
    }
    ram, cores = memory(root), usable_cores(root)
    speed = copy_speed(ram["available"], cores) if ram and request.measure_copy else None
    cpu = {"model": cpu_model(root), "cores": cores, "copy_gbps": speed}
    seen = Seen({"system": system, "cpu": cpu, "memory": ram, "memory_pools": memory_pools(root)})
    if ram is None:
        fix = "Mount /proc. Hosts must run Linux or macOS."
        seen.findings.append(Finding("memory-unknown", "This host does not tell how much RAM it has.", fix))
    return seen


def glibc_version() -> str | None:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (ValueError, OSError):
        return None


def sysctl(name: str) -> str:
    return run(["sysctl", "-n", name], PATH=os.environ.get("PATH", "") + ":/usr/sbin")[1].strip()


def cpu_model(root: Path) -> str | None:
    if is_mac():
        return sysctl("machdep.cpu.brand_string") or None
    match = re.search(r"^(?:model name|Model|Hardware|cpu)\s*:\s*(.+)$", read(root / "proc/cpuinfo"), re.M)
    return match[1].strip() if match else None


def cgroups(root: Path, controller: str) -> list[Path]:
    """This process's cgroup and those above it. A limit on any of them binds."""
    folders = []
    for line in read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents)]
    return folders


def usable_cores(root: Path) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in cgroups(root, "cpu"):
        first_version = f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        quota = (read(group / "cpu.max") or first_version).split()
        if len(quota) == 2 and all(part.isdecimal() and int(part) for part in quota):
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def memory(root: Path) -> dict[str, int] | None:
    if is_mac():
        return _mac_memory()
    pools = _pools(root)
    return {key: min(pool[key] for pool in pools) for key in ("total", "available")} if pools else None


def memory_pools(root: Path) -> list[dict[str, Any]]:
    """The kernel's RAM and each cgroup's limit on it, named alike by all who share them."""
    if is_mac():
        ram = _mac_memory()
        pools, boot = [{"id": "ram", **ram}] if ram else [], sysctl("kern.bootsessionuuid")
    else:
        pools, boot = _pools(root), read(root / "proc/sys/kernel/random/boot_id").strip()
    return [{**pool, "id": f"{boot}/{pool['id']}"} for pool in pools] if boot else []


def _pools(root: Path) -> list[dict[str, Any]]:
    info = numbers(read(root / "proc/meminfo"))
    if "MemTotal" not in info:
        return []
    total, available = info["MemTotal"] * 1024, info.get("MemAvailable", info.get("MemFree", 0)) * 1024
    pools = [{"id": f"ram-{total}", "total": total, "available": available}]
    for group in cgroups(root, "memory"):
        texts = (
            read(group / name).strip() for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        )
        limit = min((int(text) for text in texts if text.isdecimal()), default=total)
        if limit < total:
            left = max(0, limit - _held_by(group))
            pools.append({"id": f"cgroup-{group.stat().st_ino}", "total": limit, "available": left})
    return pools


def _held_by(group: Path) -> int:
    """A cgroup's use, less the file cache that the kernel gives up on demand."""
    used = (read(group / "memory.current") or read(group / "memory.usage_in_bytes")).strip()
    stat = numbers(read(group / "memory.stat"))
    cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return max(0, int(used) - cache) if used.isdecimal() else 0


def _mac_memory() -> dict[str, int] | None:
    total, statistics = sysctl("hw.memsize"), run(["vm_stat"])[1]
    page = re.search(r"page size of (\d+)", statistics)
    if not total.isdecimal() or not page:
        return None
    pages = re.findall(r"^Pages (?:free|inactive|speculative):\s*(\d+)", statistics, re.M)
    return {"total": int(total), "available": sum(map(int, pages)) * int(page[1])}


def copy_speed(available: int, cores: int) -> float:
    """GB copied per second by several threads: the best of a few passes over more than most caches hold."""
    try:
        import ctypes
    except ImportError:  # a Python that was built without libffi
        return 0.0
    threads = min(cores, COPY_THREADS)
    size = min(COPY_BYTES, max(available // 8 // threads, 1 << 20))
    buffers = [ctypes.create_string_buffer(2 * size) for _ in range(threads)]

    def copy(address: int) -> None:  # without the interpreter's lock
        for _ in range(COPY_ROUNDS):
            ctypes.memmove(address, address + size, size)
            ctypes.memmove(address + size, address, size)

    jobs = [partial(copy, ctypes.addressof(buffer)) for buffer in buffers]
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < COPY_SECONDS:  # the first pass also maps the pages
        start = time.perf_counter()
        side_by_side(jobs)
        times.append(time.perf_counter() - start)
    return round(2 * COPY_ROUNDS * threads * size / min(times) / 1e9, 2)
