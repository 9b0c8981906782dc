"""The size of the KV cache, and nodes with several cards."""

import copy
import itertools
import random

import pytest

from flodl_deploy.planning import deployed
from flodl_deploy.planning.cache import limits_with_caches
from flodl_deploy.planning.layout_record import record_of
from flodl_modules.module_utils.model.memory import divide_layers, stage_footprint
from flodl_modules.module_utils.model.precision import parse_precision

from . import support
from .support import GB, gpu, host, large, model, node, refusal, seat, told
from .test_devices import masks
from .test_properties import Case

FLOOR, WHOLE = 2 * 512, 64 * 512  # tokens


def tokens(assignment):
    return [stage["cache_tokens"] for stage in assignment.to_json()["stages"]]


def full(assignment):
    """The stages with the memory that they take once their caches are full."""
    return [assignment.placement.capacity.sized(stage, stage.blocks) for stage in assignment.layout.stages]


def record(assignment):
    return record_of(assignment.placement, assignment.layout)


def test_the_cache_grows_from_two_contexts_to_one_for_each_request():
    need = seat("a", {"a": 64}).layout.stages[0].ram / GB + 0.5
    assert tokens(seat("a", {"a": need + 1e-6})) == [FLOOR]
    assert full(seat("a", {"a": need + 2}))[0].ram / GB + 0.5 == pytest.approx(need + 1, abs=0.01)
    assert tokens(seat("a", {"a": 64})) == [WHOLE]
    assert tokens(seat("a", {"a": 64}, max_requests=1)) == [512]


def test_the_cache_fills_a_cap_and_most_of_a_card():
    assert 2.49 * GB < full(seat([node("a", max_ram_gb=2.5)], {"a": 64}))[0].ram <= 2.5 * GB
    assignment = seat([node("a", "cuda")], {"a": host(64, gpus=[gpu(gb=4)])})
    floor = assignment.layout.stages[0].vram
    assert full(assignment)[0].vram - floor == pytest.approx(0.9 * (4 * GB - floor), rel=0.01)


def test_the_tightest_serving_stage_decides_and_a_tight_standby_does_not():
    pinned = [node("a", layers=(0, 6)), node("b", layers=(6, 12))]
    first, second = tokens(seat(pinned, {"a": 64, "b": 2.5}))
    assert FLOOR < first == second < WHOLE
    standby = node("s", role="standby", standby_for="b:9100")
    assert tokens(seat([*pinned, standby], {"a": 64, "b": 64, "s": 2.5})) == [WHOLE, WHOLE, second]


def test_full_caches_exceed_no_limit_and_a_second_plan_keeps_them():
    grown = 0
    for seed in range(100):
        case = Case(seed)
        if first := case.seat():
            limits = limits_with_caches(first.placement.capacity, first.layout.stages)
            assert not any(limit.excess for limit in limits), seed
            grown += min(tokens(first)) > FLOOR
            for report in case.hosts.values():
                report["memory"]["available"] = int(random.Random(seed).uniform(0.1, 9) * GB)
            assert record(case.seat(after=first)) == record(first), seed
    assert grown > 20


def test_a_stage_that_is_down_keeps_its_cache_for_as_long_as_that_fits():
    first = seat("a", {"a": host(16, free=5)})

    def again(free):
        return seat("a", {"a": host(16, free=free)}, after=first, down=["a:9100"])

    assert tokens(again(4.5)) == tokens(again(16)) == tokens(first)
    assert again(3).kept and FLOOR < tokens(again(3))[0] < tokens(first)[0]


def test_a_new_plan_keeps_the_cache_of_a_stage_whose_layers_stay():
    first, nodes = seat("a", {"a": host(16, free=5)}), ["a", node("s", role="standby")]
    for free in (4.8, 5.2):
        assert tokens(seat(nodes, {"a": host(16, free=free), "s": 64}, after=first))[0] == tokens(first)[0]
    assert tokens(seat(nodes, {"a": 16, "s": 64}, after=first)) == [WHOLE, WHOLE]


@pytest.mark.parametrize(("before", "now"), [({"max_requests": 2}, {}), ({"max_requests": 8},) * 2])
def test_a_layout_of_the_first_release_stays_and_gets_a_cache(monkeypatch, before, now):
    nodes = [node("a", "cuda"), "b"]
    first = seat(nodes, {"a": host(64, gpus=[gpu(1)]), "b": 64}, **before)
    old = copy.deepcopy(record(first))
    for entry in old["stages"].values():
        del entry["blocks"], entry["cards"]
    monkeypatch.setattr(support, "record_of", lambda *_: old)

    again = seat(nodes, {"a": host(64, gpus=[gpu(0), gpu(1)]), "b": 64}, after=first, **now)

    assert (again.kept, told(again), masks(again)) == (True, told(first), masks(first))
    assert tokens(again) == [512 * now.get("max_requests", 64)] * 2


def visible(assignment):
    return [mask["CUDA_VISIBLE_DEVICES"] for mask in masks(assignment)]


