"""Policies, objectives, budgets and refusals."""

import re

import pytest

from flodl_deploy.planning.capacity import CONTROLLER_BYTES

from .support import GB, GIB, gpu, host, large, model, node, refusal, seat, told, warned

EQUAL = {"a": 32, "b": 32, "c": 32}


def test_equal_hosts_get_equal_shares_and_a_larger_one_more():
    assert told(seat("abc", EQUAL)) == "a 0:4, b 4:8, c 8:12"
    assert told(seat("abc", {"a": 8, "b": 16, "c": 8})) == "a 0:3, b 3:10, c 10:12"  # c has the head


def test_ram_balanced_gives_layers_to_every_node_that_can_hold_one():
    assignment = seat("abc", {"a": 512, "b": 1.3, "c": 0.9})
    assert told(assignment) == "a 0:11, b 11:12"
    assert assignment.layout.unused == {"c:9100": "it has too little memory for one layer"}
    assert len(seat("abc", EQUAL, model(2)).layout.stages) == 2


def test_free_memory_and_small_differences_in_speed_move_no_layer():
    assert told(seat("ab", {"a": host(16, free=3), "b": host(16, free=15)})) == "a 0:6, b 6:12"
    for speeds in ((10, 10), (10, 12), (11.9, 9.8)):
        hosts = {name: host(speed=speed) for name, speed in zip("ab", speeds, strict=True)}
        assert told(seat("ab", hosts, policy="throughput")) == "a 0:6, b 6:12"


@pytest.mark.parametrize(
    ("settings", "plan"),
    [
        ({}, "a 0:2, b 2:12"),
        ({"policy": "throughput"}, "a 0:9, b 9:12"),
        ({"policy": "auto"}, "a 0:9, b 9:12"),
        ({"optimize": "latency"}, "a 0:12"),
        ({"optimize": "memory"}, "a 0:6, b 6:12"),
        ({"policy": "auto", "optimize": "memory"}, "a 0:6, b 6:12"),
    ],
)
def test_each_policy_and_objective_has_its_own_aim(settings, plan):
    assert told(seat("ab", {"a": host(8, speed=28), "b": host(24, speed=10)}, **settings)) == plan


@pytest.mark.parametrize("settings", [{"policy": "auto"}, {"policy": "throughput"}, {"optimize": "latency"}])
def test_f30_a_model_that_fits_the_fast_gpu_stays_off_the_slow_host(settings):
    hosts = {"a": host(128 * GIB / GB, speed=5), "b": host(32, gpus=[gpu(gb=24 * GIB / GB)])}
    nodes = ["a", node("b", "cuda")]

    assignment = seat(nodes, hosts, large(17), **settings)

    assert told(assignment) == "b 0:17"
    assert [entry["addr"] for entry in assignment.to_json()["unused"]] == ["a:9100"]
    assert told(seat(nodes, hosts, large(30), **settings)) == "a 0:7, b 7:30"  # only what the GPU cannot hold


def test_auto_leaves_out_a_slow_node_that_throughput_would_gain_a_little_from():
    hosts = {"a": host(64, speed=80), "b": host(64, speed=10)}
    assert told(seat("ab", hosts, policy="throughput")) == "a 0:11, b 11:12"
    assert told(seat("ab", hosts, policy="auto")) == "a 0:12"


def test_latency_weighs_a_faster_node_against_the_hop_to_it():
    nodes, hosts = ["a", node("b", max_ram_gb=1.2)], {"a": host(speed=10), "b": host(speed=40)}
    assert told(seat(nodes, hosts, optimize="latency", hop_secs=0.002)) == "a 0:6, b 6:12"
    assert told(seat(nodes, hosts, optimize="latency", hop_secs=0.1)) == "a 0:12"


def test_a_layer_takes_the_time_of_the_experts_that_a_token_reads_and_the_memory_of_all():
    def placed(per_token):
        shape = model(model_type="mixtral", num_local_experts=16, num_experts_per_tok=per_token)
        return seat("a", {"a": 64}, shape, optimize="latency", hop_secs=0)

    assert all(placed(count).layout.stages[0].bytes > 13 * GB for count in (1, 16))
    assert 6 < placed(16).to_json()["token_secs"] / placed(1).to_json()["token_secs"] < 16


