"""A card's bandwidth, and what a process holds of its memory."""

import pytest

from flodl_modules.module_utils.agent import activity
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.system.gpus.memory import held_by

from .smi import H100
from .support import GIB, compile_library, smi_row

NVML = """
#include <string.h>
static int started;
int nvmlInit_v2(void) { started = 1; return 0; }
int nvmlShutdown(void) { started = 0; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **card) {
    *card = (void *)(strcmp(uuid, "GPU-0") ? 1L << 41 : 1L << 40);
    return started ? 0 : 1;
}
int nvmlDeviceGetMaxClockInfo(void *card, int kind, unsigned *mhz) {
    *mhz = kind == 2 ? 2619 : 1980;
    return 0;
}
int nvmlDeviceGetMemoryBusWidth(void *card, unsigned *bits) {
    *bits = 5120;
    return card == (void *)(1L << 40) ? 0 : 3;
}
"""


def speeds(report):
    return [gpu.get("memory_gbps") for gpu in report["gpus"]]


def test_an_nvidia_cards_bandwidth_is_read_where_the_plan_needs_it_and_the_driver_tells(machine):
    machine.nvidia(smi_row(0, uuid="GPU-0"), smi_row(1, uuid="GPU-1"))
    library = compile_library(machine.root / "usr/lib/wsl/lib/libnvidia-ml.so.1", NVML)
    assert speeds(machine.probe_nodes("cuda", measure_copy=True)) == [3352, None]
    assert speeds(machine.probe_nodes("cuda")) == [None, None]
    library.write_text("damaged")
    assert speeds(machine.probe_nodes("cuda", measure_copy=True)) == [None, None]


def test_an_amd_cards_bandwidth_follows_from_its_clock_bus_and_kind_of_memory(machine):
    cards = [(90402, 8192, 1300), (90010, 4096, 1600), (110000, 384, 1249), (110000, 0, 0)]
    for number, (version, bits, mhz) in enumerate(cards):
        machine.kfd_node(number, version)
        bank = f"heap_type 1\nsize_in_bytes {24 * GIB}\nwidth {bits}\nmem_clk_max {mhz}\n"
        machine.write(f"sys/class/kfd/kfd/topology/nodes/{number}/mem_banks/0/properties", bank)
    assert speeds(machine.probe_nodes("rocm")) == [5325, 1638, 959, None]


def test_only_the_named_processes_memory_is_counted(machine, monkeypatch):
    monkeypatch.setenv("PATH", machine.env["PATH"])
    machine.nvidia("7, GPU-a, 1024", "7, GPU-b, 2048", "8, GPU-a, 512", "9, GPU-a, [N/A]")
    machine.kfd_node(1, 90402, more="unique_id 255")
    machine.write("sys/class/kfd/kfd/topology/nodes/1/gpu_id", "51545\n")
    machine.write("sys/class/kfd/kfd/proc/10/vram_51545", "4096\n")

    assert held_by([7, 9, 10], machine.root) == {
        "7": {"GPU-a": GIB, "GPU-b": 2 * GIB},
        "10": {"GPU-00000000000000ff": 4096},
    }


def test_any_program_on_a_card_counts_as_a_job_and_a_driver_that_hangs_is_refused(machine, monkeypatch):
    monkeypatch.setenv("PATH", machine.env["PATH"])
    machine.cards(H100)
    assert activity.gpu_program() is None

    machine.cards(H100 | {"processes": {7: "[N/A]", "[Insufficient Permissions]": 10}})
    assert activity.gpu_program() == "a program on a GPU (pid 7, hidden)"

    machine.tool("nvidia-smi", "sleep 3600")
    monkeypatch.setattr(activity, "SMI_WAIT", 0.1)
    with pytest.raises(Refusal, match="gave no answer"):
        activity.gpu_program()
