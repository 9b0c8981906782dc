import json
import platform

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.system.gpus.detection import spoofed
from flodl_modules.module_utils.system.gpus.nvidia import parse_rows

from .smi import H100, smi_script
from .support import CU128, GIB, codes, offered, smi_row, told

pytestmark = pytest.mark.slow
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"
SMALL = smi_row(0, "NVIDIA GeForce RTX 2060", "7.5", 6144, uuid="GPU-aaaa1111-0000")
LARGE = smi_row(1, "NVIDIA GeForce RTX 4090", "8.9", 24564, uuid="GPU-aaaa2222-0000")


def test_a_gpu_has_flodls_fields_and_needs_no_device_node(machine):
    machine.nvidia(smi_row(uuid="GPU-1"))
    machine.libtorch("cu128", CU128, "12.8")

    report = machine.probe()

    assert report["gpus"] == [
        {
            "index": 0,
            "name": "NVIDIA L4",
            "vendor": "nvidia",
            "arch": "sm_89",
            "sm": "sm_89",
            "vram_mb": 23034,
        }
        | {"uuid": "GPU-1", "driver": "570.86.15", "free_mb": 22000}
        | {"unified": False, "offered": True, "runs_as": None, "machine": platform.machine()}
    ]
    assert (report["ready"], report["issues"], report["warnings"]) == (True, [], [])


def test_f1_a_driver_mismatch_is_quoted_and_never_taken_for_no_gpu(machine):
    machine.nvidia(MISMATCH, status=18)

    report = machine.probe_nodes("cuda")

    assert codes(report) == ["nvidia-smi-failed"]
    assert MISMATCH in report["issues"][0]
    assert "Reboot" in report["issues"][0]


def test_a_broken_driver_only_warns_where_all_nodes_are_cpu_unless_strict(machine):
    machine.nvidia(MISMATCH, status=18)

    report = machine.probe_nodes("cpu")

    assert report["ready"]
    assert codes(report, "warning") == ["nvidia-smi-failed"]
    assert codes(machine.probe_nodes("cpu", strict=True)) == ["nvidia-smi-failed"]


def test_f2_a_hung_nvidia_smi_is_given_up_and_the_rest_is_reported(machine):
    machine.tool("nvidia-smi", "trap '' TERM INT HUP; sleep 3600")

    report = machine.probe_nodes("cuda", timeout=2)

    assert codes(report) == ["gpu-driver-hung"]
    assert "driver" in report["issues"][0]
    assert report["memory"]["total"] == 32 * GIB


def test_f2_an_nvidia_smi_that_takes_five_seconds_passes(machine):
    machine.tool("nvidia-smi", f'case "$1" in *compute_cap*) sleep 5;; esac\n{smi_script(H100)}')

    assert machine.probe_nodes("cuda")["ready"]


@pytest.mark.parametrize(
    "row", ["0, NVIDIA GB10, 12.1, [N/A], 580.126.09", "0, Orin (nvgpu), 8.7, [N/A], 540.4.0, 3f1e-77, [N/A]"]
)
def test_f3_unified_memory_is_the_hosts_ram_within_its_share(machine, row):
    machine.ram(128 * GIB, available=100 * GIB)
    machine.nvidia(row)

    (whole,) = machine.probe_nodes("cuda")["gpus"]
    (shared,) = machine.probe_nodes("cuda", gpu_ram_share=0.25)["gpus"]

    assert (whole["unified"], whole["vram_mb"], whole["free_mb"]) == (True, 128 * 1024, 100 * 1024)
    assert shared["free_mb"] == 32 * 1024


def test_f4_a_driverless_nvidia_smi_is_a_fault_only_with_a_card_on_the_bus(machine):
    machine.nvidia("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", status=9)
    assert codes(machine.probe_nodes("cpu", strict=True)) == []
    assert codes(machine.probe_nodes("cuda")) == ["gpu-missing"]

    machine.card_on_bus("0x10de")
    assert codes(machine.probe_nodes("cuda")) == ["nvidia-smi-failed"]


def test_a_card_without_nvidia_smi_is_a_driver_fault(machine):
    machine.card_on_bus("0x10de")

    assert "0000:01:00.0" in told(machine.probe_nodes("cuda"), "nvidia-smi-missing")


@pytest.mark.parametrize(
    ("mask", "indices"),
    [
        ("GPU-aaaa1111", [0]),
        ("GPU-aaaa2222-0000", [1]),
        ("GPU-aaaa", []),
        ("1", [1]),
        (" 1, 0", [0, 1]),
        ("1,7,0", [1]),
        ("0,-1,1", [0]),
        ("1gpu", [1]),
        ("0,0", []),
        ("", []),
        ("-1", []),
        ("all", []),
    ],
)
def test_f5_a_mask_is_read_as_the_driver_reads_it(machine, mask, indices):
    machine.nvidia(SMALL, LARGE)

    report = machine.probe_nodes("cuda", env={"CUDA_VISIBLE_DEVICES": mask})

    assert len(report["gpus"]) == 2
    assert offered(report) == indices
    assert report["ready"] == bool(indices)