def test_measured_hops_keep_a_pipeline_within_one_site_unless_hop_secs_is_given():
    sites = {"a": 0, "b": 1, "c": 0, "d": 1}
    trips = {
        one: {two: 0.2 + 80 * (sites[one] != sites[two]) for two in sites if two != one} for one in sites
    }
    hosts = {name: host(2, speed=10 + 10 * sites[name], rtt_ms=trips[name]) for name in sites}

    def used(**settings):
        assignment = seat("abcd", hosts, controller="a", optimize="latency", **settings)
        return [stage.node.host for stage in assignment.layout.stages]

    assert (used(), used(hop_secs=0.001)) == (["a", "c"], ["b", "d"])


def test_f27_the_cache_of_every_request_counts_and_each_change_that_is_offered_fits():
    shape = model(28, 3072, 8192, 24, 128256, 131072, num_key_value_heads=8, tie_word_embeddings=True)
    assert told(seat("a", {"a": 16}, shape)) == "a 0:28"
    one, two = (seat("a", {"a": 64}, shape, context=131072, max_requests=n).layout.stages[0] for n in (1, 2))
    assert two.bytes - one.bytes == pytest.approx(14 * GIB, rel=0.001)

    finding = refusal("model-too-large", "a", {"a": 36}, shape, context=131072)

    assert f"by {(two.bytes - 35.5 * GB) / GB:.2f} GB" in finding.cause
    context = int(re.search(r"context from 131072 to (\d+)", finding.fix)[1])
    more = float(re.search(r"give a ([\d.]+) GB more free RAM", finding.fix)[1])
    assert seat("a", {"a": 36}, shape, context=context)
    refusal("model-too-large", "a", {"a": 36}, shape, context=context + 64)
    assert seat("a", {"a": 36 + more}, shape, context=131072)
    assert "max_requests from 64 to 1" in finding.fix


def test_a_refusal_names_the_widest_precision_and_the_caps_that_fit():
    capped = [node(name, max_ram_gb=1, precision="f32") for name in "ab"]
    fix = refusal("model-too-large", capped, {"a": 8, "b": 8}).fix

    assert "precision: int8" in fix and "reserve" not in fix and "context" not in fix
    caps = dict(re.findall(r"max_ram_gb of (\w):9100 to ([\d.]*\d)", fix))
    assert seat([node(name, max_ram_gb=float(caps.get(name, 1)), precision="f32") for name in "ab"], EQUAL)
    assert "reserve_ram_gb from 6 to " in refusal("model-too-large", "a", {"a": 7}, reserve_ram_gb=6).fix


def test_a_context_past_the_models_is_refused():
    refusal("context-too-long", "a", EQUAL, context=513)


def test_a_four_gigabyte_board_is_usable():
    assert told(seat("a", {"a": host(3.9, free=3.4)}, model(20), controller="a")) == "a 0:20"


def test_nodes_on_one_machine_share_its_memory_exactly():
    nodes = [node("a", precision="f32", layers=(0, 11)), "a1"]
    needs = sum(stage.bytes for stage in seat(nodes, {"a": 64}).layout.stages) / GB + 0.5

    assert told(seat(nodes, {"a": needs + 1e-6})) == "a 0:11, a1 11:12"
    refusal("model-too-large", nodes, {"a": needs - 1e-6})


def test_the_controller_takes_its_part_of_its_host():
    needs = seat("a", EQUAL).layout.stages[0].bytes / GB + 0.501
    assert seat("a", {"a": needs})
    refusal("model-too-large", "a", {"a": needs + CONTROLLER_BYTES / GB / 2}, controller="a")


def test_two_names_of_one_machine_share_it_within_their_own_cgroups():
    pinned = [node("a", layers=(0, 6)), node("b", layers=(6, 12))]
    assert seat(pinned, {name: host(2, pools=[(name, 2)]) for name in "ab"})
    assert seat(pinned, {name: host(2, pools=[("kernel", 8), (name, 2)]) for name in "ab"})
    finding = refusal("model-too-large", pinned, {name: host(2, pools=[("kernel", 2)]) for name in "ab"})
    assert "the one machine behind a and b" in finding.cause


