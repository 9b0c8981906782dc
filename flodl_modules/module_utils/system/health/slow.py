"""The warnings about a slow card that are the same for every vendor."""

from __future__ import annotations

from ...base.findings import WARNING, Finding
from ..gpus.gpu import Gpu


def narrow_link(gpu: Gpu, width: int, most: int) -> Finding:
    cause = f"{gpu} has {width} of its {most} PCIe lanes."
    fix = (
        f"Reboot. If it stays, reseat the card or replace its riser, unless its slot has only {width} lanes."
    )
    return Finding("pcie-narrow", cause, fix, WARNING)


def throttled(gpu: Gpu, reason: str) -> Finding:
    fix = "Check its cooling and its power supply. If they are in order, replace the card."
    return Finding("gpu-throttled", f"{gpu} is slowed by {reason}.", fix, WARNING)
