"""A stored record that was damaged or edited by hand is named, and crashes none of its readers."""

import json
from pathlib import Path

import pytest

from flodl_deploy.cli.controller import login_of
from flodl_deploy.cli.views import print_runs
from flodl_deploy.config import Cluster, Controller
from flodl_deploy.fleet.roster import LocalRoster
from flodl_deploy.records import Records, origin_of
from flodl_modules.module_utils.agent.supervisor import supervise
from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.files import write_atomically, write_json
from flodl_modules.module_utils.base.findings import Finding
from flodl_modules.module_utils.base.gpu_faults import record_faults
from flodl_modules.module_utils.base.layout import ABSENT, Layout, has_shape
from flodl_modules.module_utils.base.owned import take_back
from flodl_modules.module_utils.base.runs import read_runs, record_runs
from flodl_modules.module_utils.base.site import Site
from flodl_modules.module_utils.data.keeper import remove_kept
from flodl_modules.module_utils.deploy.services import installed
from flodl_modules.module_utils.deploy.written import written_in_host
from flodl_modules.module_utils.versions.good import known_programs, last_good
from flodl_runtime.training.history import History

RUN = {"run": 1, "host": "a", "outcome": "failed", "at": 1.5, "cause": "why", "lines": ["last"]}
RUN["ranks"] = [{"rank": 0, "exit": 1}]


def edits(value):
    """The value with any one part deleted, or replaced by one of another type."""
    yield from (other for other in (None, 7, "text", [7], {"key": 7}) if type(other) is not type(value))
    if isinstance(value, dict):
        for key, part in value.items():
            yield {name: one for name, one in value.items() if name != key}
            yield from ({**value, key: edited} for edited in edits(part))
    elif isinstance(value, list) and value:
        yield from ([edited, *value[1:]] for edited in edits(value[0]))


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FLODL_HOME", str(tmp_path / "home"))
    account = service_account(None)
    return Site("lab", "a", account, Layout.of(account, None, "lab", "a"))


def survives_every_edit(file, record, read, capsys):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(record))
    read()
    assert capsys.readouterr().err == ""
    for text in ['{"cut short', *map(json.dumps, edits(record))]:
        file.write_text(text)
        read()
    assert capsys.readouterr().err.count(f"{file} is damaged, and counts as missing. [record-damaged]") == 1


def test_the_list_of_runs_is_shown_and_goes_on(site, capsys):
    state = site.layout.state
    record = {"format": 1, "workload": "flodl", "runs": [RUN]}
    survives_every_edit(state / "runs.json", record, lambda: print_runs(read_runs(state, "flodl")), capsys)

    write_json(state / "runs.json", {**record, "runs": [{"host": "a"}]})
    record_runs(state, "flodl", [RUN])
    assert read_runs(state, "flodl") == [RUN]


def test_the_controllers_history(site, capsys):
    past = {"run": 1, "id": "x", "outcome": "done", "exit": 0, "cause": "", "began": 1.5, "hosts": ["a"]}
    record = {"runs": [past | {"source": ".", "args": ["-v"], "folder": "a:/run"}]}

    def read():
        history = History(site.layout.state)
        return [history.log_of(history.find("id", one["id"])) for one in history.runs]

    survives_every_edit(site.layout.state / "history.json", record, read, capsys)


@pytest.mark.parametrize(
    ("name", "record", "read"),
    [
        ("services", {"services": {"join": "process"}}, lambda site: sorted(installed(site).values())),
        (
            "good",
            {
                "release": "r",
                "program": {"source/records/build.json": {"kept": "k"}},
                "next": {"release": "s", "program": {}},
            },
            lambda site: (last_good(site.layout), known_programs(site.layout)),
        ),
    ],
)
def test_a_hosts_state(site, capsys, name, record, read):
    survives_every_edit(site.layout.state / f"{name}.json", record, lambda: read(site), capsys)


def test_a_mount_whose_record_is_damaged_counts_as_none(site):
    write_json(site.layout.state / "data.json", {"format": 1, "point": "/mnt"})
    assert remove_kept(site, check=True) == []


def test_the_control_nodes_way_to_the_controller(site, capsys):
    cluster = Cluster(Path("/c.yml"), controller=Controller("a", "a"))
    record = {"format": 1, "ssh": ["--", "a"], "python": "python3", "origin": origin_of(cluster)}

    def read():
        login = login_of(cluster, cluster.controller)
        return [*(login["ssh"] or ())], login["python"]

    survives_every_edit(Records.of(cluster).folder / "access.json", record, read, capsys)


def test_the_control_nodes_roster(site, capsys):
    cluster = Cluster(Path("/c.yml"))
    LocalRoster(cluster, ()).save()
    (file,) = site.layout.flodl_home.rglob("roster-*.json")
    record = json.loads(file.read_text()) | {"ways": {"key": {"options": ["Port=2"]}}}

    def read():
        return [[*way.get("options", ())] for way in LocalRoster(cluster, ()).ways.values()]

    survives_every_edit(file, record, read, capsys)


@pytest.mark.parametrize("text", ["", "{}", '{"services": {"join": {"env": {}, "settings": {}}}}'])
def test_an_agent_logs_that_its_manifest_is_damaged(site, text):
    write_atomically(site.layout.current / "release.json", text)
    with pytest.raises(SystemExit, match="2"):
        supervise(site.layout, "join")
    assert "[record-damaged]\nFix: Run `fdl-deploy up`" in site.layout.log("join").read_text()


def test_a_missing_key_is_not_a_null():
    assert [has_shape({}, {"key": one}) for one in (None, ABSENT)] == [False, True]
    assert [has_shape({"key": None}, {"key": one}) for one in (None, ABSENT)] == [True, False]


def test_a_purge_takes_the_record_of_a_sick_card_too(site):
    record_faults(site.layout.service_file("join", "health"), [Finding("gpu-xid", "cause", "fix")])
    remains = take_back(site.layout.root, written_in_host(site.layout), check=False)
    assert (remains.others, site.layout.root.exists()) == ([], False)
