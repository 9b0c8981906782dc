"""Every stored record, cut short, edited or of a newer format: its reader ends well, or with a finding."""

import json
import os
import random
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from flodl_deploy.records import Records
from flodl_deploy.supply import wheelhouses
from flodl_deploy.supply.models import hub
from flodl_deploy.supply.models.gguf import local
from flodl_modules.module_utils import joining
from flodl_modules.module_utils.agent import activity, admission, join, offer, secrets, supervisor
from flodl_modules.module_utils.base import entry, installed, isolate, ledger, owned, port
from flodl_modules.module_utils.base.files import digest, locked, read_json, sha256_file, write_json
from flodl_modules.module_utils.base.findings import Refusal, damaged_records, refuse
from flodl_modules.module_utils.base.gpu_faults import read_faults
from flodl_modules.module_utils.base.layout import own_ports
from flodl_modules.module_utils.deploy import services, written
from flodl_modules.module_utils.image import boot
from flodl_modules.module_utils.image.record import Image, Places
from flodl_modules.module_utils.install import environment, release
from flodl_modules.module_utils.install.hub import Downloader
from flodl_modules.module_utils.libtorch import store
from flodl_modules.module_utils.libtorch.fetch import Checksums
from flodl_modules.module_utils.network import settings as network
from flodl_modules.module_utils.network.hub import Hub, Lease, Leases
from flodl_modules.module_utils.script import prepare
from flodl_modules.module_utils.script.record import Script, ScriptStore
from flodl_modules.module_utils.script.workspace import Workspace
from flodl_modules.module_utils.source import fetch, kept, work
from flodl_modules.module_utils.source.order import Folder
from flodl_modules.module_utils.versions import good
from flodl_modules.module_utils.versions.pin import Pin, Version
from flodl_runtime.links import certificates
from flodl_runtime.named_keys import NamedKeys
from flodl_runtime.training.copies import folder as copies
from flodl_runtime.training.messages import Report
from flodl_runtime.training.outputs import Outputs
from flodl_runtime.training.rank_runner import RankRunner
from flodl_runtime.training.run import Participant, RunTerms, TrainingRun
from tests.deploy.project import Project

from . import test_records
from .test_records import edits

site = test_records.site
FAULT = refuse("code", "cause", "fix").to_json()
STAMPS = {"stamps": {".": {"file": [9, 1]}}}
SCRIPT = {"script": asdict(Script("t.py", "s", ["torch"], "tree", args=["-v"])), "environments": {"cpu": "e"}}
VERSION = Version(*SCRIPT.values(), ["-v"], {"A": "1"}, "cpu", None, None, None, "shared", ["sh"])
STATUS = {"pid": 6, "child": 7, "release": "r", "port": 1, "failures": 1, "fault": FAULT, "stop_timeout": 1}
NEWS = {"pid": 7, "attempt": 2, "phase": "resting", "fault": FAULT, "binary": "/b", "via": ["127.0.0.1", 1]}
RUN = {"number": 1, "phase": "training", "epoch": 1, "forming": "f", "failures": 0, "traceback": ""}
RUN |= {"seats": [asdict(Participant("a", "i", 1, "v"))], "error": FAULT["findings"][0]}
STATE = {"cwd": ".", "tree": "t", "libtorch": "l", "args": ["-v"], "run": None, "commit": "c"}
BUILD = {"kept": "k", "binary": "b", "listing": "l", "files": {"b": "0"}, "stamps": {}, "state": STATE}
TENSOR = {"file": "w", "start": 0, "stop": 2, "dtype": "F16", "shape": [1]}
DESCRIPTION = {"small": [], "files": {"w": {"size": 2, "sha256": "0"}}, "tensors": {"t": TENSOR}}
NETWORK = network.NetworkSettings("lab", "a", "10.9.0.0/24", 1, 1280, True, ["a"])
TREE = installed.Entry(installed.TREE, "/w", "lab/a", "a", {"mount": "/"})


def agents(site):
    found = admission.standing(site.layout)
    return found, services.is_training(site), own_ports(site.account, None, "lab", "a")


def weights(site):
    known, file = ledger.Ledger(site.layout.root / "ledger.json"), Path("/")
    found = known.hash_of(file), known.last_hash(file), known.is_in_doubt(file), {**(known.parts(file) or {})}
    return found, written.written_in_store(site.layout.root)


def leases(site):
    stored = network.read_record(site.layout.root / "net.json", {"state": Hub.STORED})
    return Leases(NETWORK.subnet, stored.get("state", ()), 0).to_json()


