"""FLODL_TESTING_GPU_JSON, which stands in for detection as it does in floDl."""

from __future__ import annotations

import json
import re
from typing import Any

from ...base.findings import ERROR, NOTICE, Finding, refuse
from .amd import INTEGRATED
from .gpu import VENDOR_NAMES, Detected, Gpu

VARIABLE = "FLODL_TESTING_GPU_JSON"
VENDORS = {"nvidia": "nvidia", "cuda": "nvidia", "amd": "amd", "rocm": "amd", "hip": "amd"}
NOTE_KINDS = ("hardware_unusable", "tool_failed", "unparsable", "mask_applied", "vendor_mismatch")
DEVICE_KEYS = {"arch": str, "sm": str, "vendor": str, "index": int, "name": str, "vram_mb": int}
NOTE_KEYS = {"message": str, "vendor": str, "kind": str}


def spoofed(text: str) -> dict[str, Detected]:
    """What the variable's value says of each vendor."""
    try:
        return _parse(json.loads(text))
    except (ValueError, RecursionError) as error:
        fix = 'Unset it, or give it a list such as [{"arch": "sm_86", "vram_mb": 24576}].'
        raise refuse("gpu-spoof-invalid", f"{VARIABLE} is not valid: {error}.", fix) from None


def _parse(value: Any) -> dict[str, Detected]:
    whole = _fields({"gpus": value} if isinstance(value, list) else value, {"gpus": list, "notes": list})
    found = {"nvidia": Detected(), "amd": Detected()}
    for position, entry in enumerate(whole.get("gpus", ())):
        device = _fields(entry, DEVICE_KEYS)
        vendor, index = _vendor(device), device.get("index", position)
        arch = _arch(device.get("arch", device.get("sm", "")), vendor)
        if any(gpu.index == index for gpu in found[vendor].gpus):
            raise ValueError(f"two GPUs have index {index}")
        name = device.get("name", f"{VENDOR_NAMES[vendor]} spoofed {arch}")
        found[vendor].gpus.append(
            Gpu(index, name, vendor, arch, device.get("vram_mb", 0), unified=arch in INTEGRATED)
        )
    for entry in whole.get("notes", ()):
        note = _fields(entry, NOTE_KEYS)
        kind = note.get("kind", NOTE_KINDS[0])
        if "message" not in note or kind not in NOTE_KINDS:
            raise ValueError(f"a note needs a message, and its kind is one of {', '.join(NOTE_KINDS)}")
        severity = NOTICE if kind == "mask_applied" else ERROR
        finding = Finding("gpu-spoof-note", f"{note['message']} ({kind})", f"Unset {VARIABLE}.", severity)
        found[_vendor(note)].faults.append(finding)
    return found


def _fields(entry: Any, types: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"expected an object, not {json.dumps(entry)[:60]}")
    for key, value in entry.items():
        if key not in types:
            raise ValueError(f"unknown key {key!r}")
        if value is not None and (type(value) is not types[key] or (types[key] is int and value < 0)):
            raise ValueError(f"{key} cannot be {json.dumps(value)[:60]}")
    return {key: value for key, value in entry.items() if value is not None}


def _vendor(entry: dict[str, Any]) -> str:
    name = entry.get("vendor", "nvidia").strip().lower()
    if name not in VENDORS:
        raise ValueError(f"unknown vendor {name!r}")
    return VENDORS[name]


def _arch(text: str, vendor: str) -> str:
    pattern = r"(?:sm_?)?([1-9]\d?)\.?(\d)" if vendor == "nvidia" else r"(gfx[0-9a-f]{3,4})(?::.*)?"
    match = re.fullmatch(pattern, text.strip().lower(), re.ASCII)
    if not match:
        raise ValueError(f"{text!r} is no arch of an {VENDOR_NAMES[vendor]} GPU")
    return f"sm_{match[1]}{match[2]}" if vendor == "nvidia" else match[1]