def test_a_model_that_no_one_card_holds_goes_over_all_of_them():
    cards = [gpu(0, 12), gpu(1, 24), gpu(2, 12)]
    assignment = seat([node("a", "cuda")], {"a": host(64, gpus=cards)}, large(36))

    assert visible(assignment) == ["GPU-1,GPU-0,GPU-2"]
    assert [card.layers for card in assignment.layout.stages[0].cards] == [19, 9, 8]
    assert (
        "card GPU-"
        in refusal("model-too-large", [node("a", "cuda")], {"a": host(64, gpus=cards)}, large(46)).cause
    )
    spilled = seat([node("a", "cuda+cpu")], {"a": host(64, gpus=cards)}, large(46)).layout.stages[0]
    assert 36 < spilled.gpu_layers == sum(card.layers for card in spilled.cards) < 46


def test_spare_cards_are_dealt_in_turn_also_between_two_names_of_one_machine():
    cards = [gpu(index) for index in range(5)]
    one = seat([node("a", "cuda"), node("a1", "cuda")], {"a": host(64, gpus=cards)})
    hosts = {name: host(64, gpus=cards, pools=[("kernel", 64)]) for name in "ab"}
    two = seat([node("a", "cuda"), node("b", "cuda")], hosts)
    assert visible(one) == visible(two) == ["GPU-0,GPU-2,GPU-4", "GPU-1,GPU-3"]


def test_a_discovered_node_with_no_device_takes_all_idle_cards():
    nodes, hosts = [node("a", any_device=True)], {"a": host(64, gpus=[gpu(0), gpu(1, free=12), gpu(2)])}
    assignment = seat(nodes, hosts, large(36))
    assert visible(assignment) == ["GPU-0,GPU-2"]
    assert record(seat(nodes, hosts, large(36), after=assignment)) == record(assignment)


def test_a_node_leaves_cards_that_are_busy_hidden_undriven_or_beyond_its_cap():
    cards = [gpu(0), gpu(1, free=12), gpu(2, offered=False), gpu(3, arch="sm_61"), gpu(4), gpu(5)]
    hosts = {"a": host(64, gpus=cards)}
    assert visible(seat([node("a", "cuda")], hosts)) == ["GPU-0,GPU-4,GPU-5"]
    assert visible(seat([node("a", "cuda", max_ram_gb=30)], hosts)) == ["GPU-0,GPU-4"]


def test_a_running_node_keeps_its_cards_and_their_layers_until_a_new_plan():
    nodes, shape = [node("a", "cuda")], large(20)
    first = seat(nodes, {"a": host(64, gpus=[gpu(0), gpu(1), gpu(2, free=1)])}, shape)
    later = {"a": host(64, gpus=[gpu(0, free=0.1), gpu(1, free=12), gpu(2)])}

    assert record(seat(nodes, later, shape, after=first)) == record(first)
    assert record(seat(nodes, {}, shape, after=first)) == record(first)  # silent, and outside --limit
    added = seat([*nodes, node("a1", "cuda")], later, shape, after=first)
    assert visible(added) == ["GPU-0,GPU-1", "GPU-2"]


def test_what_the_driver_counts_for_a_stage_replaces_its_estimate():
    entry = record(seat([node("a", "cuda")], {"a": host(64, gpus=[gpu(0), gpu(1)])}))["stages"]["a:9100"]
    assert deployed._held(entry, {"GPU-0": 7}) == {"GPU-0": 7, "GPU-1": entry["cards"][1]["vram"]}


def test_a_cards_bandwidth_counts_and_not_its_size():
    def planned(*speeds):
        sized = zip("ab", (24, 48), speeds, strict=True)
        hosts = {name: host(64, gpus=[gpu(gb=gb, memory_gbps=speed)]) for name, gb, speed in sized}
        return told(seat([node("a", "cuda"), node("b", "cuda")], hosts, large(12), policy="throughput"))

    assert (planned(1000, 500), planned(None, None)) == ("a 0:8, b 8:12", "a 0:4, b 4:12")


def test_layers_are_divided_so_that_they_fit_whenever_they_can():
    bf16, found = parse_precision("bf16"), 0
    for seed in range(300):
        draw = random.Random(seed)
        shape = model(draw.randint(3, 9), vocab=draw.choice([8000, 60000]))
        start, stop = draw.choice([0, 1]), shape.layers - draw.choice([0, 1])
        capacities = [int(draw.uniform(1.4, 2.2) * GB) for _ in range(draw.randint(2, 3))]
        splits = itertools.product(range(stop - start + 1), repeat=len(capacities))
        limits = {"precision": bf16, "context": 512, "max_requests": 64}
        fitting = [
            counts
            for counts in splits
            if sum(counts) == stop - start
            and all(
                map(
                    int.__le__,
                    stage_footprint(shape, start, stop, gpu_layers=counts, **limits).cards,
                    capacities,
                )
            )
        ]

        counts = divide_layers(shape, start, stop, capacities, bf16, 512)

        assert sum(counts) == stop - start, seed
        if fitting:
            found += 1
            assert counts in fitting, seed
    assert found > 50