def places(site):
    return Places("lab", site.layout.root)


def source(site):
    return Folder(site.layout.root / "source")


def agent(site):
    spec = {"module": "m", "env": {}, "settings": {}}
    write_json(site.layout.current / "release.json", {"services": {"join": spec}})
    return supervisor._Supervisor(site.layout, "join")


# By its path below the host's folder: a sound record, and what reads and uses it.
RECORDS = {
    "state/keys.json": (
        {"keys": {"ada": [1, False]}},
        lambda site: [one.at + 1 for one in NamedKeys(site.layout.state / "keys.json").issues.values()],
    ),
    "state/outcome.json": (
        asdict(Report("ended", "f")),
        lambda site: RankRunner(site.layout, None, None, 0).report.status + 1,
    ),
    "state/run.json": (
        {"run": RUN, "terms": asdict(RunTerms("id", files={"a": "0"}, shared=["s"]))},
        lambda site: TrainingRun.read(site.layout.state / "run.json").number + 1,
    ),
    "state/pin.json": (
        {"pin": asdict(Pin("run", VERSION, {"a": "0"}, None, {"A": "1"}, "s"))},
        lambda site: good.spared(site.layout),
    ),
    "state/good.json": (
        {"release": "r", "program": {"script/records/k.json": SCRIPT}, "libtorch": None},
        lambda site: (good.spared(site.layout), good.last_good(site.layout)),
    ),
    "state/outputs.json": (
        {"runs": [{"id": "id", "folders": {"run": {"path": "/absent", "since": 1, "shared": None}}}]},
        lambda site: list(Outputs(site.layout)._listing("id", set(), {})),
    ),
    "state/identity.json": ({"identity": "i"}, lambda site: offer.node_identity(site.layout) + ""),
    "state/hold.json": ({"until": 1.5}, lambda site: port.HoldMarker(site.layout.state).is_valid),
    "run/join.status": (STATUS, agents),
    "run/join.progress": (
        NEWS | {"uses": ["tree"]},
        lambda site: (agents(site), ScriptStore(site.layout).spare([])),
    ),
    "run/join.fault": (FAULT, lambda site: supervisor._lacks_memory(agent(site)._fault(1, 0))),
    "run/join.health": (
        {"findings": FAULT["findings"]},
        lambda site: [one.code + "" for one in read_faults(site.layout.service_file("join", "health"))],
    ),
    "current/secrets.json": (
        {"values": {"OUR_KEY": "value"}},
        lambda site: secrets.read_secrets(site.layout.current, ["OUR_KEY"])["OUR_KEY"] + "",
    ),
    "current/credentials.json": (
        {"certificate": "c", "key": "k", "hosts": "h"},
        lambda site: joining.credentials_of(site.layout).hosts + "",
    ),
    "current/seal.json": (
        {"files": {"other": "0"}},
        lambda site: (
            release.require_intact_settings(site.layout.current / "join.json"),
            release.release_faults(site.layout.current),
            owned.written_in(site.layout.current),
        ),
    ),
    "flodl-env.json": (
        {**STAMPS, "python": os.path.realpath("/bin/sh"), "standalone": None},
        lambda site: (environment.environment_faults(site.layout.root), owned.written_in(site.layout.root)),
    ),
    ".flodl-stamps.json": (STAMPS, lambda site: prepare._is_whole(site.layout.root)),
    ".flodl-written.json": ({"written": {"a": "folder"}}, lambda site: owned.written_in(site.layout.root)),
    ".receipt.json": (
        {"sha256": "0", **STAMPS},
        lambda site: store.receipt(site.layout.root) and store.unpacked_identity("cpu", site.layout.root),
    ),
    ".checksums.json": (
        {"files": {"a.zip": {"sha256": "0", "stamp": [1, 2]}}},
        lambda site: Checksums(site.layout.root / ".checksums.json").knows(
            SimpleNamespace(name="a.zip", sha256="0")
        ),
    ),
    "ledger.json": (
        {"files": {"/": {"sha256": "0", "stamp": [1, 2], "ctime": 3, "parts": {"t": "0"}}}},
        weights,
    ),
    "file.json": (
        {"size": 1, "sha256": "0"},
        lambda site: Downloader(site.layout.root, None, 1)._resumed("file"),
    ),
    f"{digest(TREE.site)}-tree-{digest(TREE.name)}.json": (
        {"entry": asdict(TREE)},
        lambda site: [
            one.path / one.facts["mount"] for one in installed.Record(site.layout.root, "").entries("tree")
        ],
    ),
    "script/records/k.json": (SCRIPT, lambda site: ScriptStore(site.layout).spare(["k"])),
    "script/written.json": (
        {"folder": "run", "files": {"a": "0"}},
        lambda site: Workspace(ScriptStore(site.layout), VERSION).files(),
    ),
    "source/records/build.json": (
        BUILD | {"manifest": {"bin": "b", "args": []}},
        lambda site: (
            kept.whole_record(source(site)),
            kept.build_of(source(site), kept.build_record(source(site))),
        ),
    ),
    "source/records/fetched.json": (
        {"written": {"a": "folder"}},
        lambda site: fetch.written_in_fetched(source(site)),
    ),
    "source/records/made-work.json": (
        {"written": {"a": "folder"}, "next": {"b": "folder"}, "strays": ["c"]},
        lambda site: work.written_in_work(source(site)),
    ),
    ".flodl-state": (
        {
            "serial": 1,
            "base": {"a": "1:2:i"},
            "kept": {"a": ["1:2:i"]},
            "wanted": {},
            "first": True,
            "left": None,
        },
        lambda site: copies.Folder(site.layout.root, "i").state.get("serial", 0) + 1,
    ),
    "usr/local/lib/flodl/lab/image.json": (
        Image("lab", "torch", "op", "/home", {"cpu": {}}, ["token"]).to_json(),
        lambda site: [(image := Image.read(places(site))).layout(one) for one in ["cpu"]] + [*image.awaits],
    ),
    "var/lib/flodl/lab/identity.json": (
        {"machine": digest(["flodl-deploy identity", ""]), "name": "n"},
        lambda site: boot.own_name(places(site), "clone"),
    ),
    "settings.json": (
        {"version": "v", "settings": NETWORK.to_json()},
        lambda site: (found := network.NetworkSettings.installed("lab")) and found.port + 1,
    ),
    "net.json": ({"state": [asdict(Lease("k", "b", "10.9.0.2", ["192.0.2.1"]))]}, leases),
    # Those of the control node.
    "access.before.json": (
        {"ssh": None, "python": None, "key": "k", "api_key": None, "origin": None},
        lambda site: Records(site.layout.root).roll_back("0" * 32, generated=False),
    ),
    wheelhouses.CONTENTS: (
        {"files": {"file": [4, "0"]}},
        lambda site: wheelhouses.cached_files(site.layout.root),
    ),
    f"models/m/c/{hub.DESCRIPTION}": (
        DESCRIPTION | {"whole_tokenizer": True},
        lambda site: hub.Hub("m", site.layout.root, 1)._stored("c"),
    ),
    f"gguf/{hub.DESCRIPTION}": (
        hub.with_digest({"format": 1, "hashes": {}, "links": [], "tensors": {"t": TENSOR}}),
        lambda site: local._is_described(site.layout.root / "gguf"),
    ),
}
# What the processes of two releases read of each other.
OF_ANY_FORMAT = ("run/", "state/hold.json")


