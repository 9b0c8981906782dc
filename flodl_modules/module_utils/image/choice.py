"""Which of an image's variants suits the machine that it has booted on."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from ..base.findings import Refusal, refuse
from ..base.looks import listed
from ..libtorch.judge import Judge, find_gpus
from ..libtorch.store import Store, precompiled
from ..system.gpus.devices import DEVICE_VENDORS
from ..system.gpus.gpu import Gpu
from ..system.torch_builds import BUILDS, drives
from ..system.variants import VARIANTS, Variant, vendor_of
from .record import AS_IT_IS, Image

PATIENCE = 60.0


@dataclass(frozen=True)
class Choice:
    variant: str
    why: str
    device: str = "cpu"  # of a pipeline's stage


def choose(image: Image) -> Choice:
    """A libtorch is activated too. Call it as the service's user."""
    baked = list(image.variants)
    if baked == [AS_IT_IS]:
        return Choice(AS_IT_IS, "the recipe asks for no libtorch")
    if image.workload != "flodl" and baked == ["cpu"]:
        return Choice("cpu", "it is the only torch build baked")
    judge = Judge(find_gpus(image.devices, {}, PATIENCE), {}, PATIENCE, from_wheel=True)
    why = f"this machine offers {listed(judge.offered) or 'no GPU'}"
    if image.workload == "flodl":
        return Choice(_activate(image, judge), why)
    # A stage takes the first GPU. As in a plan, the graphics inside a processor do not count.
    gpus = judge.offered if image.workload == "torch" else [one for one in judge.offered if not one.unified]
    cards = [gpu for gpu in gpus if gpu.vendor == "nvidia"] or gpus
    devices = (device for device, vendor in DEVICE_VENDORS.items() if cards and vendor == cards[0].vendor)
    return Choice(torch_build(baked, cards), why, next(devices, "cpu"))


def _activate(image: Image, judge: Judge) -> str:
    variant = libtorch_variant(list(image.variants), judge)
    if variant:
        store = Store.under(Path(image.flodl_home), os.environ)
        judge.examine(precompiled(variant), store.folder / precompiled(variant))
        if store.active() != precompiled(variant):
            store.activate(precompiled(variant))
    if not variant or not judge.offered:  # a driver may yet load, so the choice is not final
        cause = "This machine offers no NVIDIA or AMD GPU, and floDl needs one."
        raise refuse("gpu-missing", cause, "Boot the image on a machine with one, and bake its driver in.")
    return variant.name


def libtorch_variant(baked: Sequence[str], judge: Judge) -> Variant | None:
    """`auto` among those baked. A GPU that none covers is refused, unless the image is for CPUs alone."""
    cards = [gpu for gpu in judge.offered if gpu.vendor == "nvidia"] or judge.offered
    vendor = cards[0].vendor if cards and list(baked) != ["cpu"] else "cpu"
    objections = []
    for variant in (one for one in VARIANTS if one.name in baked and vendor_of(one.folder) == vendor):
        against = judge.objections(variant)
        if not against:
            return variant
        objections.append(against[0].cause)
    if not cards:
        return None
    raise _none_fits("libtorch", baked, cards, objections)


def torch_build(baked: Sequence[str], cards: Sequence[Gpu]) -> str:
    """Any build runs on a CPU."""
    for name, build in BUILDS.items():
        if name in baked and all(drives(build, gpu.to_json()) for gpu in cards):
            return name
    raise _none_fits("torch", baked, cards, [])


def _none_fits(what: str, baked: Sequence[str], cards: Sequence[Gpu], reasons: Sequence[str]) -> Refusal:
    cause = " ".join([f"The image has {what} {listed(baked)}, and none suits {listed(cards)}.", *reasons])
    fix = "Add one that does to deploy.image.variants, or a newer driver to the image, and bake it again."
    return refuse("no-baked-variant", cause, fix)
