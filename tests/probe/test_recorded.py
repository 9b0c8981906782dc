"""Every health check, on what real machines have printed.

A case in recorded/ gives `sick`, the findings that it must get, or `well`, the checks whose input it holds in
a sound state. `source` says where that was published, and `printed_by` by which tool. If that is not the call
that the probe makes, the values are real and their layout is the stand-in's.
A case with no source is made up.
"""

import os
import re
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from .support import GIB, REPOSITORY
from .test_health import kernel_log, port, train, verdict

CHECKS = REPOSITORY / "flodl_modules/module_utils/system/health"
# The files that judge each vendor's cards. Those of the interconnect are tried with NVIDIA's.
JUDGES = {"nvidia": ("nvidia", "holders", "slow", "interconnect"), "amd": ("amd", "holders", "slow")}
XGMI_STATES = {"U": 1, "D": 0, "X": 0xFFFF}


class TextLoader(yaml.SafeLoader):
    """Keeps `No`, `0x01` and `9.0` as they were printed."""

    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012


CASES = [
    {"vendor": vendor, **case}
    for vendor in JUDGES
    for case in yaml.load((Path(__file__).parent / f"recorded/{vendor}.yml").read_text(), TextLoader)
]


def codes_in(*files):
    found = (re.findall(r'Finding\(\s*"([a-z-]+)"', (CHECKS / f"{name}.py").read_text()) for name in files)
    return {code for codes in found for code in codes} - {"health-unchecked"}


def give_switch(machine, rows):
    """Above the first card. `rows` has the bytes of its configuration, by their offset."""
    chain = "0000:00:01.0/0000:05:00.0/0000:06:08.0/0000:07:00.0"
    card = machine.write(f"sys/devices/pci0000:00/{chain}/vendor", "0x10de\n").parent
    (card / "class").write_text("0x030200\n")
    (machine.root / "sys/bus/pci/devices").mkdir(parents=True)
    (machine.root / "sys/bus/pci/devices" / card.name).symlink_to(card)
    config = bytearray(4096)
    for offset, row in rows.items():
        config[int(offset, 16) : int(offset, 16) + len(row.split())] = bytes.fromhex(row)
    (card.parent / "config").write_bytes(config)


def give_amd_card(machine, number, address, files):
    machine.kfd_node(number, 90402, size=64 * GIB, more=f"drm_render_minor {128 + number}")
    machine.write(f"sys/class/kfd/kfd/topology/nodes/{number}/gpu_id", f"{number}\n")
    device = f"sys/devices/pci0000:00/root{number}/upstream/downstream/{address}"
    for name, text in {**{f"{up}vendor": "0x1002" for up in ("", "../", "../../")}, **files}.items():
        machine.write(f"{device}/{name}", f"{text}\n")
    if "xgmi" in files:
        table = struct.pack("<HBB260x8H", 2208, 1, 7, *map(XGMI_STATES.get, files["xgmi"].split()))
        (machine.root / device / "gpu_metrics").write_bytes(table.ljust(2208, b"\xff"))
    link = machine.root / f"sys/class/drm/renderD{128 + number}/device"
    link.parent.mkdir(parents=True)
    link.symlink_to(machine.root / device)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_recorded_machine_gets_its_findings_and_no_other(machine, monkeypatch, case):
    kernel_log(machine, *case.get("log", "").splitlines())
    if "cards" in case:
        machine.cards(*({"links": [], **card} for card in case["cards"]))
    for number, (address, files) in enumerate(case.get("devices", {}).items(), 1):
        give_amd_card(machine, number, address, files)
    for name, text in case.get("files", {}).items():
        machine.write(name, f"{text}\n")
    for name, text in case.get("tools", {}).items():
        machine.tool(name, f"echo '{text}'")
    for name, facts in case.get("ports", {}).items():
        port(machine, name, *facts)
    if "switch" in case:
        give_switch(machine, case["switch"])
    if size := int(case.get("shm_mb", 0)):
        real, shm = os.statvfs, SimpleNamespace(f_frsize=1 << 20, f_blocks=size, f_bavail=size)
        monkeypatch.setattr(os, "statvfs", lambda path: shm if str(path).endswith("dev/shm") else real(path))

    found = verdict(train(machine, peers=["b"]))

    assert found == dict.fromkeys(case.get("notices", ()), "notice") | case.get("sick", {})


def test_every_finding_has_a_sick_and_a_well_case_and_the_manual_names_those_that_are_made_up():
    assert codes_in(*(file.stem for file in CHECKS.glob("*.py"))) == codes_in(*sum(JUDGES.values(), ()))
    page = (REPOSITORY / "docs/hardware.md").read_text()
    for vendor, judges in JUDGES.items():
        row = re.search(rf"^\| {vendor}[^|]*\|(.*)\|(.*)\|$", page, re.M | re.I)
        for kind, cell in zip(("sick", "well"), row.groups(), strict=True):
            cases = [case for case in CASES if case["vendor"] == vendor]
            tried = {code for case in cases for code in case.get(kind, ())}
            recorded = {code for case in cases if "source" in case for code in case.get(kind, ())}

            assert tried == codes_in(*judges), (vendor, kind)
            assert tried - recorded == set(re.findall(r"`([a-z-]+)`", cell)), (vendor, kind)