@pytest.fixture
def host(site, monkeypatch):
    """One whose agent runs, with the files that some readers look at before they use their record."""
    layout = site.layout
    write_json(layout.service_file("join", "status"), STATUS)
    write_json(layout.root / "access.json", {"ssh": None, "python": None})
    (layout.root / "file").write_text("four")
    for folder in ("bin", "source/work", "script/run", "script/trees/tree"):
        (layout.root / folder).mkdir(parents=True)
    (layout.root / "bin/python").symlink_to("/bin/sh")
    monkeypatch.setattr(network.Names, "folder", layout.root)
    credentials = certificates.command_credentials("0" * 32)  # which take long to derive
    monkeypatch.setattr(certificates, "command_credentials", lambda _: credentials)
    monkeypatch.setattr(damaged_records, "is_collected", True)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with locked(layout.service_file("join", "lock"), 0):
        yield site


def outcome(host, name, text):
    """The codes of what the user is told when the record holds this."""
    file = host.layout.root / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    damaged_records.clear()
    try:
        RECORDS[name][1](host)
    except Refusal as refusal:
        return {one.code for one in refusal.findings}
    return {"record-damaged"} if str(file) in damaged_records else set()


@pytest.mark.parametrize("name", RECORDS)
def test_no_damage_crashes_a_reader_or_goes_untold(host, name):
    record, rng = {"format": 1, **RECORDS[name][0]}, random.Random(name)
    whole, once = json.dumps(record), list(edits(record))
    assert outcome(host, name, whole) == set()

    for text in ["", "[" * 100_000, "[]", "null", *(whole[: rng.randrange(len(whole))] for _ in range(3))]:
        assert outcome(host, name, text), text[:200]
    twice = [rng.choice(list(edits(one))) for one in rng.sample(once, 10)]
    for edited in [*once, *twice, {**record, "unknown": 7}]:
        assert "internal-error" not in outcome(host, name, json.dumps(edited))

    newer = json.dumps({**record, "format": 2})
    assert outcome(host, name, newer) == (set() if name.startswith(OF_ANY_FORMAT) else {"newer-format"})
    assert (host.layout.root / name).read_text() == newer


