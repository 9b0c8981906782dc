"""Standbys, draining, and what a redeploy keeps."""

from dataclasses import replace

from .support import gpu, host, large, node, refusal, seat, told, warned

HOSTS = dict.fromkeys("abcstu", 32)


def standby(name, of=None, **settings):
    return node(name, role="standby", standby_for=of and f"{of}:9100", **settings)


def draining(name, **settings):
    return node(name, role="draining", **settings)


def test_a_standby_copies_the_node_that_it_names_and_succeeds_it():
    assert told(seat(["a", standby("s", "b"), "b"], HOSTS, large(8))) == "a 0:4, b 4:8, s 4:8 for b"
    assignment = seat([standby("s", "b"), "a", draining("b"), standby("t", "b")], HOSTS, large(8))
    assert told(assignment) == "a 0:4, s 4:8, t 4:8 for s"
    assert assignment.layout.unused == {"b:9100": "it is draining"}


def test_other_standbys_copy_the_largest_uncovered_stage_and_then_the_largest():
    nodes = [node("a", layers=(0, 2)), node("b", layers=(2, 8)), node("c", layers=(8, 12))]
    plan = told(seat([*nodes, standby("s"), standby("t", "b"), standby("u"), standby("u1")], HOSTS))
    assert plan.endswith("s 8:12 for c, t 2:8 for b, u 0:2 for a, u1 2:8 for b")


def test_the_split_gives_way_to_a_small_standby():
    hosts = {"a": 8, "b": 24, "s": 1.75}
    assert told(seat("ab", hosts)) == "a 0:2, b 2:12"
    assert told(seat(["a", "b", standby("s", "b")], hosts)) == "a 0:6, b 6:12, s 6:12 for b"
    assert told(seat(["a", "b", standby("s")], hosts)) == "a 0:6, b 6:12, s 6:12 for b"


def test_a_standby_that_no_split_suits_is_refused():
    finding = refusal("standby-too-small", ["a", "b", standby("s", max_ram_gb=0.8)], HOSTS)
    assert "s:9100 (standby, layers 6:12)" in finding.cause and "raise max_ram_gb of s:9100" in finding.fix


def test_a_standby_without_a_name_moves_up_only_where_the_rest_cannot_hold_the_model():
    nodes = [draining("a"), "b", standby("s")]
    assert told(seat(nodes, HOSTS)) == "b 0:12, s 0:12 for b"
    assert told(seat(nodes, dict.fromkeys("abs", 1.8), precision_ladder=("mxfp4",))) == "s 0:6, b 6:12"


def test_an_heir_takes_the_pin_too():
    nodes = [node("a", layers=(0, 9)), draining("b", layers=(9, 12))]
    assert told(seat([*nodes, standby("s")], HOSTS, policy="manual")) == "a 0:9, s 9:12"
    assert "b:9100 cannot be draining" in refusal("drain-refused", nodes, HOSTS, policy="manual").cause


def test_draining_is_named_as_the_cause_only_where_it_is():
    assert (
        "With b:9100 draining" in refusal("drain-refused", ["a", draining("b")], {"a": 1.8, "b": 1.8}).cause
    )
    refusal("model-too-large", ["a", draining("b")], {"a": 1.2, "b": 1.2})
    assert "no other node is active" in refusal("drain-refused", [draining("a")], HOSTS).cause


def test_both_controllers_take_room_from_their_hosts():
    pools = seat(["a", "b"], HOSTS, controller="a", second="b").placement.capacity.pools
    alone = seat(["a", "b"], HOSTS).placement.capacity.pools
    taken = [alone[name] - pools[name] for name in pools if pools[name] != alone[name]]
    assert len(taken) == 2 and taken[0] == taken[1] > 0


def test_a_standby_that_cannot_do_all_its_job_draws_a_warning():
    nodes = ["a", "b", standby("s", "b")]
    assert warned(seat(nodes, HOSTS, controller="a")) == []
    assert warned(seat(nodes, HOSTS, controller="b")) == ["controller-shares-host"]
    assert warned(seat(nodes, HOSTS, controller="b", second="s")) == []
    spare = standby("b1", "b", precision="f16")
    assert warned(seat(["a", "b", spare], HOSTS)) == ["standby-shares-host", "standby-precision"]


def test_a_running_plan_survives_any_change_in_free_memory_or_speed():
    nodes, settings = [node("a", "cuda+cpu"), "b"], {"policy": "throughput", "precision_ladder": ("int8",)}
    first = seat(
        nodes, {"a": host(5.5, gpus=[gpu(0, 8, free=1), gpu(1, 8, free=5.2)]), "b": 8}, large(16), **settings
    )
    assert (first.layout.stages[0].gpu_layers, first.layout.stages[0].node.precision) == (5, "int8")

    for free, speed in ((64, 90), (0.1, 1)):
        hosts = {
            "a": host(64, free, gpus=[gpu(0, 8), gpu(1, 8, free=min(free, 5.2))]),
            "b": host(64, free, speed),
        }
        again = seat(nodes, hosts, large(16), after=first, **settings)
        assert (again.kept, again.layout) == (True, first.layout)


def test_a_new_plan_follows_new_settings_or_a_stage_that_is_down_and_no_longer_fits():
    first, tight = seat("ab", HOSTS), {"a": 32, "b": host(32, free=1.3)}
    assert seat("ab", HOSTS, after=first, down=["b:9100"]).kept
    assert seat("ab", {"a": 32}, after=first).kept  # b is outside --limit, and silent
    assert told(seat("ab", tight, after=first, down=["b:9100"])) == "a 0:10, b 10:12"
    assert not seat(["a", node("b", kv_cache="none")], HOSTS, after=first).kept


def test_draining_a_node_that_has_a_standby_moves_no_other_layers():
    nodes, hosts = [node("a"), node("b"), standby("s", "b"), standby("t", "b")], {**HOSTS, "s": 128}
    first = seat(nodes, hosts)
    leaving = [nodes[0], replace(nodes[1], role="draining"), *nodes[2:]]

    drained = seat(leaving, hosts, after=first)

    assert told(drained) == "a 0:6, s 6:12, t 6:12 for s" != told(seat(leaving, hosts))
    assert seat(leaving, hosts, after=drained).layout == drained.layout
    assert told(seat(nodes, hosts, after=drained)) == told(first)
    assert seat(["a", draining("s")], hosts, after=seat(["a", standby("s")], hosts)).kept
    assert not seat(["a", "s"], hosts, after=seat(["a", standby("s")], hosts)).kept
    assert told(seat([draining("a"), *nodes[1:]], hosts, after=first)).startswith("b 0:12")
