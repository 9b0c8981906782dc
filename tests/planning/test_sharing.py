"""Several pipelines on the same hosts."""

import functools
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_deploy.config import Cluster, Controller, Pipeline
from flodl_deploy.planning.assignment import Assignment
from flodl_deploy.planning.deployed import with_retired
from flodl_deploy.planning.layout_record import record_of
from flodl_deploy.planning.sharing import assign_together
from flodl_modules.module_utils.base.findings import Refusal

from .support import GB, gpu, host, model, node, told

RESERVE = 0.5 * GB


def cluster_of(*pipelines):
    return Cluster(Path("fdl.cluster.yml"), controller=Controller("z", "z")).with_pipelines(*pipelines)


def pipeline(nodes, name="lab/model", **more):
    return Pipeline(name, tuple(node(one) if isinstance(one, str) else one for one in nodes), **more)


def share(hosts, *wanted, after=()):
    """Each of `wanted` is a list of nodes and a model's shape. `after` are the assignments that run now."""
    reports = {name: one if isinstance(one, dict) else host(one) for name, one in hosts.items()}
    records = [record_of(one.placement, one.layout) for one in after]
    first, *others = [{"placement": record} for record in records] or [{}]
    surveys = {name: {"agents": {}, "manifest": {**first, "other_pipelines": others}} for name in reports}
    for stage in (stage for one in after for stage in one.layout.stages):
        surveys[stage.node.host]["agents"][stage.service] = {"child": 1, "rss": 0}

    def assign(one, shape, shared):
        return Assignment.of(cluster_of(one), shape, reports, surveys, records, {}, None, shared)

    pipelines = [(pipeline(nodes), shape) for nodes, shape in wanted]
    asked = [(one, functools.partial(assign, one, shape)) for one, shape in pipelines]
    return assign_together(asked, reports, surveys, {})


def drawn(assignments):
    """Each host's RAM, with every cache full."""
    total = Counter()
    for one in assignments:
        capacity = one.placement.capacity
        for stage in one.layout.stages:
            total[stage.node.host] += capacity.drawn(capacity.sized(stage, stage.blocks))
    return total


def test_two_models_that_each_fit_a_host_alone_are_refused_together():
    assert share({"a": 3.5}, (["a"], model()))
    with pytest.raises(Refusal, match=r"The other pipelines take \d\.\d+ GB of a") as caught:
        share({"a": 3.5}, (["a"], model()), (["a1"], model()))
    assert caught.value.findings[0].code == "model-too-large"


def test_the_first_models_cache_leaves_room_for_the_seconds_layers():
    floor = share({"a": 64}, (["a"], model()))[0].layout.stages[0].ram
    ram = (2 * floor + RESERVE) / GB + 0.2

    assert drawn(share({"a": ram}, (["a"], model()), (["a1"], model())))["a"] <= ram * GB - RESERVE


def test_a_model_with_a_choice_of_hosts_gives_way_to_one_with_none():
    wide, pinned = share({"a": 3, "b": 3}, (["a", "b"], model()), (["a1"], model(16)))
    assert (told(wide), told(pinned)) == ("b 0:12", "a1 0:16")


def test_each_node_gets_gpus_of_its_own_and_a_running_one_keeps_its_card():
    hosts = {"a": host(32, gpus=[gpu(index) for index in range(3)])}
    both = ([node("a", "cuda", max_ram_gb=20)], model()), ([node("a1", "cuda")], model())

    (first,) = share(hosts, both[0])
    kept, added = share(hosts, *both, after=[first])

    cards = [[card.name for card in one.layout.stages[0].cards] for one in (first, kept, added)]
    assert kept.kept and cards == [["GPU-0"], ["GPU-0"], ["GPU-1", "GPU-2"]]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.fixed_dictionaries({name: st.integers(2, 12) for name in "abc"}),
    st.lists(
        st.tuples(st.sets(st.sampled_from("abc"), min_size=1), st.integers(2, 16)), min_size=2, max_size=4
    ),
)
def test_any_plan_fits_and_one_more_model_moves_none_of_the_others(hosts, blocks):
    wanted = [
        ([f"{name}{at}" for name in sorted(names)], model(layers))
        for at, (names, layers) in enumerate(blocks)
    ]
    try:
        before = share(hosts, *wanted[1:])
        after = share(hosts, *wanted, after=before)
    except Refusal as refusal:
        assert refusal.findings[0].code == "model-too-large"
        return
    records = [record_of(one.placement, one.layout) for one in after]

    assert all(size <= hosts[name] * GB - RESERVE for name, size in drawn(after).items())
    assert records[1:] == [record_of(one.placement, one.layout) for one in before]
    assert records == [record_of(one.placement, one.layout) for one in share(hosts, *wanted, after=after)]


def test_a_drain_may_take_a_whole_copy_but_not_a_models_last():
    cluster = cluster_of(pipeline(["a"]), pipeline(["b"]), pipeline(["b1"], "lab/other"))

    left = with_retired(cluster, {}, {"a:9100": True})
    assert [(one.nodes[0].addr, one.retired) for one in left.pipelines] == [
        ("b:9100", ("a:9100",)),
        ("b:9101", ("a:9100",)),
    ]
    with pytest.raises(Refusal, match="no node would be left to hold lab/other"):
        with_retired(cluster, {}, {"b:9100": True, "b:9101": True})
