"""The health of AMD cards, from sysfs and the kernel's log. AMD's own tools read the same files."""

from __future__ import annotations

import re
import struct
from functools import cached_property
from pathlib import Path
from typing import Iterator, Sequence

from ...base.findings import WARNING, Finding
from ...base.looks import entries, listed, numbers, quoted, read
from ..gpus.amd import AMD
from ..gpus.gpu import MIB, Gpu
from .holders import judge_holders
from .kernel_log import Entry
from .slow import narrow_link, throttled

REBOOT = "Reboot the host. If this comes back, replace the card."
_FAILED = re.compile(r"GPU reset\(\d+\) failed|GPU Recovery Failed|device lost from bus")
_RECOVERED = re.compile(r"GPU reset\(\d+\) succeeded|Initialized amdgpu")
_THROTTLED = re.compile(r"expect performance decrease\. (.*?)\.?$")  # at most once a minute while it lasts
RECENT, STARTING = 600.0, 60.0  # seconds. Some well cards report throttling as their driver starts.
MANY_XGMI_ERRORS = 100  # corrected ones. A sound link has a few.
XGMI_STATUS = struct.Struct("<264x8H")  # in gpu_metrics: for each link 1 if it is up, 0 if down
WITH_XGMI_STATUS = (b"\x01\x07", b"\x01\x08")  # the versions of that file


def _number(file: Path) -> int:
    text = read(file).strip()
    return int(text) if text.isdecimal() else 0


def _xgmi_links(device: Path) -> int:
    """How many are up. 0 where the driver does not tell, as in a guest."""
    try:
        table = (device / "gpu_metrics").read_bytes()
    except OSError:
        return 0
    known = table[2:4] in WITH_XGMI_STATUS and len(table) >= XGMI_STATUS.size
    return XGMI_STATUS.unpack_from(table).count(1) if known else 0


def _lanes(gpu: Gpu, device: Path) -> Iterator[Finding]:
    """The card has PCIe bridges of its own, and only the outermost shows the link to the slot."""
    own = [device, *(one for one in list(device.parents)[:2] if read(one / "vendor").strip() == "0x1002")]
    width, most = (_number(own[-1] / f"{kind}_link_width") for kind in ("current", "max"))
    levels = set(map(int, re.findall(r"GT/s, x([0-9]+)", read(device / "pp_dpm_pcie"))))
    if len(levels) > 1 and width == min(levels):  # an idle Radeon gives up lanes to save power
        width = max(levels)
    if 0 < width < most <= 32:  # 63 and 255 mean unknown
        yield narrow_link(gpu, width, most)


class AmdHealth:
    def __init__(self, root: Path, log: Sequence[Entry]) -> None:
        self._root, self._log = root, log
        self._errors: dict[Path, dict[str, dict[str, int]]] = {}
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
        found = list(self._memory(gpu, device, lines))
        outcomes = [line for line in lines if _FAILED.search(line) or _RECOVERED.search(line)]
        if outcomes and _FAILED.search(outcomes[-1]):
            cause = f"{gpu} has failed, and its driver could not recover it: {quoted(outcomes[-1])}"
            found.append(Finding("gpu-needs-recovery", cause, REBOOT))
        return found

    def slowdowns(self, gpu: Gpu, cluster: str) -> list[Finding]:
        """What slows a job on the card, or competes with it."""
        if gpu.index >= len(self._nodes) or gpu.unified:
            return []
        node, device = self._nodes[gpu.index]
        file = f"vram_{_number(node / 'gpu_id')}"
        users = [one for one in entries(self._root / "sys/class/kfd/kfd/proc") if one.name.isdecimal()]
        held = {int(one.name): size for one in users if (size := _number(one / file) // MIB)}
        found = judge_holders(self._root, cluster, gpu, held)
        return [*found, *_lanes(gpu, device), *self._slowdowns(gpu, device), *self._xgmi(gpu, device)]

    def _slowdowns(self, gpu: Gpu, device: Path) -> Iterator[Finding]:
        """The bits for this in gpu_metrics are no guide: well Radeons set them while idle."""
        sensors = [file for monitor in entries(device / "hwmon") for file in entries(monitor, "temp")]
        limits = [file for file in sensors if file.name.endswith("_crit")]
        own = [entry for entry in self._log if device.name in entry.text]
        now = float(read(self._root / "proc/uptime").partition(" ")[0] or 0)
        since = max([now - RECENT, *(one.at + STARTING for one in own if "Initialized amdgpu" in one.text)])
        reports = [said[1] for one in own if one.at > since and (said := _THROTTLED.search(one.text))]
        if any(0 < _number(one) <= _number(one.with_name(one.name[:-4] + "input")) for one in limits):
            yield throttled(gpu, "heat")
        elif reports:
            yield throttled(gpu, f"its limit {quoted(reports[-1])}, as its driver has just logged")

    @cached_property
    def _links(self) -> dict[Path, tuple[str, int]]:
        """Each device's model, and how many of its XGMI links are up."""
        return {device: (read(device / "device"), _xgmi_links(device)) for _, device in self._nodes}

    def _xgmi(self, gpu: Gpu, device: Path) -> Iterator[Finding]:
        """Boards leave some links unused, so a card is compared with its like.

        The file xgmi_error is not read, because that would clear it.
        """
        model, up = self._links[device]
        most = max(theirs for other, theirs in self._links.values() if other == model)
        if 0 < up < most:
            cause = f"{gpu} has {up} XGMI links up, where its like has {most}, so collectives will be slow."
            yield Finding("xgmi-down", cause, REBOOT, WARNING)
        if (count := self._counts(device).get("xgmi_wafl", {}).get("ce", 0)) >= MANY_XGMI_ERRORS:
            cause = f"{gpu} has had {count} corrected errors on its XGMI links since its driver was loaded."
            yield Finding("xgmi-errors", cause, REBOOT, WARNING)

    def _counts(self, device: Path) -> dict[str, dict[str, int]]:
        """The errors of each block: `ue` are uncorrected, and `ce` corrected. Each read asks the hardware."""
        if device not in self._errors:
            self._errors[device] = {
                file.name.replace("_err_count", "").replace("aca_", ""): counts
                for file in entries(device / "ras")
                if file.name.endswith("_err_count") or file.name.startswith("aca_")
                if any((counts := numbers(read(file))).values())
            }
        return self._errors[device]

    def _memory(self, gpu: Gpu, device: Path, lines: Sequence[str]) -> Iterator[Finding]:
        if counts := {block: one["ue"] for block, one in self._counts(device).items() if one.get("ue")}:
            where = listed(f"{count} in {block}" for block, count in counts.items())
            cause = f"{gpu} has had uncorrected errors since its driver was loaded: {where}."
            yield Finding("gpu-ecc-errors", cause, REBOOT)
        bad = read(device / "ras/gpu_vram_bad_pages")
        pages = {line.rpartition(":")[2].strip() for line in bad.splitlines()}
        if any(re.search("Saved bad pages.* reaches threshold", line) for line in lines):
            cause = f"{gpu} has more bad pages of memory than its driver allows."
            yield Finding("gpu-remap-failed", cause, "Replace the card.")
        elif pages & {"P", "F"}:  # pending, or in use when the driver tried to reserve it
            cause = f"{gpu} has bad memory that stays in use until its driver is loaded again."
            yield Finding("gpu-remap-pending", cause, REBOOT)
