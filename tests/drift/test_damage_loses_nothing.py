"""What the next write or pruning does after a record was damaged."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from flodl_deploy.config import Cluster
from flodl_deploy.fleet.roster import Entry, LocalRoster, Login
from flodl_modules.module_utils.base.files import digest, locked, read_json, write_json
from flodl_modules.module_utils.base.findings import damaged_records
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.ledger import Ledger
from flodl_modules.module_utils.base.runs import read_runs, record_runs
from flodl_modules.module_utils.data import keeper
from flodl_modules.module_utils.deploy.services import ensure_services
from flodl_modules.module_utils.libtorch.archive import BadArchive
from flodl_modules.module_utils.libtorch.claims import USES, VARIANT, Claims
from flodl_modules.module_utils.libtorch.fetch import Checksums
from flodl_modules.module_utils.libtorch.store import write_receipt
from flodl_modules.module_utils.system.services import PROCESS
from flodl_runtime.named_keys import NamedKeys
from flodl_runtime.training.history import History
from flodl_runtime.training.outputs import Outputs
from flodl_runtime.training.run import RunTerms, TrainingRun

from . import test_records
from .test_records import RUN

site = test_records.site


def test_a_bad_key_loses_no_other_and_revives_none(tmp_path):
    file = tmp_path / "keys.json"
    write_json(file, {"keys": {"ada": [1, False], "bob": [2, True], "eve": "bad"}})

    NamedKeys(file).merge({"bob": [2, False], "eve": [3, False]})  # the copy of a stage that was away

    assert read_json(file)["keys"] == {"ada": [1, False], "bob": [2, True], "eve": [3, False]}
    assert str(file) in damaged_records


def test_a_bad_run_loses_no_other(site):
    state = site.layout.state
    History(state).note(TrainingRun(1, terms=RunTerms("one")), [])
    record_runs(state, "flodl", [RUN])
    folders = {"run": {"path": "/absent", "since": 1, "shared": None}}
    write_json(state / "outputs.json", {"runs": [{"id": "one", "folders": folders}]})
    for file in state.iterdir():
        record = read_json(file)
        write_json(file, {**record, "runs": [{"id": 7}, *record["runs"]]})

    History(state).note(TrainingRun(2, terms=RunTerms("two")), [])
    record_runs(state, "flodl", [{**RUN, "run": 2}])

    assert [one["run"] for one in (*History(state).runs, *read_runs(state, "flodl"))] == [1, 2, 1, 2]
    answer = Outputs(site.layout).answer({"for": "listing", "run": "one", "have": []}, {})
    assert list(map(json.loads, answer)) == [{"folder": "run", "shared": None}, {"done": True}]


def test_a_bad_hash_loses_no_other(tmp_path):
    file, old, new = (tmp_path / name for name in ("ledger.json", "old", "new"))
    old.touch()
    new.touch()
    write_json(file, {"files": {str(old): {"sha256": "0"}, "bad": 7}})

    with pytest.raises(BadArchive):
        Checksums(file).check(SimpleNamespace(name=str(old), sha256="1", source="a mirror"), ())
    Ledger(file).record(new)

    assert Ledger(file).last_hash(old) == "0"


@pytest.mark.parametrize("ways", [7, [7], {"key": {"options": 7}}])
def test_a_bad_way_to_a_host_loses_no_host(site, ways):
    cluster, entry = Cluster(Path("/c.yml")), Entry("a", "op", "/home", "m", Login("a"))
    local = LocalRoster(cluster, ())
    local.roster.put(entry)
    local.save()
    (file,) = site.layout.flodl_home.rglob("roster-*.json")
    write_json(file, {**read_json(file), "ways": ways})

    LocalRoster(cluster, ()).save()

    assert list(LocalRoster(cluster, ()).roster) == [entry]


def test_a_job_outlives_a_redeploy_whose_list_of_services_is_damaged(site):
    layout, manifest = site.layout, {"services": {"join": {"settings": {}}}}
    write_json(layout.state / "services.json", {"services": {"join": 7}})
    write_json(layout.service_file("join", "status"), {"child": 7, "release": "old"})
    write_json(layout.service_file("join", "progress"), {"pid": 7, "phase": "training"})

    with locked(layout.service_file("join", "lock"), 0):
        changes = ensure_services(site, digest(manifest), PROCESS, manifest=manifest, check=True)

    assert changes == (["activate the new release", "set up join as a plain process"], [])


def test_no_libtorch_is_pruned_while_another_hosts_claim_is_damaged(tmp_path):
    name, ours, theirs = "precompiled/cpu", Claims(tmp_path, "lab/a"), Claims(tmp_path, "lab/b")
    write_receipt(tmp_path / name, "0")
    ours._common.note(VARIANT, name, replaced=False)
    assert ours.spare() == [tmp_path / name]

    theirs.record.note(USES, name)
    theirs.record.file(theirs.record.own()[0]).write_text("{")

    assert ours.spare() == []


def test_a_mount_stays_while_a_running_clusters_record_of_its_own_is_damaged(site, monkeypatch):
    other, point = Layout.of(site.account, None, "other", "a"), site.layout.root / "data"
    monkeypatch.setattr(keeper, "is_running", lambda units: False)
    with locked(other.service_file("join", "lock"), 0):
        assert not keeper._is_shared(site, point)
        write_json(other.state / "data.json", {"point": str(point), "kind": 7})
        assert keeper._is_shared(site, point)
