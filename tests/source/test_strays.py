"""What a program writes into the build's folder, or beside its binary, outlives our removal of either."""

import os
import subprocess

import pytest

from flodl_modules.module_utils.account import Account
from flodl_modules.module_utils.layout import Layout
from flodl_modules.module_utils.leftovers import tidy
from flodl_modules.module_utils.site import Site
from tests.teardown.support import deliver, purge
from tests.teardown.test_pruning import release

from .support import c_program

SAVES = """#!/bin/sh
mkdir -p "BUILT_IN/ckpt/best"
echo "$1" > "BUILT_IN/ckpt/best/$1"
echo "$1" > "BUILT_IN/out/$1.log"
echo "$1" > "$(dirname "$0")/$1.bin"
"""
BUILD = (
    'mkdir -p out; cc -c main.c -o out/main.o; sed "s|BUILT_IN|$PWD|" saves > out/train; chmod +x out/train'
)


@pytest.fixture
def site(shop, tmp_path):
    account = Account("tester", os.geteuid(), os.getegid(), tmp_path / "home")
    site = Site("test-a", "h1", account, Layout.of(account, str(tmp_path / "home/.flodl"), "test-a", "h1"))
    deliver(site, tmp_path / "models")
    shop.folder = site.layout.root / "source"
    shop.write({"saves": SAVES})
    return site


def train(build, word):
    subprocess.run([build.binary, word], cwd=build.cwd, check=True)


def files_in(folder, pattern="*"):
    found = (path for top in folder.glob(pattern) for path in (top, *top.rglob("*")))
    return sorted(path.name for path in found if path.is_file() and not path.is_symlink())


def test_a_purge_keeps_what_was_written_before_and_after_a_rebuild_and_nothing_else(shop, site):
    train(shop.ensure(BUILD).build, "one")
    shop.write({"main.c": c_program("two"), "ckpt/README": "now a folder of the source too"})
    train(shop.ensure(BUILD).build, "two")
    assert (shop.folder / "work/ckpt/best/one").read_text() == "one\n"

    assert purge(site)["stays"] == [f"{shop.folder / 'run'} stays: it holds what your program wrote"]

    assert files_in(site.layout.root) == ["one", "one.bin", "one.log", "two", "two.bin", "two.log"]
    assert not purge(site)["changed"]


def test_a_build_from_nothing_saves_it_and_leaves_a_running_job_its_folders(shop, site):
    train(shop.ensure(BUILD).build, "one")

    shop.ensure(BUILD, libtorch_identity="second")

    assert files_in(shop.folder / "run", "saved-*") == ["one", "one.log"]
    assert "is now in" in (shop.folder / "build.log").read_text()
    (shop.folder / "work/ckpt/best/later").write_text("from the job that still runs")

    shop.ensure(BUILD, libtorch_identity="third")  # the first binary is pruned

    assert files_in(shop.folder / "run", "saved-*") == ["later", "one", "one.bin", "one.log"]


def test_a_checkpoint_written_during_a_build_is_still_the_programs(shop, site):
    build = f"[ ! -d ckpt ] || echo > ckpt/meanwhile; {BUILD}"
    train(shop.ensure(build).build, "one")
    shop.write({"main.c": c_program("two")})
    shop.ensure(build)

    purge(site)

    assert files_in(site.layout.root) == ["meanwhile", "one", "one.bin", "one.log"]


def test_what_a_failed_or_killed_build_left_is_not_saved(shop, site, refused):
    shop.ensure(BUILD)
    refused("build-failed", 1, "echo > half.o; false")
    refused("build-failed", 1, "echo > other.o; kill -9 $$")
    shop.ensure(BUILD)

    assert not list((shop.folder / "run").glob("saved-*"))


def test_a_host_that_stops_building_keeps_it(shop, site):
    train(shop.ensure(BUILD).build, "one")
    release(site, "from-a-binary", join={"recipe": {}})

    tidy(site.layout, site.account, check=False)

    assert not (shop.folder / "work").exists() and not (shop.folder / "kept").exists()
    assert files_in(shop.folder / "run", "saved-*") == ["one", "one.bin", "one.log"]
