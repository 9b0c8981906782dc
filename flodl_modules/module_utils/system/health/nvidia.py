"""The health of NVIDIA cards, from nvidia-smi and the kernel's log."""

from __future__ import annotations

import re
import shutil
from functools import cached_property
from pathlib import Path
from typing import Callable, Dict, Iterator, Sequence

from ...base.findings import NOTICE, WARNING, Finding
from ...base.looks import entries, listed, quoted, read, run, side_by_side
from ..gpus.gpu import Gpu
from ..gpus.nvidia import FORMAT, NVSWITCHES, Holder, find_smi, is_hidden, list_holders, sections
from .holders import is_much, judge_holders, started_at
from .kernel_log import Entry
from .slow import narrow_link, throttled
from .xid import IN_ECC_COUNTERS, MEANINGS, NEED_REBOOT, failed_starts, fatal_xids, slot_of

ECC = "ecc.errors.uncorrected.volatile.total"
SLOWDOWNS = "clocks_throttle_reasons.active"  # newer drivers still know it by this name
WIDTH, MAX_WIDTH = "pcie.link.width.current", "pcie.link.width.max"
RECOVERY, RESET_REQUIRED = "gpu_recovery_action", "reset_status.reset_required"
RECOVERY_SINCE = 570  # the driver branch from which we ask for the first of those, in place of the second
FIELDS = (
    *("index", "pci.bus_id", "pstate", "compute_mode", ECC, "retired_pages.pending"),
    *("fabric.state", "fabric.status", "mig.mode.current", SLOWDOWNS, WIDTH, MAX_WIDTH),
)
ROW_FIELDS = ("gpu_bus_id", "remapped_rows.pending", "remapped_rows.failure")
NO_NVLINK = ("sm_89", "sm_120")
# These cards have a connector of 8 lanes, on a chip for which the driver may say 16.
EIGHT_LANES = re.compile(r"RTX (3050|4060|5050|5060|2000 Ada|A400|A1000)\b|Laptop GPU")

IDLE, SOFTWARE_THERMAL = 0x01, 0x20
REASONS = {0x08: "a hardware slowdown", SOFTWARE_THERMAL: "heat", 0x40: "heat", 0x80: "the power brake"}
REBOOT = "Reboot the host. If this comes back, replace the card."
MANAGER = "nvidia-fabricmanager"

Row = Dict[str, str]  # as printed, by field


def _value(row: Row, field: str) -> str | None:
    """None where the driver lacks the field, or hides its value."""
    return None if is_hidden(row.get(field, "N/A")) else row[field]


def _number(row: Row, field: str) -> int | None:
    value = _value(row, field) or ""
    return int(value, 0) if re.fullmatch(r"0|[1-9][0-9]{0,19}|0x[0-9a-fA-F]{1,16}", value) else None


def _is_set(row: Row, field: str) -> bool:
    return _value(row, field) == "Yes" or bool(_number(row, field))


def _is_container(root: Path) -> bool:
    """Also any system that systemd has not booted, since only that tells."""
    return not (root / "run/systemd/system").is_dir() or (root / "run/systemd/container").exists()


def _reset(gpu: Gpu) -> str:
    command = f"sudo nvidia-smi --gpu-reset -i {gpu.index}"
    return f"Stop what runs on it and reset it (`{command}`), or reboot. If this comes back, replace it."


