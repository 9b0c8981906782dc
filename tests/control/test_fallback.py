"""The way back from a failed deploy: what is remembered of it, and what a plan makes of that."""

from pathlib import Path

import pytest

from flodl_deploy.config import Cluster
from flodl_deploy.records import Records
from flodl_deploy.redeploy import fallback, require_generated
from flodl_deploy.workloads.torch import require_same_token
from flodl_modules.module_utils.base.files import digest, locked, read_json, remove, write_json
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.install.release import activate
from flodl_modules.module_utils.versions import good

PROGRAMS = {
    "build": ({}, "source/records/build.json", lambda name: {"kept": name}),
    "script": (
        {"script": "key"},
        "script/records/key.json",
        lambda name: {"script": {"tree": name}, "environments": {}},
    ),
}


def switch(layout, **settings):
    manifest = {"services": {"join": {"settings": settings}}}
    write_json(layout.releases / digest(manifest) / "release.json", manifest)
    activate(layout, digest(manifest))
    return digest(manifest)


@pytest.mark.parametrize("kind", PROGRAMS)
def test_the_last_good_program_outlasts_deploys_that_never_came_up(tmp_path, kind):
    (settings, path, record), layout = PROGRAMS[kind], Layout(tmp_path)
    first = switch(layout, **settings)
    write_json(tmp_path / path, record("one"))
    assert good.last_good(layout) is None
    assert good.settle(layout, serves=True, check=False) and not good.settle(layout, serves=True, check=False)

    for name in ("two", "three"):
        switch(layout, **settings, args=name)
        write_json(tmp_path / path, record(name))

    assert good.describe_good(layout) == {"release": first, "workload": "flodl", "controls": False}
    assert good.spared(layout) == {"one"} and "is on trial" in good.pending(layout)[0]
    assert good.restore_program(layout, good.last_good(layout)) == [f"restore the {kind}"]
    assert read_json(tmp_path / path) == record("one")


def test_a_pending_release_is_good_once_its_agent_has_taken_it_up_and_an_idle_host_has_none(tmp_path):
    layout = Layout(tmp_path)
    first = switch(layout)
    good.settle(layout, serves=True, check=False)
    write_json(layout.service_file("join", "status"), {"child": 7, "release": first})
    write_json(layout.service_file("join", "progress"), {"pid": 7, "phase": "dialing"})
    with locked(layout.service_file("join", "lock"), 1):
        second = switch(layout, args="new")
        assert good.settle(layout, serves=True, check=False) and not good.settle(
            layout, serves=True, check=True
        )
        assert good.is_behind(layout) and good.last_good(layout)["release"] == first
    remove(layout.releases / first)
    switch(layout, args="on trial")
    assert good.last_good(layout)["release"] == second

    good.settle(layout, serves=False, check=False)

    assert good.last_good(layout) is None


def test_the_control_node_returns_to_the_old_keys_after_two_runs_that_did_not_end(tmp_path):
    records = Records(tmp_path)
    old = records.keep_token()
    records.keep_access(None, "python3", old, "own key", "old certificate")
    before, tried = records.access(), set()
    for _ in range(2):
        tried.add(new := records.next_token())
        records.begin_switch()
        records.keep_access(None, "python3", new, "another key", "new certificate")
        records.keep_token(new, replace=True)  # the next run takes it over from the controller's host

    records.roll_back(old, generated=True)

    assert len(tried - {old}) == 2
    assert (records.token(), records.access()) == (old, before)
    assert {file.name for file in tmp_path.iterdir()} == {"token", "access.json", "lock"}


@pytest.mark.parametrize(
    ("workload", "ran", "planned", "way_back"),
    [
        ("pipeline", {}, {"a": "new"}, {}),
        ("pipeline", {"a": "old"}, {"a": "old"}, {}),
        ("pipeline", {"a": "old"}, {"a": "new", "b": "new"}, {"a": "old", "b": None}),
        ("pipeline", {"a": "old", "b": "old"}, {"a": "old"}, {"a": "old", "b": "old"}),
        ("torch", {"a": "old"}, {"a": "new"}, {}),
    ],
    ids=["first deploy", "no change", "one more host", "one host less", "another workload"],
)
def test_a_plan_knows_what_each_host_of_a_pipeline_returns_to(workload, ran, planned, way_back):
    goods = {name: {"release": ran[name], "workload": "pipeline", "controls": name == "a"} for name in ran}
    surveys = {name: {"good": goods.get(name), "installed": name in ran} for name in "ab"}
    plan = {"hosts": {name: {"release": release} for name, release in planned.items()}}

    assert fallback(Cluster(Path(), workload=workload), plan, surveys)["hosts"] == way_back


@pytest.mark.parametrize(
    ("workload", "until", "given"),
    [("pipeline", None, True), ("flodl", None, False), ("torch", "ready", False)],
)
def test_new_token_is_refused_where_it_would_do_nothing(workload, until, given):
    with pytest.raises(Refusal, match="conflict"):
        require_generated(Cluster(Path(), workload=workload, until=until), given=given)


def test_a_torch_cluster_changes_its_token_only_as_a_whole():
    surveys = {"a": {"agents": {"join": {}}, "manifest": {"token": "old"}}}
    require_same_token(surveys, "old", ["b"])
    require_same_token(surveys, "new", [])
    with pytest.raises(Refusal, match="limit-splits-cluster"):
        require_same_token(surveys, "new", ["b"])