@pytest.mark.parametrize(
    "settings", [{}, {"policy": "auto"}, {"optimize": "latency"}, {"optimize": "memory"}]
)
def test_a_pin_holds_under_any_aim(settings):
    assert told(seat(["a", node("b", layers=(1, 2)), "c"], EQUAL, **settings)) == "a 0:1, b 1:2, c 2:12"


@pytest.mark.parametrize(
    ("pins", "fault"),
    [
        ([(0, 5), (6, 12)], "5:6, a gap"),
        ([(0, 7), (6, 12)], "an overlap"),
        ([(0, 6), (6, 13)], "past the end"),
        ([None, (6, 11)], "11:12, a gap"),
    ],
)
def test_gaps_overlaps_and_ranges_past_the_end_are_refused(pins, fault):
    assert fault in refusal("bad-layers", [node("a", layers=pins[0]), node("b", layers=pins[1])], EQUAL).cause


def test_the_ladder_takes_the_first_rung_that_fits_and_never_widens_a_node():
    nodes, ladder = [node("a", precision="f32"), node("b", precision="mxfp4")], ("bf16", "int8", "mxfp4")

    def chosen(ram):
        assignment = seat(nodes, {"a": ram, "b": 2}, large(8), precision_ladder=ladder)
        return [stage.node.precision for stage in assignment.layout.stages], assignment.to_json()["ladder"]

    assert chosen(32) == (["f32", "mxfp4"], None)
    assert chosen(5.5) == (["int8", "mxfp4"], "int8")
    finding = refusal("model-too-large", nodes, {"a": 1.5, "b": 2}, large(8), precision_ladder=ladder)
    assert "even at mxfp4" in finding.cause


def test_only_the_last_stages_seed_is_used():
    assert warned(seat([node("a", rng_seed=7), node("b", rng_seed=1)], EQUAL, rng_seed=7)) == []
    assert warned(seat([node("a", rng_seed=1), node("b", rng_seed=7)], EQUAL, rng_seed=7)) == ["seed-unused"]


class TestUpstreamCases:
    """rlx's own cases, with its 3 and 4 GB layers as more layers of 1 GB. It has no experts to page here."""

    def test_three_unequal_hosts_cover_the_model_in_proportion(self):
        assignment = seat("abc", {"a": 60, "b": 55, "c": 44}, large(129), reserve_ram_gb=5)
        assert told(assignment) == "a 0:49, b 49:94, c 94:129"

    def test_a_model_far_too_large(self):
        refusal("model-too-large", "a", {"a": 40}, large(500), reserve_ram_gb=5)

    def test_equal_hosts_share_for_throughput_and_not_for_latency(self):
        assert told(seat("abc", EQUAL, large(12), policy="auto")) == "a 0:4, b 4:8, c 8:12"
        assert told(seat("abc", EQUAL, large(12), policy="auto", optimize="latency")) == "a 0:12"

    def test_a_given_cache_size_decides_which_context_fits(self):
        shape, settings = large(8, positions=32768), {"kv_bytes_per_layer_token": 10**6, "max_requests": 1}
        assert warned(seat("a", {"a": 16}, shape, context=512, **settings)) == []
        refusal("model-too-large", "a", {"a": 16}, shape, context=32768, **settings)
        assert warned(seat("a", {"a": 16}, shape, kv_bytes_per_layer_token=0)) == ["cache-underestimated"]

    def test_the_ladder_rescues_a_model(self):
        (stage,) = seat(
            "a", {"a": 32}, large(32), reserve_ram_gb=1, precision_ladder=("mxfp4",)
        ).layout.stages
        assert (stage.layers, stage.node.precision) == ((0, 32), "mxfp4")

    def test_the_cache_that_overflows_upstream_is_counted_for_each_layer(self):
        settings = {"kv_bytes_per_layer_token": GB // 512, "max_requests": 1, "reserve_ram_gb": 1}
        assert told(seat("ab", {"a": 20.5, "b": 8.5}, large(12), **settings)) == "a 0:9, b 9:12"
