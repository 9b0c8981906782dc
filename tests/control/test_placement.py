import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_modules.module_utils.findings import Refusal
from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.plugin_utils.config import Node, Pipeline
from flodl_modules.plugin_utils.planning.machines import Machine
from flodl_modules.plugin_utils.planning.placement import Placement
from flodl_modules.plugin_utils.supply.requirements import build_for

GB = 10**9


def placement(nodes, layers=12, **settings):
    """A model whose layers take 0.1 GB each at bf16."""
    shape = {"hidden_size": 2048, "intermediate_size": 5504, "num_attention_heads": 16, "vocab_size": 8000}
    config = {"model_type": "llama", "num_hidden_layers": layers, "max_position_embeddings": 512, **shape}
    return Placement(Pipeline("lab/model", tuple(nodes), **settings), parse_architecture(config))


def node(host, port=9100, **settings):
    return Node(host, port, host, "models", **settings)


def machines(**ram_gb):
    return {host: Machine(int(size * GB), int(size * GB)) for host, size in ram_gb.items()}


def ranges(stages):
    return [stage.layers for stage in stages]


def test_equal_hosts_get_equal_shares_and_a_larger_one_more():
    three = placement([node("a"), node("b"), node("c")])
    assert ranges(three.place(machines(a=8, b=8, c=8))) == [(0, 4), (4, 8), (8, 12)]
    assert ranges(three.place(machines(a=8, b=16, c=8))) == [(0, 3), (3, 10), (10, 12)]  # c has the head


def test_free_memory_does_not_move_layers_while_they_fit():
    two = placement([node("a"), node("b")])
    busy = {"a": Machine(16 * GB, 3 * GB), "b": Machine(16 * GB, 15 * GB)}
    assert ranges(two.place(busy)) == [(0, 6), (6, 12)]


def test_throughput_favours_the_host_with_faster_memory():
    hosts = {"a": Machine(8 * GB, 8 * GB, speed=45), "b": Machine(8 * GB, 8 * GB, speed=10)}
    assert ranges(placement([node("a"), node("b")], policy="throughput").place(hosts)) == [(0, 10), (10, 12)]


def test_a_pin_holds_and_a_draining_node_gets_nothing():
    nodes = [node("a"), node("b", layers=(1, 2)), node("d", role="draining"), node("c")]
    assert ranges(placement(nodes).place(machines(a=8, b=8, c=8))) == [(0, 1), (1, 2), (2, 12)]


@pytest.mark.parametrize("pins", [[(0, 5), (6, 12)], [(0, 7), (6, 12)], [(0, 6), (6, 13)], [(6, 12), (0, 6)]])
def test_gaps_overlaps_and_ranges_past_the_end_are_refused(pins):
    with pytest.raises(Refusal, match="bad-layers"):
        placement([node("a", layers=pins[0]), node("b", layers=pins[1])]).place(machines(a=8, b=8))


def test_nodes_on_one_machine_share_its_memory():
    assert placement([node("a"), node("b")]).place(machines(a=2, b=2))
    with pytest.raises(Refusal, match="model-too-large"):
        placement([node("a"), node("a", 9101)]).place(machines(a=2))


def test_a_context_past_the_models_is_refused():
    with pytest.raises(Refusal, match="context-too-long"):
        placement([node("a")], context=513)


@given(
    st.integers(1, 9),
    st.lists(
        st.tuples(st.floats(0.9, 3), st.sampled_from(["f32", "bf16"]), st.none() | st.floats(0.5, 2)),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(["ram_balanced", "throughput"]),
)
def test_a_plan_covers_each_layer_once_and_fits_and_is_found_whenever_one_exists(layers, hosts, policy):
    nodes = [
        node(f"h{number}", precision=precision, max_ram_gb=cap)
        for number, (_, precision, cap) in enumerate(hosts)
    ]
    planner = placement(nodes, layers, policy=policy)
    limits = [min(int(ram * GB) - 0.5 * GB, (cap or 99) * GB) for ram, _, cap in hosts]
    splits = (
        list(itertools.pairwise([0, *cuts, layers]))
        for cuts in itertools.combinations(range(1, layers), len(nodes) - 1)
    )
    fitting = [
        split
        for split in splits
        if all(
            planner.need(one, *span) <= limit for one, span, limit in zip(nodes, split, limits, strict=True)
        )
    ]
    known = machines(**{one.host: ram for one, (ram, _, _) in zip(nodes, hosts, strict=True)})
    if fitting:
        assert ranges(planner.place(known)) in fitting
    else:
        with pytest.raises(Refusal):
            planner.place(known)


def gpu(index=0, arch="sm_86", driver="580.65.06", vendor="nvidia", vram_mb=24_000, **more):
    facts = {"name": "card", "free_mb": vram_mb, "unified": False, "offered": True, "uuid": f"GPU-{index}"}
    return {
        "index": index,
        "arch": arch,
        "driver": driver,
        "vendor": vendor,
        "vram_mb": vram_mb,
        **facts,
        **more,
    }


def machine_with(nodes, gpus):
    report = {"gpus": gpus, "memory": {"total": 64 * GB, "available": 64 * GB}, "cpu": {"cores": 8}}
    return Machine.of(nodes, report, {"agents": {}})


def test_nodes_on_one_host_get_different_offered_gpus_and_their_memory():
    nodes = [node("a", port, devices=("cuda",)) for port in (9100, 9101)]
    host = machine_with(nodes, [gpu(0, offered=False), gpu(1, vram_mb=1300), gpu(2)])

    assert [host.mask_for(one)["CUDA_VISIBLE_DEVICES"] for one in nodes] == ["GPU-1", "GPU-2"]
    assert ranges(placement(nodes).place({"a": host})) == [(0, 1), (1, 12)]
    with pytest.raises(Refusal, match="no-gpu"):
        machine_with(nodes, [gpu(0)])


@pytest.mark.parametrize(
    ("gpus", "build"),
    [
        ([], "cpu"),
        ([gpu()], "cu130"),
        ([gpu(arch="sm_120")], "cu130"),
        ([gpu(driver="550.54.14")], "cu126"),
        ([gpu(arch="sm_61")], "cu126"),
        ([gpu(vendor="amd", arch="gfx1100", driver=None)], "rocm7.2"),
    ],
)
def test_the_torch_build_fits_the_cards_and_the_driver(gpus, build):
    assert build_for("a", gpus) == build


@pytest.mark.parametrize(
    "gpus",
    [[gpu(driver="470.86")], [gpu(arch="sm_61"), gpu(arch="sm_120")], [gpu(arch="sm_120", driver="570.1")]],
)
def test_cards_that_no_build_drives_are_refused(gpus):
    with pytest.raises(Refusal, match="no-torch-build"):
        build_for("a", gpus)
