"""The health of AMD cards, from sysfs and the kernel's log. AMD's own tools read the same files."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator, Sequence

from ...base.findings import Finding
from ...base.looks import entries, listed, numbers, quoted, read
from ..gpus.amd import AMD
from ..gpus.gpu import MIB, Gpu
from .holders import judge_holders
from .kernel_log import Entry
from .slow import narrow_link, throttled

REBOOT = "Reboot the host. If this comes back, replace the card."
_FAILED = re.compile(r"GPU reset\(\d+\) failed|GPU Recovery Failed|device lost from bus")
_RECOVERED = re.compile(r"GPU reset\(\d+\) succeeded|Initialized amdgpu")


def _number(file: Path) -> int:
    text = read(file).strip()
    return int(text) if text.isdecimal() else 0


class AmdHealth:
    def __init__(self, root: Path, log: Sequence[Entry]) -> None:
        self._root, self._log = root, log
        nodes = [one for one in entries(root / "sys/class/kfd/kfd/topology/nodes") if one.name.isdecimal()]
        self._nodes: list[tuple[Path, Path]] = []  # each GPU's KFD node and PCI device, by its index
        for node in sorted(nodes, key=lambda node: int(node.name)):
            facts = numbers(read(node / "properties"))
            if facts.get("vendor_id") == AMD and facts.get("simd_count") and facts.get("gfx_target_version"):
                device = root / f"sys/class/drm/renderD{facts.get('drm_render_minor')}/device"
                self._nodes.append((node, device.resolve()))

    def faults(self, gpu: Gpu) -> list[Finding]:
        """What makes the card unfit for any job."""
        if gpu.index >= len(self._nodes):
            return []
        device = self._nodes[gpu.index][1]
        lines = [entry.text for entry in self._log if device.name in entry.text]
        found = list(self._memory(gpu, device / "ras", lines))
        outcomes = [line for line in lines if _FAILED.search(line) or _RECOVERED.search(line)]
        if outcomes and _FAILED.search(outcomes[-1]):
            cause = f"{gpu} has failed, and its driver could not recover it: {quoted(outcomes[-1])}"
            found.append(Finding("gpu-needs-recovery", cause, REBOOT))
        return found

    def hindrances(self, gpu: Gpu, cluster: str) -> list[Finding]:
        """What slows a job on the card, or competes with it."""
        if gpu.index >= len(self._nodes) or gpu.unified:
            return []
        node, device = self._nodes[gpu.index]
        file = f"vram_{_number(node / 'gpu_id')}"
        users = [one for one in entries(self._root / "sys/class/kfd/kfd/proc") if one.name.isdecimal()]
        held = {int(one.name): size for one in users if (size := _number(one / file) // MIB)}
        found = judge_holders(self._root, cluster, gpu, held)
        # The card has PCIe bridges of its own, and only the outermost shows the link to the slot.
        own = [device, *(one for one in list(device.parents)[:2] if read(one / "vendor").strip() == "0x1002")]
        width, most = (_number(own[-1] / f"{kind}_link_width") for kind in ("current", "max"))
        if 0 < width < most <= 32:  # 63 and 255 mean unknown
            found.append(narrow_link(gpu, width, most))
        sensors = [file for monitor in entries(device / "hwmon") for file in entries(monitor, "temp")]
        limits = [file for file in sensors if file.name.endswith("_crit")]
        if any(0 < _number(one) <= _number(one.with_name(one.name[:-4] + "input")) for one in limits):
            found.append(throttled(gpu, "heat"))
        return found

    def _memory(self, gpu: Gpu, ras: Path, lines: Sequence[str]) -> Iterator[Finding]:
        counts = {
            file.name.replace("_err_count", "").replace("aca_", ""): count
            for file in entries(ras)
            if file.name.endswith("_err_count") or file.name.startswith("aca_")
            if (count := numbers(read(file)).get("ue"))
        }
        if counts:
            where = listed(f"{count} in {block}" for block, count in counts.items())
            cause = f"{gpu} has had uncorrected errors since its driver was loaded: {where}."
            yield Finding("gpu-ecc-errors", cause, REBOOT)
        pages = {line.rpartition(":")[2].strip() for line in read(ras / "gpu_vram_bad_pages").splitlines()}
        if any(re.search("Saved bad pages.* reaches threshold", line) for line in lines):
            cause = f"{gpu} has more bad pages of memory than its driver allows."
            yield Finding("gpu-remap-failed", cause, "Replace the card.")
        elif pages & {"P", "F"}:  # pending, or in use when the driver tried to reserve it
            cause = f"{gpu} has bad memory that stays in use until its driver is loaded again."
            yield Finding("gpu-remap-pending", cause, REBOOT)
