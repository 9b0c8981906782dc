"""Placement on GPUs. Only one test needs a real one."""

import os
import subprocess
import sys

import pytest
import torch

from flodl_deploy.supply.requirements import Needs, build_for
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.probe.survey import survey

from .support import GB, gpu, host, large, node, refusal, seat, told, warned

APPLE = {"vendor": "apple", "arch": "apple-m2", "unified": True, "uuid": None}


def masks(assignment):
    machines = assignment.placement.capacity.machines
    return [machines[stage.node.host].mask_for(stage.node) for stage in assignment.layout.stages]


def test_nodes_on_one_host_get_different_offered_gpus_the_roomiest_first():
    nodes = [node("a", "cuda"), node("a1", "cuda")]
    gpus = [gpu(0, offered=False), gpu(1, 1.2), gpu(2, free=0.2), gpu(3), gpu(4, arch="sm_35")]

    assignment = seat(nodes, {"a": host(64, gpus=[gpu(1, 2.2), *gpus[2:], gpus[0]])})

    assert [mask["CUDA_VISIBLE_DEVICES"] for mask in masks(assignment)] == ["GPU-3", "GPU-1"]
    assert told(assignment) == "a 0:11, a1 11:12"
    refusal("no-gpu", nodes, {"a": host(64, gpus=gpus[:2])})


def test_two_names_of_one_machine_do_not_take_the_same_gpu():
    hosts = {name: host(64, gpus=[gpu(0), gpu(1)], pools=[("kernel", 64)]) for name in "ab"}
    assignment = seat([node("a", "cuda"), node("b", "cuda")], hosts)
    assert [stage.gpu for stage in assignment.layout.stages] == ["GPU-0", "GPU-1"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_torch_sees_only_the_planned_gpu_and_agrees_on_its_size():
    device = "rocm" if torch.version.hip else "cuda"
    report = survey({"training": False, "node_devices": {"a:9100": [device]}})
    assignment = seat([node("a", device)], {"a": report})

    ask = "import torch; print(torch.cuda.device_count(), torch.cuda.mem_get_info()[1])"
    said = subprocess.check_output([sys.executable, "-c", ask], env={**os.environ, **masks(assignment)[0]})

    count, total = map(int, said.split())
    assert count == 1 and total == pytest.approx(
        assignment.placement.capacity.gpu_of(node("a"))["vram_mb"] << 20, rel=0.1
    )


def test_each_vendor_has_its_mask():
    hosts = {
        "a": host(gpus=[gpu(1, vendor="amd", arch="gfx1100")]),
        "b": host(gpus=[gpu(2, vendor="intel", arch="0xe20b")]),
        "c": host(gpus=[gpu(gb=5, **APPLE)]),
    }
    amd, intel, apple = masks(seat([node("a", "rocm"), node("b", "oneapi"), node("c", "metal")], hosts))
    assert (amd, intel["ZE_AFFINITY_MASK"], apple) == ({"ROCR_VISIBLE_DEVICES": "1"}, "2", {})


@pytest.mark.parametrize(
    ("ram", "vram", "cap", "bound"),
    [
        (64, 8, None, "its GPU has 8.00 GB free"),
        (2, 24, None, "a can spare 1.50 GB"),
        (64, 24, 8, "max_ram_gb"),
    ],
)
def test_a_gpu_stage_is_bound_by_its_gpu_its_hosts_ram_and_its_cap(ram, vram, cap, bound):
    hosts = {"a": host(ram, gpus=[gpu(free=vram)])}
    finding = refusal("model-too-large", [node("a", "cuda", max_ram_gb=cap)], hosts, large(8))
    assert bound in finding.cause
    assert ("add +cpu" in finding.fix) == (ram == 64)


def test_what_fits_goes_on_the_gpu_and_the_rest_spills():
    def planned(free, **settings):
        return seat([node("a", "cuda+cpu", **settings)], {"a": host(64, gpus=[gpu(free=free)])}, large(8))

    whole, part = (planned(free).layout.stages[0] for free in (24, 7.5))

    assert (whole.gpu_layers, part.gpu_layers) == (None, 5)
    assert 6.5 * GB < part.vram <= 7.5 * GB and part.ram > whole.ram + 3 * GB
    assert (warned(planned(7.5)), warned(planned(1))) == ([], ["gpu-unused"])


def test_a_cache_on_the_host_leaves_the_gpu_room_for_layers():
    hosts, shape = {"a": host(64, gpus=[gpu(gb=12)])}, large(8, positions=16384)
    refusal("model-too-large", [node("a", "cuda")], hosts, shape, context=16384)
    assert seat([node("a", "cuda", kv_cache="host")], hosts, shape, context=16384)


def test_a_unified_gpu_draws_on_its_hosts_ram():
    assert seat([node("a", "metal")], {"a": host(24, gpus=[gpu(gb=16, **APPLE)])}, large(8))
    refusal("model-too-large", [node("a", "metal")], {"a": host(24, 9, gpus=[gpu(gb=16, **APPLE)])}, large(8))


def test_a_discovered_node_takes_the_roomiest_card_that_torch_drives_or_else_the_cpu():
    integrated = gpu(0, 32, vendor="amd", arch="gfx1036", unified=True, uuid=None)
    hosts = {
        "a": host(gpus=[integrated, gpu(0, 8), gpu(1, 12), gpu(2, 48, arch="sm_35")]),
        "b": host(gpus=[integrated]),
    }
    stages = seat([node(name, any_device=True) for name in "ab"], hosts).layout.stages
    assert [(stage.node.devices, stage.gpu) for stage in stages] == [(("cuda",), "GPU-1"), (("cpu",), None)]


@pytest.mark.parametrize(
    ("gpus", "build", "torch"),
    [
        ([], "cpu", "+cpu"),
        ([gpu()], "cu130", "+cu130"),
        ([gpu(arch="sm_120")], "cu130", "+cu130"),
        ([gpu(arch="sm_120", driver="570.1")], "cu129", "+cu129"),
        ([gpu(driver="550.54.14")], "cu126", "+cu126"),
        ([gpu(arch="sm_61")], "cu126", "+cu126"),
        ([gpu(vendor="amd", arch="gfx1100", driver=None)], "rocm7.2", "+rocm7.2"),
        ([gpu(vendor="intel", arch="0xe20b", driver=None)], "xpu", "+xpu"),
        ([gpu(**APPLE)], "mps", ""),
    ],
)
def test_the_torch_build_fits_the_cards_and_the_driver(gpus, build, torch):
    assert (build_for("a", gpus), Needs(build).torch[0]) == (build, f"torch==2.13.0{torch}")


@pytest.mark.parametrize(
    "gpus",
    [[gpu(driver="470.86")], [gpu(arch="sm_61"), gpu(arch="sm_120")], [gpu(vendor="amd", arch="gfx906")]],
)
def test_cards_that_no_build_drives_are_refused(gpus):
    with pytest.raises(Refusal, match="no-torch-build"):
        build_for("a", gpus)
