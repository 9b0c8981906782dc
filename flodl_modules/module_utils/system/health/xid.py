"""The Xid events in the kernel's log after which NVIDIA's catalog asks for a reset or a reboot.

Every other Xid is a program's fault, or needs nothing done. So is 109 as a rule, whatever the catalog asks.
"""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

from .kernel_log import Entry

MEANINGS = {
    46: "the GPU stopped processing",
    48: "a double-bit ECC error",
    62: "a micro-controller halted",
    64: "a row could not be remapped",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    110: "a security fault",
    119: "its firmware did not answer",
    120: "its firmware failed",
    136: "an NVLink could not be trained",
    140: "an unrecovered ECC error",
    143: "it could not be initialised",
    **dict.fromkeys(range(144, 151), "a fatal NVLink error"),
    151: "a key could not be rotated",
    154: "the driver asked for a recovery",
    155: "an NVLink error",
    156: "a part of it was retired",
    158: "a fatal timeout",
}
IN_ECC_COUNTERS = (48, 64, 95)  # the card's own counters show these until it is reset
NEED_REBOOT = (79, 151)

_LOADED = "NVRM: loading NVIDIA"
# The first line of a longer message, which comes just before the one that says that the driver is loaded.
_OFF_THE_BUS = re.compile(r"NVRM: The NVIDIA GPU ([0-9a-fA-F:.]+)(?:$|\\x0a)", re.M)
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:.]+)[^)]*\): (\d{1,4}),(.*)", re.ASCII)


class Xid(NamedTuple):
    at: float
    code: int


def slot_of(address: str) -> str:
    """A PCI address without its function, which the log omits, and without the zeros that nvidia-smi adds."""
    return address.lower().partition(".")[0].lstrip("0")


def failed_starts(log: Sequence[Entry]) -> list[str]:
    """The PCI addresses of the cards that the driver could not start since it was last loaded."""
    *before, since = ["", *"\n".join(entry.text for entry in log).split(_LOADED)]
    failed = re.findall(r"NVRM: GPU ([0-9a-fA-F:.]+): RmInitAdapter failed", since)
    return list(dict.fromkeys([*_OFF_THE_BUS.findall(before[-1] + since), *failed]))


def fatal_xids(log: Sequence[Entry], address: str) -> list[Xid]:
    """One card's, oldest first, since the log last said that the driver was loaded or the card recovered."""
    found: list[Xid] = []
    for entry in log:
        if _LOADED in entry.text:
            found = []
        elif (event := _XID.search(entry.text)) and slot_of(event[1]) == slot_of(address):
            code, detail = int(event[2]), event[3]
            if code == 154 and "to 0x0 " in detail:
                found = []
            elif code in MEANINGS and (" Fatal " in detail or not 144 <= code <= 150):
                found.append(Xid(entry.at, code))
    return found
