"""A pipeline node's devices. Level Zero is stood in for by a library with its interface."""

import pytest

from .support import GIB, codes, compile_library, smi_row, told

LEVEL_ZERO = """
#include <stdint.h>
#include <string.h>
typedef struct { int stype; void *next; uint32_t type, vendor, id, flags, subdevice, clock; uint64_t most;
    uint32_t geometry[7]; uint64_t timer; uint32_t bits[2]; uint8_t uuid[16]; char name[256]; } Device;
typedef struct { int stype; void *next; uint32_t flags, clock, width; uint64_t size; char name[256]; } Memory;
static int cards[2] = {0, 1};
int zeInit(int flags) { return 0; }
int zeDriverGet(uint32_t *count, void **out) { *count = 1; if (out) *out = cards; return 0; }
int zeDeviceGet(int *driver, uint32_t *count, int **out) {
    *count = 2; if (out) { out[0] = driver; out[1] = driver + 1; } return 0; }
int zeDeviceGetProperties(int *card, Device *out) {
    out->id = 0xe20b; out->flags = *card; out->uuid[0] = *card; strcpy(out->name, "Arc");
    return out->stype != 3; }
int zeDeviceGetMemoryProperties(int *card, uint32_t *count, Memory *out) {
    *count = 1; if (out) out->size = 12ull << 30; return out && out->stype != 7; }
"""


def test_intel_gpus_are_those_that_level_zero_lists(machine, monkeypatch):
    loader = machine.root / "libze_loader.so.1"
    monkeypatch.setattr("flodl_modules.module_utils.system.gpus.intel.LOADER", str(loader))
    assert "oneapi" in told(machine.probe_nodes("oneapi"), "gpu-missing")
    machine.card_on_bus("0x8086")
    assert codes(machine.probe_nodes("oneapi")) == ["intel-driver-missing"]
    assert machine.probe_nodes("cpu", any_device=True)["ready"]

    compile_library(loader, LEVEL_ZERO)
    report = machine.probe_nodes("oneapi", "oneapi")

    assert report["ready"]
    assert [(gpu["name"], gpu["arch"], gpu["vram_mb"], gpu["unified"]) for gpu in report["gpus"]] == [
        ("Arc", "0xe20b", 12288, False),
        ("Arc", "0xe20b", 12288, True),
    ]


@pytest.mark.parametrize(
    ("device", "code", "words"),
    [
        ("ane", "device-unsupported", "cannot drive ane"),
        ("cuda+vulkan", "device-unsupported", "both cuda and vulkan"),
        ("cpu+cuda", "device-unsupported", "Use cuda+cpu"),
        ("cuda+rocm", "device-unsupported", "both cuda and rocm"),
        ("metal+cpu", "gpu-missing", "Device metal"),
    ],
)
def test_a_device_that_cannot_be_used_is_red_and_named(machine, device, code, words):
    machine.nvidia(smi_row())
    report = machine.probe(training=False, node_devices={"h:9100": device.split("+")})
    assert not report["ready"] and words in told(report, code)


def test_a_card_that_no_torch_drives_is_red_before_any_download(machine):
    machine.nvidia(smi_row(cap="3.7"))
    assert "sm_37" in told(machine.probe_nodes("cuda"), "no-torch-build")


def test_memory_pools_are_named_for_the_boot_and_the_cgroup(machine):
    machine.write("proc/sys/kernel/random/boot_id", "b00t\n")
    machine.write("proc/self/cgroup", "0::/box\n")
    limit = machine.write("sys/fs/cgroup/box/memory.max", f"{4 * GIB}\n")

    pools = machine.probe_nodes("cpu")["memory_pools"]

    assert [(pool["id"], pool["total"]) for pool in pools] == [
        (f"b00t/ram-{32 * GIB}", 32 * GIB),
        (f"b00t/cgroup-{limit.parent.stat().st_ino}", 4 * GIB),
    ]
