"""What a purge removes, and what it must not."""

import itertools
import os
import shutil

import pytest

from flodl_modules.module_utils.files import remove, write_atomically, write_json
from flodl_modules.module_utils.findings import Refusal
from flodl_modules.module_utils.installed import Record

from .support import contents, deliver, ensure_libtorch, libtorch, purge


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

    purge(site)

    assert contents(disk) == before


def test_a_libtorch_that_the_role_installed_alone_is_the_users(disk, site_of, tmp_path):
    site = site_of()
    libtorch(site, tmp_path / "mirror", for_cluster=False)
    before = contents(disk)
    libtorch(site, tmp_path / "mirror")
    purge(site)
    assert contents(disk) == before


def test_a_scripts_sources_go_and_what_it_wrote_stays(disk, site_of):
    site = site_of()
    deliver(site, disk / "models")
    run = site.layout.root / "script/run"
    for name in ("train.py", "lib/net.py", "lib/__pycache__/net.pyc", "start.ckpt"):
        write_atomically(run / name, "shipped")
    write_json(run.with_name("placed.json"), {"files": ["train.py", "lib", "lib/net.py", "start.ckpt"]})
    for name in ("start.ckpt", "out/last.ckpt"):
        write_atomically(run / name, "trained")
    os.utime(run / "start.ckpt", (2**31, 2**31))

    assert purge(site)["stays"] == [f"{run} stays: it holds what your program wrote"]

    assert contents(run) == {"start.ckpt": b"trained", "out": False, "out/last.ckpt": b"trained"}
    assert sum(map(bool, contents(disk).values())) == 2 and not purge(site)["changed"]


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
