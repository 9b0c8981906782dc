"""floDl's libtorch variants, and the rules by which a build's kernels run on a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Sequence

from .gpus.gpu import Gpu

# The oldest Linux driver for each major version of CUDA, and the driver that each toolkit came with.
DRIVER_FLOORS = {11: "450.80.02", 12: "525.60.13", 13: "580"}
TOOLKIT_DRIVERS = {
    "11.8": "520", "12.0": "525", "12.1": "530", "12.2": "535", "12.3": "545", "12.4": "550", "12.5": "555",
    "12.6": "560", "12.8": "570", "12.9": "575", "13.0": "580", "13.1": "590",
}  # fmt: skip

# RDNA 2 chips share one instruction set. No other override is safe enough to suggest.
GFX_OVERRIDES = {f"gfx103{step}": "10.3.0" for step in "123456"}

ROCM_ARCHS = (
    "gfx900 gfx906 gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 "
    "gfx1150 gfx1151 gfx1200 gfx1201"
)


@dataclass(frozen=True)
class Variant:
    name: str
    folder: str
    aliases: tuple[str, ...] = ()
    cuda: str | None = None
    archs: str = "cpu"
    arm_archs: str | None = None
    glibc: str = "2.29"

    def archs_on(self, machine: str) -> str:
        return self.arm_archs if machine == "aarch64" and self.arm_archs else self.archs


# libtorch 2.10, best first for each vendor.
VARIANTS = (
    Variant("cu128", "cu128", ("12.8",), "12.8", "7.0 7.5 8.0 8.6 9.0 10.0 12.0", "8.0 9.0 10.0 12.0"),
    Variant("cu126", "cu126", ("12.6",), "12.6", "5.0 6.0 7.0 7.5 8.0 8.6 9.0", "8.0 9.0"),
    Variant("rocm7.0", "rocm70", ("7.0",), archs=ROCM_ARCHS, glibc="2.35"),
    Variant("rocm7.1", "rocm71", ("7.1",), archs=ROCM_ARCHS, glibc="2.35"),
    Variant("cpu", "cpu"),
)


def variant_named(name: str) -> Variant | None:
    return next((one for one in VARIANTS if name in (one.name, one.folder, *one.aliases)), None)


def vendor_of(folder: str) -> str | None:
    """floDl reads the vendor from the folder's name: cpu, nvidia, amd, or None where it does not tell."""
    patterns = {"cpu": r"cpu($|-)", "nvidia": r"(cu|sm)\d", "amd": r"(rocm|gfx)\d"}
    return next((vendor for vendor, pattern in patterns.items() if re.match(pattern, folder)), None)


def version_of(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"[0-9]{1,9}", text))


def driver_needed(cuda: str, *, ptx: bool = False) -> str | None:
    """Compiling PTX takes a driver as new as the toolkit; finished kernels only the major's floor."""
    floor = DRIVER_FLOORS.get((*version_of(cuda), 0)[0])
    return TOOLKIT_DRIVERS.get(".".join(cuda.split(".")[:2]), floor) if ptx else floor


def driver_suffices(driver: str, cuda: str, *, ptx: bool = False) -> bool:
    return version_of(driver) >= version_of(driver_needed(cuda, ptx=ptx) or "")


def coverage(archs: str, gpu: Gpu) -> str | None:
    """How a build with these archs runs on the GPU: "native", "ptx", or None where it does not."""
    tokens = [token for token in re.split(r"[\s,;]+", archs.lower()) if token]
    if gpu.vendor != "nvidia":
        return (
            "native" if (gpu.runs_as or gpu.arch) in (token.partition(":")[0] for token in tokens) else None
        )
    have, way = divmod(int(gpu.arch[3:]), 10), None
    for token in tokens:
        entry = re.fullmatch(r"(sm_?|compute_)?([0-9]{1,2})\.?([0-9])([af]?)(\+ptx)?", token)
        if not entry:
            continue
        built, suffix = (int(entry[2]), int(entry[3])), entry[4]
        in_family = have == built if suffix == "a" else have[0] == built[0] and have >= built
        if in_family and entry[1] != "compute_":
            return "native"
        if (entry[5] or entry[1] == "compute_") and (in_family if suffix else have >= built):
            way = "ptx"
    return way


def covering(gpus: Sequence[Gpu], machine: str) -> Variant | None:
    """The best download that runs on all these GPUs."""
    return next((one for one in VARIANTS if all(coverage(one.archs_on(machine), gpu) for gpu in gpus)), None)
