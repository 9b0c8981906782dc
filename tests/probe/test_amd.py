import pytest

from .support import GIB, ROCM, codes, offered, smi_row, told


def test_nodes_sort_as_numbers_and_versions_print_as_hex(machine):
    for number, version in {0: 0, 2: 90010, 10: 90402}.items():
        machine.kfd_node(number, version)

    gpus = machine.probe_nodes("rocm")["gpus"]

    assert [(gpu["index"], gpu["arch"], gpu["sm"]) for gpu in gpus] == [(0, "gfx90a", ""), (1, "gfx942", "")]
    assert (gpus[0]["name"], gpus[0]["vendor"], gpus[0]["vram_mb"]) == ("AMD GPU gfx90a", "amd", 24 * 1024)


def test_f10_the_card_is_offered_and_the_integrated_gpu_is_not(machine):
    for number, version in enumerate([0, 100306, 110000]):
        machine.kfd_node(number, version)
    machine.libtorch("rocm70", ROCM)

    report = machine.probe()

    assert (report["ready"], offered(report)) == (True, [1])
    assert "gfx1036) is integrated" in told(report, "gpu-integrated-skipped")
    assert offered(machine.probe(devices=[0])) == [0]


@pytest.mark.parametrize(("ram", "budget"), [(128 * 10**9, 112640), (64 * GIB, 65536)])
def test_f11_a_shared_pool_is_the_kfd_bank_capped_by_ram(machine, ram, budget):
    machine.ram(ram)
    machine.kfd_node(1, 110501, size=118111600640, more="drm_render_minor 128")
    machine.write("sys/class/drm/renderD128/device/mem_info_vram_total", "536870912\n")

    (gpu,) = machine.probe_nodes("rocm")["gpus"]

    assert (gpu["arch"], gpu["unified"], gpu["vram_mb"], gpu["free_mb"]) == ("gfx1151", True, budget, budget)


def test_a_cards_free_memory_leaves_out_what_is_used(machine):
    machine.kfd_node(1, 110000, more="drm_render_minor 128")
    machine.write("sys/class/drm/renderD128/device/mem_info_vram_used", f"{4 * GIB}\n")

    assert machine.probe_nodes("rocm")["gpus"][0]["free_mb"] == 20 * 1024


def test_f13_gfx1031_is_not_covered_until_the_suggested_override_is_set(machine):
    machine.kfd_node(1, 100301)
    machine.libtorch("rocm70", ROCM)

    assert "HSA_OVERRIDE_GFX_VERSION=10.3.0" in told(machine.probe(), "libtorch-gpu-not-covered")
    assert machine.probe({"HSA_OVERRIDE_GFX_VERSION": "10.3.0"})["ready"]
    assert "gfx-override-invalid" in codes(machine.probe({"HSA_OVERRIDE_GFX_VERSION": "gfx1030"}))


def test_f13_no_override_is_guessed_for_gfx1103(machine):
    machine.kfd_node(1, 110003)
    machine.libtorch("rocm70", ROCM)

    assert "HSA_OVERRIDE" not in told(machine.probe(), "libtorch-gpu-not-covered")


@pytest.mark.parametrize(
    ("env", "indices"),
    [
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, [2]),
        ({"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "1"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-00000000000000FF"}, [2]),
        ({"HIP_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_hip_counts_among_the_gpus_that_rocr_lets_through(machine, env, indices):
    for number in range(3):
        machine.kfd_node(number, 90402, more=f"unique_id {253 + number}")

    assert offered(machine.probe_nodes("rocm", env=env)) == indices


def test_a_card_that_kfd_lacks_is_a_driver_fault(machine):
    machine.card_on_bus("0x1002")

    assert codes(machine.probe_nodes("rocm")) == ["amd-driver-missing"]


def test_a_node_that_names_no_arch_is_a_finding(machine):
    machine.kfd_node(1, 110000, more="gfx_target_version 0")

    assert codes(machine.probe_nodes("rocm")) == ["gpu-unparsable"]


def test_flodl_needs_the_systems_runtime_and_a_pipeline_brings_its_own(machine):
    machine.kfd_node(1, 110000)
    machine.libtorch("rocm70", ROCM)
    (machine.root / "opt/rocm").rename(machine.root / "elsewhere")

    assert codes(machine.probe()) == ["rocm-runtime-missing"]
    assert machine.probe({"ROCM_PATH": str(machine.root / "elsewhere")})["ready"]
    assert machine.probe_nodes("rocm")["ready"]


@pytest.mark.parametrize("lacking", [None, "dev/kfd", "opt/rocm/lib/libhsa-runtime64.so.1"])
@pytest.mark.parametrize("asked", [{}, {"devices": [0]}, {"training": False, "script": True}])
def test_a_ryzens_graphics_never_keep_an_nvidia_host_from_training(machine, lacking, asked):
    machine.nvidia(smi_row())
    machine.kfd_node(1, 100306)
    if lacking:
        (machine.root / lacking).unlink()

    report = machine.probe(skip_libtorch=True, **asked)

    assert [gpu["vendor"] for gpu in report["gpus"] if gpu["offered"]] == ["nvidia"]
    assert not [one for one in report["findings"] if "AMD" in one["cause"] and one["severity"] != "notice"]
    assert codes(report) == []


def test_an_amd_gpu_without_its_driver_only_warns_beside_an_nvidia_card(machine):
    machine.nvidia(smi_row())
    machine.card_on_bus("0x1002")

    report = machine.probe(skip_libtorch=True)

    assert (codes(report), "amd-driver-missing" in codes(report, "warning")) == ([], True)


def test_an_older_note_that_lists_gfx906_does_not_cover_it(machine):
    machine.kfd_node(1, 90006)
    machine.libtorch("rocm70", f"gfx900 gfx906 {ROCM}")

    assert codes(machine.probe()) == ["libtorch-gpu-not-covered"]
