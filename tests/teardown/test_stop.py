"""`down` ends a build that no deploy is waiting for any more."""

import os
import subprocess

import pytest

from flodl_modules.module_utils.base.processes import MARK
from flodl_modules.module_utils.script.record import ScriptStore
from flodl_modules.module_utils.source import Source, ensure_build
from flodl_modules.module_utils.teardown.stop import stop
from tests.bed.process import wait_until


def steps(site):
    return [stop(site, check=check) for check in (True, False, False)]


def test_a_programs_build_is_ended(site_of, tmp_path):
    site, pid = site_of(), tmp_path / "pid"
    (tmp_path / "tree").mkdir()
    source = Source(f"file://{tmp_path}/tree", None, f"echo $$ > {pid}; exec sleep 60", "train")
    options = {"libtorch_env": {}, "libtorch_identity": "", "check": False, "wait": 0}
    ensure_build(site.layout.root / "source", source, **options)
    wait_until(lambda: pid.exists() and pid.read_text(), "the build")

    assert steps(site) == [["stop the build"], ["stop the build"], []]

    with pytest.raises(OSError):
        os.readlink(f"/proc/{int(pid.read_text())}/exe")


def test_a_scripts_build_is_ended(site_of):
    site = site_of()
    with subprocess.Popen(["sleep", "60"], env={**os.environ, MARK: ScriptStore(site.layout).mark}) as build:
        assert steps(site) == [["stop the build"], ["stop the build"], []]
        assert build.wait(5) == -9
