"""What a purge removes, and what it must not."""

import itertools
import os
import shutil

import pytest

from flodl_modules.module_utils.base.files import remove, write_atomically, write_json
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.installed import Record
from flodl_modules.module_utils.install.weights import Store
from tests.cohort.test_script import Origins

from .support import contents, deliver, ensure_libtorch, libtorch, overwrite_unnoticeably, purge
from .test_pruning import release

pytestmark = pytest.mark.slow


def test_the_last_cluster_to_go_removes_what_the_first_one_made(disk, site_of, tmp_path):
    first, second, before = site_of("test-a"), site_of("test-b"), contents(disk)
    for site in (first, second):
        weights, variant = deliver(site, disk / "deep/models"), libtorch(site, tmp_path / "mirror")
    deployed = contents(disk)

    foreseen = purge(first, check=True)
    assert contents(disk) == deployed
    assert purge(first) == foreseen

    assert "test-b/h1 may use it" in foreseen["stays"][0]
    assert weights.exists() and (variant / "lib/libtorch.so").exists() and second.layout.root.exists()
    assert not purge(first)["changed"]
    assert [name for name in contents(disk) if "test-a" in name] == []
    assert purge(second, check=True) == purge(second)
    assert contents(disk) == before
    assert not purge(second)["changed"] and contents(disk) == before


def test_workers_with_homes_of_their_own_share_a_libtorch_until_the_last_goes(disk, site_of, tmp_path):
    before, workers = contents(disk), [site_of(host=name, home=name) for name in ("h1", "h2")]
    place = {"mirror": tmp_path / "mirror", "root": disk / "nfs/project"}
    variant = libtorch(workers[0], **place)
    steps = [ensure_libtorch(workers[1], **place, check=check)["steps"] for check in (True, False, True)]
    assert steps == [["share libtorch precompiled/cpu"], ["share libtorch precompiled/cpu"], []]

    purge(workers[0])
    assert variant.exists()
    purge(workers[1])
    assert contents(disk) == before


def test_the_users_files_in_and_beside_our_folders_stay(disk, site_of):
    site = site_of()
    for ckpt_dir in ("old", "new"):
        deliver(site, disk / ckpt_dir)
    own = ["old/model.safetensors", "new/flodl-shards/notes", "home/.flodl/clusters/test-a/hosts/notes"]
    for name in own:
        (disk / name).write_text("mine")

    purge(site)

    assert {name for name, content in contents(disk).items() if content} == set(own)


@pytest.mark.parametrize("moved", ["models", "models/flodl-shards", "home/.flodl/clusters/test-a/hosts/h1"])
def test_nothing_goes_through_a_link_that_has_taken_a_folders_place(disk, site_of, moved):
    site = site_of()
    deliver(site, disk / "models")
    (disk / moved).rename(disk / "kept")
    (disk / moved).symlink_to(disk / "kept")
    kept = contents(disk / "kept")

    (said,) = purge(site)["stays"]

    assert contents(disk / "kept") == kept and "a link or a mount is in the way" in said


def test_a_ckpt_dir_that_was_a_link_from_the_start_is_purged(disk, site_of):
    (disk / "large").mkdir()
    (disk / "models").symlink_to(disk / "large")
    site, before = site_of(), contents(disk)
    deliver(site, disk / "models")
    purge(site)
    assert contents(disk) == before


def test_the_users_own_libtorch_and_pointer_come_back(disk, site_of, tmp_path):
    site = site_of()
    store = site.layout.flodl_home / "libtorch"
    write_atomically(store / "precompiled/cpu/build-version", "2.4.0+cpu\n")
    write_atomically(store / ".active", "builds/mine\n")
    before = contents(disk)
    (libtorch(site, tmp_path / "mirror") / "lib/libtorch.so").write_text("damaged")
    libtorch(site, tmp_path / "mirror")

    stays = purge(site)["stays"]

    (changed,) = store.glob("saved/*/precompiled/*/lib/libtorch.so")
    assert changed.read_text() == "damaged" and any(str(store / "saved") in line for line in stays)
    remove(store / "saved")
    assert contents(disk) == before


def test_a_libtorch_that_the_role_installed_alone_is_the_users(disk, site_of, tmp_path):
    site = site_of()
    libtorch(site, tmp_path / "mirror", for_cluster=False)
    before = contents(disk)
    libtorch(site, tmp_path / "mirror")
    purge(site)
    assert contents(disk) == before


def kept(folder):
    return {name for name, content in contents(folder).items() if content is not False}


def test_a_scripts_sources_go_and_what_it_wrote_stays_whatever_its_place_and_time(disk, site_of):
    site = site_of(cluster="lab", host="a", home=str(disk))
    deliver(site, disk / "models")
    host = Origins(disk)
    for name in ("lib/net.py", "start.ckpt"):
        write_atomically(host.project / name, "shipped")
    host.deploy(train="1")
    run, root = host.form().cwd, site.layout.root
    for stand_in in ("envs/ours", "script/records/key.json"):
        remove(root / stand_in)
    overwrite_unnoticeably(run / "start.ckpt")
    for name in ("out/last.ckpt", "../checkpoints/7.pt", "../../state/7.pt", "lib/__pycache__/net.pyc"):
        write_atomically(run / name, "trained")
        os.utime(run / name, (5, 5))
    write_atomically(site.layout.log("join"), "step 7 loss 0.1")
    before = contents(disk)

    foreseen = purge(site, check=True)
    assert contents(disk) == before and purge(site) == foreseen

    outputs = {"script/run/start.ckpt", "script/run/out/last.ckpt", "script/checkpoints/7.pt", "state/7.pt"}
    assert kept(root) == {*outputs, "logs/join.log"}
    named = {line.partition(" stays")[0] for line in foreseen["stays"]}
    assert named == {str(root / name) for name in ("script/run", "script/checkpoints", "state", "logs")}
    assert f"remove {root}" not in foreseen["steps"] and f"remove our files from {root}" in foreseen["steps"]
    again = purge(site)
    assert again["absent"] and not again["changed"]
    assert len(again["stays"]) == 4 and kept(root) == {*outputs, "logs/join.log"}


