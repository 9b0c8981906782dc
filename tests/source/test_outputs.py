"""What a program writes outlives each build, pruning and purge, wherever it lies and whatever its name."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from flodl_modules.module_utils.base.account import Account
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.site import Site
from flodl_modules.module_utils.deploy.written import saved_files, tidy
from tests.cohort.test_script import Origins
from tests.teardown.support import deliver, overwrite_unnoticeably, purge
from tests.teardown.test_pruning import release

from .support import c_program, until

pytestmark = pytest.mark.slow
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

    assert f"{shop.folder / 'work/out/one.log'} stays" in " ".join(purge(site)["stays"])

    assert files_in(site.layout.root) == ["one", "one.bin", "one.log", "two", "two.bin", "two.log"]
    assert not purge(site)["changed"]


def test_a_build_from_nothing_saves_it_and_leaves_a_running_job_its_folders(shop, site):
    train(shop.ensure(BUILD).build, "one")

    shop.ensure(BUILD, libtorch_identity="second")

    assert files_in(site.layout.saved) == ["one", "one.log"]
    (shop.folder / "work/ckpt/best/later").write_text("from the job that still runs")

    shop.ensure(BUILD, libtorch_identity="third")  # the first binary is pruned

    assert files_in(site.layout.saved) == ["later", "one", "one.bin", "one.log"]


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

    assert not site.layout.saved.exists()


def test_a_host_that_stops_building_keeps_it(shop, site):
    train(shop.ensure(BUILD).build, "one")
    release(site, "from-a-binary", join={"recipe": {}})

    tidy(site.layout, site.account, check=False)

    assert not (shop.folder / "work").exists() and not (shop.folder / "kept").exists()
    assert files_in(site.layout.saved) == ["one", "one.bin", "one.log"]


def saved(site):
    return {Path(file).name: Path(file).read_text() for file in saved_files(site)}


@pytest.fixture(params=["flodl", "torch"])
def deploy(request, shop, site, tmp_path):
    """Deploys the project with these files changed, or with None deleted. Returns the program's folder."""
    host = Origins(tmp_path, site.layout) if request.param == "torch" else None
    project = host.project if host else shop.origin

    def deploy(**files):
        for name, text in files.items():
            file = project / name.replace("_", ".")
            file.unlink() if text is None else file.write_text(text)
        if host:
            host.deploy()
        return host.form().cwd if host else shop.ensure().build.cwd

    return deploy


def test_an_output_keeps_its_place_while_the_source_has_no_new_file_of_that_name(deploy, site):
    run = deploy(train_py="1", best_pt="shipped", last_pt="shipped", unused_pt="shipped")
    overwrite_unnoticeably(run / "best.pt")
    (run / "last.pt").write_text("trained")
    best = (run / "best.pt").read_text()

    deploy(train_py="2", last_pt=None, unused_pt=None)

    assert {file.name: file.read_text() for file in run.glob("*.pt")} == {
        "best.pt": best,
        "last.pt": "trained",
    }
    assert (run / "train.py").read_text() == "2" and saved(site) == {}


def test_an_output_makes_way_for_the_sources_new_file_and_an_edit_for_its_code(deploy, site):
    run = deploy(train_py="1", helper_py="1", best_pt="shipped")
    mine = {"best.pt": "trained", "new.pt": "trained too", "helper.py": "edited"}
    for name, text in mine.items():
        (run / name).write_text(text)

    deploy(best_pt="newer", new_pt="new")

    assert [(run / name).read_text() for name in mine] == ["newer", "new", "1"]
    assert saved(site) == mine


def test_what_was_written_into_the_origins_copy_is_set_aside(deploy, site):
    (fetched,) = deploy(train_py="1").parent.glob("fetched/*")
    mine = {"train.py": "edited", "best.pt": "trained"}
    for name, text in mine.items():
        (fetched / name).write_text(text)

    assert (deploy(other_py="2") / "train.py").read_text() == "1"

    assert saved(site) == mine


def test_a_pinned_commits_file_comes_back_without_its_origin(shop, site):
    shop.tag("v1")
    shop.url = f"git+file://{shop.origin}#{shop.git('rev-parse', 'HEAD')}"
    shop.ensure()
    shutil.rmtree(shop.origin)
    (shop.folder / "fetched/git/main.c").write_text("edited")

    assert not shop.ensure().changed and saved(site) == {"main.c": "edited"}


def test_a_file_of_the_builds_that_the_program_has_written_over_stays_or_is_set_aside(shop, site):
    build = "echo empty > results.csv; cp main.c listing; make"
    shop.write({"best.pt": "shipped"})
    cwd = shop.ensure(build).build.cwd
    (cwd / "results.csv").write_text("results")
    (cwd / "listing").write_text("over a file that the next build changes")
    (shop.folder / "work/best.pt").write_text("by a path compiled in")
    shop.write({"main.c": c_program("two")})

    shop.ensure(build)

    assert (cwd / "results.csv").read_text() == "results"
    assert saved(site) == {
        "listing": "over a file that the next build changes",
        "best.pt": "by a path compiled in",
    }


def test_what_a_job_writes_among_the_builds_files_during_a_build_stays(shop, site):
    build = "mkdir -p out; cp /bin/sh out/train; cc -c main.c -o out/$$.o"
    build += '; [ ! -p "$SHOP/job" ] || cat "$SHOP/job"'
    first = shop.ensure(build).build
    os.mkfifo(shop.root / "job")
    shop.write({"main.c": c_program("two")})
    program = f'exec 3> "{shop.root}/job"; echo trained > ../work/out/best.pt; exec 3>&-; read line'
    with subprocess.Popen([first.binary, "-c", program], cwd=first.cwd, stdin=subprocess.PIPE):
        shop.ensure(build)

    purge(site)

    assert files_in(site.layout.root) == ["best.pt"]


def test_what_a_program_writes_after_a_build_was_killed_is_saved(shop, site, refused):
    shop.ensure()
    stuck = "mkdir -p out; echo > out/half.o; sleep 60"
    until(lambda: shop.ensure(stuck, wait=0.1, ticket="first") and (shop.folder / "work/out/half.o").exists())
    os.kill(until(shop.job), signal.SIGKILL)
    refused("build-killed", 1, stuck, ticket="first")
    (shop.folder / "work/out/best.pt").write_text("trained")

    shop.ensure("make -s")

    assert saved(site) == {"best.pt": "trained"}