def test_a_host_whose_records_of_a_job_are_unreadable_counts_as_training(host):
    layout = host.layout
    with locked(layout.service_file("controller", "lock"), 0):
        layout.service_file("join", "progress").write_text('{"pha')
        write_json(layout.state / "run.json", {"run": 7})
        assert (
            services.is_training(host) and activity._is_training(layout) and activity.controlled_job(layout)
        )


@pytest.mark.parametrize("name", ["run/join.progress", "state/pin.json"])
def test_no_script_is_pruned_while_a_record_of_its_run_is_unreadable(host, name):
    store, file = ScriptStore(host.layout), host.layout.root / name
    assert store.spare([]) == [store.trees / "tree"]

    write_json(file, [])

    assert store.spare([]) == []


def test_the_record_of_a_fetch_is_no_damaged_script(host):
    store = ScriptStore(host.layout)
    write_json(Folder(store.root).record("fetched"), {"written": {}})
    damaged_records.clear()

    assert store.spare([]) == [store.trees / "tree"] and not damaged_records


def test_unreadable_progress_is_no_job_where_no_agent_runs(site):
    write_json(site.layout.service_file("join", "progress"), [])

    assert not services.is_training(site) and not good.is_behind(site.layout)


def test_an_agent_restores_its_status(host):
    running, file = agent(host), host.layout.service_file("join", "status")
    running._publish(child=7)
    file.write_text("{")
    os.utime(file, (1, 1))

    running._restore_status()

    assert host.layout.running()["join"]["child"] == 7


def test_an_agent_whose_settings_are_damaged_records_why(host):
    file = host.layout.releases / "r/join.json"
    write_json(file, {"recipe": {}})
    write_json(file.with_name("seal.json"), {"files": {file.name: sha256_file(file)}})
    file.write_text('{"recipe": 7}')

    with pytest.raises(SystemExit, match="2"):
        join._serve(file)

    assert read_json(host.layout.service_file("join", "fault"))["findings"][0]["code"] == "release-damaged"


def test_a_modules_result_names_what_its_child_process_has_met(host, monkeypatch):
    file, results = host.layout.state / "services.json", []
    write_json(file, {"services": 7})
    damaged_records.clear()
    monkeypatch.setenv("PATH", os.environ["PATH"])
    monkeypatch.setattr(entry.gc, "freeze", lambda: None)
    module = SimpleNamespace(exit_json=lambda **result: results.append(result))

    entry.finish(module, lambda: isolate.isolated(lambda: {"found": services.installed(host)}))

    assert results == [{"found": {}, "damaged_records": [str(file)]}]


ACTION = """
from pathlib import Path
from flodl_deploy.records import Records
from flodl_modules.plugin_utils.action import ClusterAction

class ActionModule(ClusterAction):
    def act(self):
        Records(Path("%s")).access()
        return self.call("status", cluster="lab", host="a", home="%s")
"""


@pytest.mark.slow
def test_a_playbook_warns_once_of_a_record_on_a_host_and_on_the_control_node(host, tmp_path):
    project, layout = Project(tmp_path, None), host.layout
    files = {"a": layout.service_file("join", "status"), "The control node": layout.root / "access.json"}
    for file in files.values():
        file.write_text("{")
    (tmp_path / "action_plugins").mkdir()
    (tmp_path / "action_plugins/ask.py").write_text(ACTION % (layout.root, layout.flodl_home))
    play = {"hosts": "a", "gather_facts": False, "tasks": [{"ask": {}}, {"ask": {}}]}
    play["vars"] = {"ansible_connection": "local", "ansible_python_interpreter": sys.executable}
    (tmp_path / "play.yml").write_text(json.dumps([play]))

    said = project.run("ansible-playbook", "-i", "a,", "play.yml").stderr

    assert said.count("[record-damaged]") == 2, said
    assert all(f"{place}: {file} is damaged" in said for place, file in files.items()), said