def test_what_was_added_to_our_folders_or_changed_in_them_stays_and_is_named(disk, site_of):
    site = site_of()
    weights, untouched = deliver(site, disk / "models"), deliver(site, disk / "models", "layer-1")
    folder, environment = release(site, "one")
    added = [folder / "notes", environment / "bin/tool", weights.with_name("tuned.safetensors")]
    for file in added:
        write_atomically(file, "mine")
    for file in (weights, environment / "bin/python"):
        overwrite_unnoticeably(file)
        added.append(file)

    foreseen = purge(site, check=True)
    assert purge(site) == foreseen

    assert {line.partition(" stays")[0] for line in foreseen["stays"]} == set(map(str, added))
    assert {disk / name for name in kept(disk)} == {*added, weights.parents[1] / "ledger.json"}
    assert not untouched.exists() and not purge(site)["changed"]


DAMAGES = {
    "truncated": lambda file: os.truncate(file, 9),
    "of another shape": lambda file: file.write_text('{"format": "x", "entry": [1]}'),
    "deleted": remove,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("named_by", ["a release", "the file"])
def test_with_damaged_records_the_weights_are_still_found_and_removed(disk, site_of, damage, named_by):
    site, node = site_of(), {"ckpt_dir": str(disk / "models"), "port": 9100}
    deliver(site, disk / "models")
    release(site, "one", nodes={"node": node} if named_by == "a release" else {})
    for file in Record.of(site.layout).folder.iterdir():
        DAMAGES[damage](file)
    nodes = [node] * (named_by == "the file")

    assert purge(site, check=True, nodes=nodes) == purge(site, nodes=nodes)

    assert kept(disk) == set()


def test_with_a_damaged_record_of_libtorch_ours_still_goes(disk, site_of, tmp_path):
    site = site_of()
    variant = libtorch(site, tmp_path / "mirror")
    for file in disk.rglob(".installed/*.json"):
        os.truncate(file, 9)
    purge(site)
    assert not variant.exists()


@pytest.mark.parametrize("record", ["the ledger", "the only one that names them"])
def test_weights_that_cannot_be_found_or_told_to_be_ours_fail_the_purge(disk, site_of, record):
    site = site_of()
    weights = deliver(site, disk / "models")
    store = Store.of(site.account, str(disk / "models"), site.cluster, site.host, 9100).folder
    (entry,) = Record.of(site.layout).folder.glob("*-tree-*")
    os.truncate(store / "ledger.json" if record == "the ledger" else entry, 9)

    for check in (True, False, False):
        with pytest.raises(Refusal, match="record-damaged") as caught:
            purge(site, check=check)
        assert str(store if record == "the ledger" else entry) in str(caught.value) and weights.exists()

    remove(store)
    remove(entry) if record != "the ledger" else None
    purge(site)
    assert kept(disk) == set()


def test_a_damaged_record_of_another_cluster_is_left_with_what_it_may_use(disk, site_of, tmp_path):
    first, second = site_of("test-a"), site_of("test-b")
    variant = libtorch(second, tmp_path / "mirror")
    for file in (theirs := list(disk.rglob(".installed/*-site-*.json"))):
        os.truncate(file, 9)
    libtorch(first, tmp_path / "mirror")

    purge(first)

    assert variant.exists() and all(file.exists() for file in theirs)


def test_a_purge_that_is_interrupted_here_and_there_leaves_no_file_after_the_next(
    disk, site_of, tmp_path, monkeypatch
):
    site, unlink = site_of(), os.unlink
    deliver(site, disk / "models")
    libtorch(site, tmp_path / "mirror")
    disk.rename(tmp_path / "deployed")
    for last in itertools.count(step=5):
        remove(disk)
        shutil.copytree(tmp_path / "deployed", disk)
        calls = itertools.count()

        def interrupted(*arguments, **options):
            if next(calls) == last:  # noqa: B023
                raise KeyboardInterrupt
            unlink(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, "unlink", interrupted)
            try:
                purge(site)
                break
            except KeyboardInterrupt:
                pass
        purge(site)
        assert [name for name, content in contents(disk).items() if content] == [], last
    assert last > 20


def test_a_record_of_a_newer_version_is_refused_and_nothing_is_removed(disk, site_of):
    site = site_of()
    deliver(site, disk / "models")
    write_json(Record.of(site.layout).folder / "new-kind-of.json", {"format": 2})
    before = contents(disk)

    with pytest.raises(Refusal, match="newer-format"):
        purge(site)

    assert contents(disk) == before
