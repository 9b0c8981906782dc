"""The size that a stage gives its KV cache, and what happens when memory runs out."""

import json
import resource
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from flodl_modules.module_utils.agent.supervisor import MEMORY_PAUSE, _oom_kills
from flodl_modules.module_utils.base.findings import MEMORY_FAULTS, OUT_OF_MEMORY, refuse
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.model.memory import stage_footprint
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_runtime.process import is_out_of_memory
from flodl_runtime.protocol import Offer, Vitals
from flodl_runtime.serving.cluster.capacity import Capacity
from flodl_runtime.stage import allocation
from tests.planning.support import GB, model

from .rig import Rig, until

SHAPE, FLOOR, WHOLE = model(), 32, 1024
LIMITS = {"precision": parse_precision("bf16"), "context": 512, "max_requests": 64}


def config(**changes):
    settings = {"architecture": SHAPE, "devices": ("cpu",), "gpu_layers": None, "card_layers": (), **LIMITS}
    settings |= {"layers": (0, 6), "kv_cache": "device", "cache_blocks": None, "max_ram": None, "reserve": 0}
    return SimpleNamespace(**settings | {"draft": None} | changes)


def need(blocks, stop=6, **more):
    return stage_footprint(SHAPE, 0, stop, blocks=blocks, **LIMITS, **more)


@pytest.fixture
def capacities(monkeypatch):
    capacities = {"cpu": 64 * GB}
    monkeypatch.setattr(allocation.devices, "capacity", capacities.__getitem__)
    monkeypatch.setattr(allocation.devices, "GPU_BUILD", False)
    return capacities


def blocks(layers=(0, 6), **changes):
    return allocation.cache_blocks(config(**changes), allocation.shares(config(**changes), layers))


def test_a_stage_takes_its_planned_cache_or_as_much_of_it_as_is_free(capacities):
    assert blocks(cache_blocks=500) == 500
    capacities["cpu"] = need(300).ram + GB
    assert blocks(cache_blocks=500, reserve=GB) == 300
    capacities["cpu"] = 0
    assert blocks(cache_blocks=500) == FLOOR


def test_a_draft_model_needs_room_under_the_cap_and_leaves_the_planned_cache_whole(capacities):
    small = model(2)
    both = need(FLOOR, 12, draft=small).ram
    assert allocation.has_capacity(config(max_ram=both), (0, 12), small)
    assert not allocation.has_capacity(config(max_ram=both - 1), (0, 12), small)

    planned = config(layers=(0, 12), cache_blocks=500, draft=SimpleNamespace(architecture=small))
    assert allocation.cache_blocks(planned, [("cpu", (0, 12))], small) == 500
    capacities["cpu"] = both - 1
    assert not allocation.has_capacity(config(), (0, 12), small)


def test_a_gpu_build_that_the_plan_did_not_expect_costs_no_cache(capacities, monkeypatch):
    monkeypatch.setattr(allocation.devices, "GPU_BUILD", True)  # as where only PyPI's torch is at hand
    assert blocks(cache_blocks=500, max_ram=need(500).ram) == 500


def test_with_more_layers_a_stage_stays_within_the_bytes_that_it_was_planned(capacities):
    fewer = blocks((0, 8), cache_blocks=500)
    assert need(fewer, 8).ram <= need(500).ram < need(fewer + 1, 8).ram
    assert blocks((0, 11), cache_blocks=100) == FLOOR


def test_with_no_plan_a_stage_takes_half_of_what_is_free_within_its_cap(capacities):
    assert (blocks(), blocks(max_ram=need(100).ram), blocks(max_ram=1)) == (WHOLE, 100, FLOOR)
    capacities["cpu"] = need(FLOOR + 200).ram
    assert blocks() == FLOOR + 100


def test_the_tightest_card_decides_and_other_layers_are_divided_by_room(capacities):
    cards = {"devices": ("cuda",), "card_layers": (4, 2), "cache_blocks": 500}
    capacities |= {"cuda:0": 24 * GB, "cuda:1": need(200, gpu_layers=(4, 2)).cards[1]}
    assert blocks(**cards) == 200
    capacities |= {"cuda:0": 4 * GB, "cuda:1": 7 * GB}
    assert allocation.shares(config(**cards), (0, 6)) == [("cuda:0", (0, 4)), ("cuda:1", (4, 6))]
    assert allocation.shares(config(**cards), (1, 10)) == [("cuda:0", (1, 4)), ("cuda:1", (4, 10))]


def test_a_node_that_dials_in_takes_every_idle_card_up_to_its_cap(capacities, monkeypatch):
    free = [24 * GB, 24 * GB, 6 * GB, 24 * GB, 24 * GB]  # the first is integrated
    monkeypatch.setattr(allocation.devices, "choose_device", torch.device)
    monkeypatch.setattr(allocation.devices, "idle_cards", allocation.devices.idle_cards.__wrapped__)
    monkeypatch.setattr(torch.cuda, "device_count", free.__len__)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (free[index], 24 * GB))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda at: SimpleNamespace(is_integrated=not at))
    capacities |= {f"cuda:{index}": size for index, size in enumerate(free)}

    def used(**changes):
        settings = config(**{"devices": ("cuda",), "layers": None} | changes)
        return [device for device, _ in allocation.shares(settings, (0, 12))]

    assert used() == ["cuda:1", "cuda:3", "cuda:4"]
    assert used(max_ram=30 * GB) == ["cuda:1", "cuda:3"]
    assert used(layers=(0, 6)) == ["cuda"]  # a plan has given it one
    free[1:] = [GB] * 4
    assert used() == ["cuda"]