def test_a_mig_mask_is_refused_by_name(machine):
    machine.nvidia(LARGE)

    assert codes(machine.probe_nodes("cuda", env={"CUDA_VISIBLE_DEVICES": "MIG-1b2c"})) == ["gpu-mig"]


def test_f6_devices_count_as_nvidia_smi_does_and_give_a_uuid(machine):
    machine.nvidia(SMALL, LARGE)

    (gpu,) = [gpu for gpu in machine.probe_nodes("cuda", devices=[1])["gpus"] if gpu["offered"]]

    assert (gpu["vram_mb"], gpu["uuid"]) == (24564, "GPU-aaaa2222-0000")
    assert codes(machine.probe_nodes("cuda", devices=[1, 2])) == ["gpu-index-missing"]


def test_f6_a_numeric_mask_over_unlike_gpus_warns_until_the_order_is_fixed(machine):
    machine.nvidia(SMALL, LARGE)
    mask = {"CUDA_VISIBLE_DEVICES": "1"}

    assert codes(machine.probe_nodes("cuda", env=mask), "warning") == ["gpu-order-ambiguous"]
    assert not machine.probe_nodes("cuda", env=mask | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})["warnings"]


def test_f9_a_driver_too_old_to_know_compute_cap_is_named_with_the_version_needed(machine):
    refusal = """echo 'Field "compute_cap" is not a valid field to query.'; exit 2"""
    machine.tool("nvidia-smi", f'case "$1" in *compute_cap*) {refusal};; *) echo 470.86;; esac')

    text = told(machine.probe(libtorch_wanted="cu126"), "driver-too-old")

    assert "470.86" in text
    assert "525.60.13" in text


@pytest.mark.parametrize(
    "rows", [[""], ["Segmentation fault"], [smi_row(), "1, [GPU is lost]"], [smi_row()] * 2]
)
def test_strange_output_is_a_finding_and_never_no_gpu(machine, rows):
    machine.nvidia(*rows)

    assert codes(machine.probe_nodes("cuda")) == ["gpu-unparsable"]


def test_each_cuda_node_needs_a_gpu_of_its_own_and_of_that_vendor(machine):
    machine.nvidia(smi_row())

    assert machine.probe_nodes("cuda", "cpu")["ready"]
    assert codes(machine.probe_nodes("cuda", "cuda")) == ["gpu-missing"]
    assert codes(machine.probe_nodes("rocm")) == ["gpu-missing"]


@given(st.text())
def test_any_output_gives_gpus_or_a_finding(text):
    found = parse_rows(text)

    assert found.gpus or found.faults


@given(st.from_regex(r"[A-Za-z][A-Za-z0-9 ,()-]{0,40}[A-Z]", fullmatch=True), st.integers(1, 10**6))
def test_a_name_may_hold_commas(name, total):
    (gpu,) = parse_rows(smi_row(name=name, total=total) + "\r\n").gpus

    assert (gpu.name, gpu.vram_mb) == (name, total)


def test_the_testing_variable_replaces_detection_and_masks_still_apply(machine):
    machine.nvidia(MISMATCH, status=18)
    spoof = json.dumps([{"arch": "8.6", "vram_mb": 8192, "name": None}, {"sm": "sm120", "vendor": "cuda"}])

    report = machine.probe_nodes("cuda", env={"FLODL_TESTING_GPU_JSON": spoof, "CUDA_VISIBLE_DEVICES": "1"})

    assert [gpu["name"] for gpu in report["gpus"]] == ["NVIDIA spoofed sm_86", "NVIDIA spoofed sm_120"]
    assert (offered(report), report["ready"]) == ([1], True)


@pytest.mark.parametrize(("kind", "ready"), [("tool_failed", False), ("mask_applied", True)])
def test_a_spoofed_note_is_an_error_unless_it_tells_of_a_mask(machine, kind, ready):
    spoof = json.dumps({"gpus": [{"arch": "sm_86"}], "notes": [{"message": "told", "kind": kind}]})

    assert machine.probe_nodes("cuda", env={"FLODL_TESTING_GPU_JSON": spoof})["ready"] == ready


@pytest.mark.parametrize(
    "spoof", ["[", "[{}]", '[{"arch": "gfx942"}]', '[{"arch": "8.6", "ram": 1}]', "[" * 9000]
)
def test_a_malformed_testing_variable_is_an_error(machine, spoof):
    assert codes(machine.probe_nodes("cpu", env={"FLODL_TESTING_GPU_JSON": spoof})) == ["gpu-spoof-invalid"]


KEYS = st.sampled_from(["gpus", "notes", "arch", "vendor", "index", "vram_mb", "message", "kind"])
LEAVES = st.none() | st.booleans() | st.integers() | st.sampled_from(["sm_86", "gfx90a", "amd", ""])


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8))
def test_any_json_in_the_testing_variable_is_read_or_refused(value):
    try:
        assert set(spoofed(json.dumps(value))) == {"nvidia", "amd"}
    except Refusal as refusal:
        assert refusal.findings[0].code == "gpu-spoof-invalid"
