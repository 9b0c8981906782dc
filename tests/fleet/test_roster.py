"""The roster's copies, without hosts."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.config import Cluster, Host, Ssh
from flodl_deploy.fleet.roster import GONE, LEFT, PRESENT, RETIRED, Entry, LocalRoster, Login, Roster
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.machine import this_machine
from flodl_modules.plugin_utils.fleet.entries import entry_of, settings_for, way_of


def entry(name, **changes):
    return replace(Entry(name, "op", "/home/op/.flodl", f"machine {name}", Login(name)), **changes)


def roster_of(*names, head=""):
    roster = Roster()
    roster.follow([entry(name, head=head) for name in names], names)
    return roster


def states(roster):
    return [(one.name, one.state) for one in roster]


def test_a_host_leaves_by_the_file_and_never_by_the_limit():
    roster = roster_of("a", "b", "c")
    before = roster.text()
    roster.follow([entry("a")], "abc")
    assert roster.text() == before
    roster.follow([entry("a")], "ab")
    assert states(roster) == [("a", PRESENT), ("b", PRESENT), ("c", LEFT)]
    roster.follow([entry("c")], "abc")
    assert roster.having(LEFT) == []


@pytest.mark.parametrize("change", [{"home": "/srv"}, {"user": "svc"}, {"machine": "new"}])
def test_another_place_under_the_same_name_is_another_entry(change):
    roster = roster_of("a")
    roster.follow([entry("a", **change)], "a")
    assert (roster.having(LEFT), roster.having(PRESENT)) == ([entry("a", state=LEFT)], [entry("a", **change)])


def test_a_stale_copy_brings_back_no_host_even_if_its_clock_is_ahead():
    stale = Roster([entry("a", version=10**15)])
    fresh = Roster(stale)
    fresh.put(entry("a"), GONE)
    stale.merge(fresh)
    assert states(stale) == [("a", GONE)]


ENTRIES = st.builds(
    entry,
    st.sampled_from("abc"),
    state=st.sampled_from([PRESENT, LEFT, RETIRED, GONE]),
    version=st.integers(0, 3),
)


@given(st.lists(ENTRIES), st.randoms())
def test_copies_agree_in_whatever_order_they_meet(entries, random):
    text = Roster(entries).text()
    random.shuffle(entries)
    assert Roster(entries).text() == text == Roster.parse(text, "h1").text()


@pytest.mark.parametrize(
    "damage",
    [
        {"login": {"host": "-oProxyCommand=true"}},
        {"login": {"host": "a", "user": "$(true)"}},
        {"login": {"host": "a", "port": "22 -v"}},
        {"login": {"host": "a", "options": ["ProxyCommand=true"]}},
        {"ends": [{"host": "a b"}]},
        {"name": "{{ 1 }}"},
        {"home": "relative"},
        {"user": None},
        {"become": "yes"},
        {"version": "9"},
    ],
    ids=str,
)
def test_a_damaged_entry_is_left_out(damage):
    text = json.dumps({"format": 1, "hosts": [{**asdict(entry("a")), **damage}, asdict(entry("b")), 7]})
    assert states(Roster.parse(text, "h1")) == [("b", PRESENT)]


def test_a_damaged_copy_is_none_and_a_newer_one_is_refused():
    for text in (None, "", "[]", '{"format": "1"}', '{"format": 1, "hosts": 3}', "[" * 100_000):
        assert list(Roster.parse(text, "h1")) == []
    with pytest.raises(Refusal, match="newer-format"):
        Roster.parse('{"format": 3}', "h1")


def test_another_cluster_of_the_same_name_is_told_apart():
    roster = roster_of("a", "b", "c", head="a:1337")
    assert roster.strangers({"b"}, {"a:1337"}) == roster.strangers({"a", "b", "c"}, {"b:1337"}) == []
    assert roster.strangers({"b", "x"}, {"x:1337"}) == ["a", "c"]


def test_the_control_nodes_copy_follows_deploy_home_and_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("FLODL_HOME", raising=False)
    cluster = Cluster(tmp_path / "fdl.cluster.yml")
    local = LocalRoster(cluster, [])
    local.roster.put(entry("a"))
    local.save()
    for home in ("~/one", "~/two", None, "~/one"):
        local = LocalRoster(cluster := replace(cluster, home=home), [])
        assert states(local.roster) == [("a", PRESENT)]
        local.save()
        assert len([file for file in tmp_path.rglob("roster-*") if not file.is_symlink()]) == 1

    assert list(LocalRoster(replace(cluster, path=tmp_path / "other.yml"), []).roster) == []
    assert list(LocalRoster(cluster, ["staging.ini"]).roster) == []
    monkeypatch.setenv("FDL_ENV", "staging")
    assert list(LocalRoster(cluster, []).roster) == []
    local.discard()
    assert list(tmp_path.rglob("roster-*")) == []


def test_an_entry_leads_back_to_its_host_and_holds_no_secret():
    options = ("ProxyJump=gate", "ProxyCommand=sshpass -p hunter2 ssh -W %h:%p gate")
    host, cluster = Host("a", "a", Ssh("10.0.0.5", "op", 2222, Path("/key"), options)), Cluster(Path("f"))
    variables = {
        "ansible_host": "10.0.0.5",
        "ansible_port": "2222",
        "ansible_user": "op",
        "ansible_become": True,
    }
    variables |= {"ansible_become_password": "hunter2", "ansible_python_interpreter": "/opt/python"}
    made = entry_of(
        cluster, host, variables, {"user": "svc", "flodl_home": "/srv", "machine": "m", "marks": []}
    )
    way = way_of(cluster, host, variables)

    settings = settings_for(cluster, made, way)

    assert "hunter2" not in json.dumps([asdict(made), way]) and "gate" not in Roster([made]).text()
    assert "ProxyJump=gate" in settings["ansible_ssh_common_args"]
    wanted = {"host": "10.0.0.5", "port": 2222, "user": "op", "become": True, "private_key_file": "/key"}
    assert {name: settings[f"ansible_{name}"] for name in wanted} == wanted
    assert settings["ansible_python_interpreter"] == "/opt/python"


def test_a_host_is_local_only_to_its_own_machine():
    kinds = [
        settings_for(Cluster(Path("f")), entry("a", local=True, machine=machine), {})["ansible_connection"]
        for machine in (this_machine(), "another")
    ]
    assert kinds == ["local", "ssh"]