def test_a_cache_that_cannot_be_allocated_is_halved_down_to_the_floor(capacities):
    def allocate(most):
        def build(count):
            return torch.empty(count if count <= most else 1 << 60, dtype=torch.uint8)

        count, cache = allocation.allocate_cache(config(cache_blocks=1000), [("cpu", (0, 6))], build)
        assert len(cache) == count
        return count

    assert (allocate(1000), allocate(300), allocate(40)) == (1000, 250, FLOOR)
    with pytest.raises(RuntimeError) as caught:
        allocate(FLOOR - 1)
    assert is_out_of_memory(caught.value)


@pytest.mark.parametrize(("faults", "count"), [(1, 500), (2, 250), (99, FLOOR)])
def test_a_stage_that_has_run_out_of_memory_starts_again_with_half_the_cache(
    capacities, monkeypatch, faults, count
):
    monkeypatch.setenv(MEMORY_FAULTS, str(faults))
    assert allocation.allocate_cache(config(cache_blocks=1000), [("cpu", (0, 6))], int) == (count, count)


@pytest.mark.parametrize("kept", [{"blocks": WHOLE}, {"draft": "small"}])
def test_a_failover_leaves_a_neighbour_the_memory_for_its_cache_and_its_draft_model(kept):
    def member(layers, **changes):
        hello = SimpleNamespace(host="h1", layers=layers, precision=LIMITS["precision"], device="cpu")
        offer = Offer(layers, frozenset(), True, None, 0, "device", 0)
        facts = {"assigned": layers, "loaded": True, "blocks": FLOOR, "draft": None} | changes
        return SimpleNamespace(hello=hello, offer=offer, vitals=Vitals(used=0, available=free), **facts)

    def fits_beside(neighbour):
        settings = SimpleNamespace(**LIMITS, weights=["served"], draft_architecture=model(2))
        taker = member((0, 6))
        return Capacity(settings, SHAPE).fits(taker, [taker, neighbour])(0, 7)

    # Half of what is left is just enough for one more layer.
    free = 2 * need(FLOOR, 7).ram - need(FLOOR).ram + stage_footprint(SHAPE, 6, 12, **LIMITS).ram
    assert fits_beside(member((6, 12)))
    assert not fits_beside(member((6, 12), **kept))


@pytest.mark.parametrize(
    ("error", "counts"),
    [
        (torch.OutOfMemoryError("HIP out of memory. Tried to allocate 2.00 GiB"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (OSError(12, "Cannot allocate memory"), True),
        (MemoryError(), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_each_librarys_way_to_run_out_of_memory_is_known(error, counts):
    assert is_out_of_memory(error) == counts


@pytest.mark.slow
def test_a_stage_without_memory_for_the_floor_gives_the_controller_its_finding(tiny, tmp_path):
    with Rig(tmp_path, tiny, [0, 6]) as rig:
        rig.start_controller()
        rig.state()
        stage = rig.start_stage(0, context=1 << 31)
        resource.prlimit(stage.popen.pid, resource.RLIMIT_AS, (256 << 30,) * 2)  # however the kernel commits

        finding = stage.fault()

        error = rig.state(lambda state: state["error"])["error"]
        assert error["code"] == finding.code == OUT_OF_MEMORY
        assert rig.addrs[0] in error["cause"] and "allocate" in error["cause"] and error["fix"] == finding.fix


def test_kills_for_memory_are_counted_in_the_own_cgroup_or_else_on_the_host(tmp_path):
    counts = [_oom_kills(tmp_path)]
    for name, text in {
        "proc/vmstat": "pgfault 9\noom_kill 7\n",
        "proc/self/cgroup": "1:name=systemd:/\n0::/system.slice/node.service\n",
        "sys/fs/cgroup/system.slice/node.service/memory.events": "oom 3\noom_kill 2\noom_group_kill 0\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
        counts.append(_oom_kills(tmp_path))
    assert counts == [0, 7, 7, 2]


@pytest.mark.parametrize("killed", [False, True])
def test_an_agent_waits_once_its_service_has_run_out_of_memory_twice(tmp_path, killed):
    layout = Layout(tmp_path / "clusters/lab/hosts/h1")
    python, fault = layout.current / "env/bin/python", layout.service_file("node", "fault")
    for folder in (python.parent, fault.parent):
        folder.mkdir(parents=True)
    (tmp_path / "fault").write_text(
        json.dumps(refuse(OUT_OF_MEMORY, "None is left.", "Free some.").to_json())
    )
    ending = "kill -9 $$" if killed else f"cp '{tmp_path}/fault' '{fault}'; exit 1"
    python.write_text(f"#!/bin/sh\necho \"[${MEMORY_FAULTS}]\" >> '{tmp_path}/starts'; {ending}\n")
    python.chmod(0o755)
    services = {"node": {"module": "stage", "env": {}, "settings": {}}}
    (layout.current / "release.json").write_text(json.dumps({"services": services}))
    program = (
        "import itertools, pathlib, sys; from flodl_modules.module_utils.agent import supervisor;"
        + "supervisor._oom_kills = itertools.count().__next__;" * killed
        + "supervisor.supervise(supervisor.Layout(pathlib.Path(sys.argv[1])), 'node')"
    )
    agent = subprocess.Popen([sys.executable, "-c", program, layout.root])
    try:
        until(lambda: layout.running().get("node", {}).get("failures") == 2)
        assert layout.running()["node"]["fault"]["findings"][0]["code"] == OUT_OF_MEMORY
        assert layout.log("node").read_text().endswith(f"starting it again in {MEMORY_PAUSE} s\n")
        assert (tmp_path / "starts").read_text().split() == ["[]", "[1]"]
    finally:
        agent.terminate()
        assert agent.wait(60) == 0