class NvidiaHealth:
    """Reads all cards at once, with the calls side by side. `unchecked` says what could not be read."""

    def __init__(self, root: Path, gpus: Sequence[Gpu], log: Sequence[Entry], *, links: bool) -> None:
        self._root, self._gpus, self._log = root, gpus, log
        self._tool = find_smi(root) or "nvidia-smi"
        self.unchecked: list[Finding] = []
        self._rows: dict[str, Row] = {}  # by index
        self._remaps: dict[str, Row] = {}  # by slot
        self._links: dict[int, int] = {}  # how many are up, by index
        calls: list[Callable[[], None]] = [self._read_rows]
        if any(int(gpu.arch[3:]) >= 80 for gpu in gpus):
            calls.append(self._read_remaps)
        if links and len(gpus) > 1 and any(gpu.arch not in NO_NVLINK for gpu in gpus):
            calls.append(self._read_links)
        side_by_side(calls)

    def faults(self, gpu: Gpu) -> list[Finding]:
        """What makes the card unfit for any job, and a notice for an Xid from which it has recovered."""
        row = self._rows.get(str(gpu.index))
        if row is None:
            return []
        found = [*self._memory(gpu, row), *self._recovery(gpu, row), *self._fabric(gpu, row)]
        if _value(row, "compute_mode") == "Prohibited":
            cause = f"{gpu} is in compute mode Prohibited, so no program can use it."
            fix = f"Run `sudo nvidia-smi -i {gpu.index} -c DEFAULT`."
            found.append(Finding("gpu-compute-prohibited", cause, fix))
        return found

    def slowdowns(self, gpu: Gpu, cluster: str) -> list[Finding]:
        """What slows a job on the card, or competes with it."""
        row = self._rows.get(str(gpu.index))
        if row is None:
            return []
        found = [*self._slowdowns(gpu, row), *self._nvlinks(gpu, row)]
        width, most = _number(row, WIDTH), _number(row, MAX_WIDTH)
        most = min(most, 8) if most and EIGHT_LANES.search(gpu.name) else most
        if width and most and width < most and not gpu.unified:
            found.append(narrow_link(gpu, width, most))
        exclusive = _value(row, "compute_mode") == "Exclusive_Process"
        if exclusive or (is_much(gpu.vram_mb - (gpu.free_mb or 0), gpu) and not gpu.unified):
            found += judge_holders(self._root, cluster, gpu, self._holders(gpu), exclusive=exclusive)
        return found

    def unstarted(self) -> Iterator[Finding]:
        """nvidia-smi silently leaves out a card that the driver cannot start, so a job would get fewer."""
        addresses = [_value(row, "pci.bus_id") for row in self._rows.values()]
        slots = {slot_of(address) for address in addresses if address}
        for address in failed_starts(self._log) if len(slots) == len(self._gpus) else ():
            if slot_of(address) not in slots:
                cause = f"The driver could not start the card at PCI {address}, so no job gets it."
                yield Finding("gpu-needs-recovery", cause, REBOOT, WARNING)

    def _query(self, what: str, fields: Sequence[str]) -> list[Row]:
        """A driver rejects the whole query for one field that it does not know, so we ask again without."""
        asked = list(fields)
        while True:
            status, output, errors = run([self._tool, f"--query-{what}={','.join(asked)}", FORMAT])
            rejected = re.search(r'Field "([^"]+)" is not a valid field', output + errors)
            if not (status and rejected and rejected[1] in asked[1:]):
                break
            asked.remove(rejected[1])
        if lacking := [field for field in fields if field not in asked]:
            cause = f"Driver {self._gpus[0].driver} does not know {listed(lacking)}, so that is not checked."
            self.unchecked.append(Finding("health-unchecked", cause, "", NOTICE))
        lines = [line.strip().split(", ") for line in output.splitlines() if line.strip()]
        rows = [dict(zip(asked, cells)) for cells in lines if len(cells) == len(asked)]
        if what == "gpu" and len(rows) < len(self._gpus):
            cause = f"nvidia-smi exits {status} when asked for the cards' health: {quoted(output + errors)}"
            fix = "Run `nvidia-smi -q` there, and read `dmesg | grep NVRM`."
            self.unchecked.append(Finding("health-unchecked", cause, fix, WARNING))
        elif status:
            cause = f"`nvidia-smi --query-{what}` exits {status}, so that is not checked."
            self.unchecked.append(Finding("health-unchecked", cause, "", NOTICE))
        return rows

    def _read_rows(self) -> None:
        branch = int((self._gpus[0].driver or str(RECOVERY_SINCE)).partition(".")[0])
        fields = (*FIELDS, RECOVERY if branch >= RECOVERY_SINCE else RESET_REQUIRED)
        for place, row in enumerate(self._query("gpu", fields)):
            self._rows[_value(row, "index") or str(place)] = row

    def _read_remaps(self) -> None:
        self._remaps = {slot_of(row["gpu_bus_id"]): row for row in self._query("remapped-rows", ROW_FIELDS)}

    def _read_links(self) -> None:
        for index, text in sections(run([self._tool, "nvlink", "--status"])[1]).items():
            self._links[index] = len(re.findall(r"Link \d+: [0-9.]*[1-9][0-9.]* GB/s", text))

    @cached_property
    def _processes(self) -> list[Holder]:
        if (found := list_holders(self._root)) is None:
            cause = "`nvidia-smi --query-compute-apps` fails, so other processes on a card are not checked."
            self.unchecked.append(Finding("health-unchecked", cause, "", NOTICE))
        return found or []

    def _holders(self, gpu: Gpu) -> dict[int, int]:
        return {one.pid: one.held_mb for one in self._processes if one.pid and one.uuid == gpu.uuid}

    def _memory(self, gpu: Gpu, row: Row) -> Iterator[Finding]:
        remaps = self._remaps.get(slot_of(row.get("pci.bus_id", "")), {})
        if count := _number(row, ECC):
            cause = f"{gpu} has had {count} uncorrected memory error(s) since its last reset."
            yield Finding("gpu-ecc-errors", cause, _reset(gpu))
        if _is_set(remaps, "remapped_rows.failure"):
            cause = f"{gpu} has a bad row of memory that it could not remap."
            yield Finding("gpu-remap-failed", cause, "Replace the card.")
        elif _is_set(remaps, "remapped_rows.pending") or _is_set(row, "retired_pages.pending"):
            cause = f"{gpu} has bad memory that stays in use until it is reset."
            yield Finding("gpu-remap-pending", cause, _reset(gpu))

    def _recovery(self, gpu: Gpu, row: Row) -> Iterator[Finding]:
        """A reset leaves no line in the log. So the card's present state says whether an Xid still stands."""
        action = _value(row, RECOVERY) or {"Yes": "Reset", "No": "None"}.get(row.get(RESET_REQUIRED, ""))
        if "[GPU is lost]" in row.values():
            action = "Reboot"
        elif "[GPU requires reset]" in row.values() and action in (None, "None"):
            action = "Reset"
        needed = action not in (None, "None")
        fix = REBOOT if "reboot" in (action or "").lower() else _reset(gpu)
        if needed:
            cause = f"{gpu} has failed, and its driver asks for the recovery {quoted(action or '')}."
            yield Finding("gpu-needs-recovery", cause, fix)
        xids = fatal_xids(self._log, row.get("pci.bus_id", ""))
        if not xids:
            return
        codes = list(dict.fromkeys(xid.code for xid in xids))
        cause = f"{gpu} has logged {listed(f'Xid {code} ({MEANINGS[code]})' for code in codes)}"
        counted = _number(row, ECC) is not None and set(codes) <= {*IN_ECC_COUNTERS, 154}
        starts = (started_at(self._root, pid) for pid in self._holders(gpu))  # no reset while one lives
        if needed or (counted and _number(row, ECC)) or any(at and at < xids[-1].at for at in starts):
            yield Finding("gpu-xid", f"{cause}.", REBOOT if set(codes) & set(NEED_REBOOT) else fix)
        elif action or counted:
            yield Finding("gpu-xid", f"{cause}, and needs no recovery now.", "", NOTICE)
        else:
            yield Finding("gpu-xid", f"{cause}, and its driver cannot tell if it was reset since.", REBOOT)

    @cached_property
    def _has_switches(self) -> bool:
        return bool(entries(self._root / NVSWITCHES))

    def _fabric(self, gpu: Gpu, row: Row) -> Iterator[Finding]:
        """Cards before Hopper do not tell of their fabric, so there the manager itself is looked at."""
        state, status = _value(row, "fabric.state"), _value(row, "fabric.status")
        if state is None or state.lower() == "not supported":
            yield from self._manager if self._has_switches else ()
        elif state != "Completed" or status not in (None, "Success", "NVML_SUCCESS"):
            told = quoted(f"{state}, {status}" if status else state)
            cause = f"{gpu} has not joined the NVLink fabric ({told}), so CUDA will not start."
            fix = f"Run `sudo systemctl restart {MANAGER}`. If that does not help, reboot."
            yield Finding("gpu-fabric-down", cause, fix)
            yield from self._manager

    @cached_property
    def _manager(self) -> list[Finding]:
        """One that is not installed may run outside: a container's host has it, or a guest's."""
        tool, driver = shutil.which("nv-fabricmanager"), self._gpus[0].driver
        names = (read(one / "comm") for one in entries(self._root / "proc") if one.name.isdecimal())
        is_needed_here = self._has_switches and not _is_container(self._root)
        if not (tool or is_needed_here) or any(name.startswith("nv-fabricmanage") for name in names):
            return []
        if run(["systemctl", "is-active", MANAGER])[0] == 0:  # /proc may hide other users' processes
            return []
        if tool is None:
            cause = "The fabric manager is not installed, and CUDA will not start on NVSwitches without it."
            fix = f"Install the fabric manager {driver}, or set deploy.drivers."
            return [Finding("fabric-manager-stopped", cause, fix)]
        version = re.search(r"version is\s*:\s*([0-9.]+)", run([tool, "--version"])[1])
        if version and driver and version[1] != driver:
            cause = f"The fabric manager is {version[1]} and the driver {driver}, so CUDA will not start."
            fix = f"Install the fabric manager {driver}, then run `sudo systemctl restart {MANAGER}`."
            return [Finding("fabric-manager-differs", cause, fix)]
        cause = "The fabric manager does not run, and CUDA will not start on NVSwitches without it."
        return [Finding("fabric-manager-stopped", cause, f"Run `sudo systemctl enable --now {MANAGER}`.")]

    def _slowdowns(self, gpu: Gpu, row: Row) -> Iterator[Finding]:
        """The power cap is how a busy card works. Some idle cards claim a thermal slowdown."""
        active = _number(row, SLOWDOWNS) or 0
        if active & IDLE or _value(row, "pstate") == "P8":
            active &= ~SOFTWARE_THERMAL
        if reasons := dict.fromkeys(text for bit, text in REASONS.items() if active & bit):
            yield throttled(gpu, " and ".join(reasons))

    def _nvlinks(self, gpu: Gpu, row: Row) -> Iterator[Finding]:
        """Bridges use only some of a card's links, or none. So a card is compared with its like."""
        up = self._links.get(gpu.index)
        most = max(self._links.get(one.index, 0) for one in self._gpus if one.name == gpu.name)
        switched = self._has_switches or _value(row, "fabric.state") == "Completed"
        if _value(row, "mig.mode.current") == "Enabled":  # which turns its links off
            return
        if up is not None and (up < most if up else switched):
            like = f", where its like has {most}" if most else ""
            cause = f"{gpu} has {up} NVLinks up{like}, so collectives will be slow."
            yield Finding("nvlink-down", cause, _reset(gpu), WARNING)
