"""No removal of ours follows a link or enters a mount."""

import os
import subprocess
import sys

import pytest

from flodl_modules.module_utils.files import remove
from tests.deploy.project import REPO

# In a mount namespace of its own. The FUSE mount has no server behind it, so whatever asks it hangs.
WITH_MOUNTS = """
import ctypes, os, subprocess
from pathlib import Path
from flodl_modules.module_utils.files import remove
from flodl_modules.module_utils.source.trees import discard

subprocess.run('''mkdir -p mine ours/a/bound ours/a/dead ours/b; touch mine/data ours/file ours/b/junk
mount --bind mine ours/a/bound; mount --bind mine/data ours/file''', shell=True, check=True)
options = b"fd=%d,rootmode=40000,user_id=0,group_id=0" % os.open("/dev/fuse", os.O_RDWR)
assert ctypes.CDLL(None).mount(b"dead", b"ours/a/dead", b"fuse", 0, options) == 0
discard(Path("ours"), ["a/bound/data", "a/dead/data"])
print([remove(Path(name)) for name in ("ours/a/bound", "ours/a/dead", "ours")])
"""


@pytest.mark.hosts
def test_a_removal_stops_at_a_bind_mount_and_does_not_ask_a_dead_one(tmp_path):
    command = ["unshare", "--mount", sys.executable, "-c", WITH_MOUNTS]
    env = {**os.environ, "PYTHONPATH": str(REPO)}

    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)

    assert done.stdout == "[False, False, False]\n", done.stderr
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert left == {"mine", "mine/data", "ours", "ours/a", "ours/a/bound", "ours/a/dead", "ours/file"}


def test_a_link_is_removed_and_not_followed(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/data").touch()
    (tmp_path / "ours/locked").mkdir(parents=True)
    for link in ("link", "ours/locked/link"):
        (tmp_path / link).symlink_to(tmp_path / "mine")
    (tmp_path / "ours/locked").chmod(0o500)

    assert all(remove(tmp_path / name) for name in ("link", "ours", "never/there"))

    assert sorted(tmp_path.rglob("*")) == [tmp_path / "mine", tmp_path / "mine/data"]
