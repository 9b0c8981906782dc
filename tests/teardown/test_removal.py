"""No removal of ours follows a link or enters a mount."""

import os
import subprocess
import sys

import pytest

from flodl_modules.module_utils.base.files import remove
from tests.deploy.project import REPO

# For a mount namespace of its own. A FUSE mount with no server behind it hangs whatever asks it.
MOUNTING = """
import ctypes, os, subprocess
from pathlib import Path

def shell(script):
    subprocess.run(script, shell=True, check=True)

def mount_dead(point):
    options = b"fd=%d,rootmode=40000,user_id=0,group_id=0" % os.open("/dev/fuse", os.O_RDWR)
    assert ctypes.CDLL(None).mount(b"dead", point.encode(), b"fuse", 0, options) == 0
"""
REMOVING = """
from flodl_modules.module_utils.base.files import remove
from flodl_modules.module_utils.source.trees import update

shell("mkdir -p mine ours/a/bound ours/a/dead ours/b; touch mine/data ours/file ours/b/junk")
shell("mount --bind mine ours/a/bound; mount --bind mine/data ours/file")
mount_dead("ours/a/dead")
update(Path("."), Path("ours"), {}, dict.fromkeys(["a/bound/data", "a/dead/data"], "by name"), Path("saved"))
print([remove(Path(name)) for name in ("ours/a/bound", "ours/a/dead", "ours")])
"""
SAVING = """
from flodl_modules.module_utils.base.owned import clear, seal

shell("mkdir mine work; touch mine/data")
seal(Path("work"))
shell("mkdir -p work/new/bound work/dead; touch work/new/last.ckpt; mount --bind mine work/new/bound")
mount_dead("work/dead")
clear(Path("work"), Path("saved"))
print([path.name for path in Path("saved").glob("*/work/**/*")], os.listdir("mine"))
"""
PURGING = """
from flodl_modules.module_utils.base.account import Account
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.site import Site
from flodl_modules.module_utils.teardown import purge as purging
from tests.teardown.support import deliver, purge

purging.TIMEOUT = 1
account = Account("tester", 0, 0, Path.cwd())
site = Site("test-a", "h1", account, Layout.of(account, "home", "test-a", "h1"))
shell("mkdir nfs; mount --bind nfs nfs")
for ckpt_dir in ("plain", "covered", "dead", "nfs"):
    deliver(site, ckpt_dir)
inside = site.layout.root / "envs/inside"
shell(f"cp -r covered mine; mount --bind mine covered; mkdir -p {inside}; mount --bind mine {inside}")
for point in ("dead", "nfs"):
    mount_dead(point)
try:
    purge(site)
except Refusal as refusal:
    print([finding.code for finding in refusal.findings], os.path.exists("plain"))
shell("umount -lc dead nfs")
print(len(purge(site)["stays"]))
shell(f"umount covered {inside}")
print(purge(site)["stays"])
"""


def with_mounts(program, folder):
    command = ["unshare", "--mount", sys.executable, "-c", MOUNTING + program]
    env = {**os.environ, "PYTHONPATH": str(REPO)}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.hosts
def test_a_removal_stops_at_a_bind_mount_and_does_not_ask_a_dead_one(tmp_path):
    assert with_mounts(REMOVING, tmp_path) == "[False, False, False]\n"
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert left == {"mine", "mine/data", "ours", "ours/a", "ours/a/bound", "ours/a/dead", "ours/file"}


@pytest.mark.hosts
def test_a_purge_passes_by_mounts_and_a_later_one_finishes(tmp_path):
    assert with_mounts(PURGING, tmp_path) == "['mount-hung'] False\n2\n[]\n"
    assert sorted(os.listdir(tmp_path)) == ["mine", "nfs"] and os.listdir(tmp_path / "nfs") == []
    assert len(list(tmp_path.glob("mine/**/layer-0.safetensors"))) == 1


@pytest.mark.hosts
def test_a_programs_files_are_saved_from_around_mounts(tmp_path):
    assert with_mounts(SAVING, tmp_path) == "['new', 'last.ckpt'] ['data']\n"


def test_a_link_is_removed_and_not_followed(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/data").touch()
    (tmp_path / "ours/locked").mkdir(parents=True)
    for link in ("link", "ours/locked/link"):
        (tmp_path / link).symlink_to(tmp_path / "mine")
    (tmp_path / "ours/locked").chmod(0o500)

    assert all(remove(tmp_path / name) for name in ("link", "ours", "never/there"))

    assert sorted(tmp_path.rglob("*")) == [tmp_path / "mine", tmp_path / "mine/data"]
