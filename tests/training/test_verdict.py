"""What `up` says of a training host when there is no launcher to ask."""

import json
import socket

import pytest
import yaml

from tests.deploy.project import Project
from tests.libtorch.archive import small_archive

from .test_join import script

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, None)
    project.move_home(tmp_path)
    yield project
    project.cli("down")


def write(project, argument):
    with socket.create_server(("127.0.0.1", 0)) as free:
        closed = f"127.0.0.1:{free.getsockname()[1]}"
    binary = project.folder / "train"
    if not binary.exists():
        script(binary, '#!/bin/sh\n[ "$1" = broken ] && echo "no such dataset" && exit 1\nexec sleep 300\n')
    join = {
        "controller": closed,
        "bin": str(binary),
        "args": [argument],
        "sig_probe": False,
        "libtorch": "cpu",
    }
    env = {"FLODL_TESTING_GPU_JSON": json.dumps([{"vendor": "amd", "arch": "gfx1100"}])}
    deploy = {"hosts": {"localhost": {}}, "env": env, "libtorch_mirror": str(project.folder / "mirror")}
    deploy["stall_timeout"] = 300  # for as long as the binary sleeps
    project.file.write_text(yaml.safe_dump({"join": join, "deploy": deploy}))


@pytest.mark.long
def test_a_binary_that_fails_at_once_is_red_and_one_that_runs_is_left_alone(project):
    small_archive(project.folder / "mirror", "cpu")
    write(project, "broken")
    codes, said = project.refused()
    assert codes == {"localhost": ["binary-failed"]}
    assert "no such dataset" in said

    write(project, "first")
    project.cli("up")
    write(project, "second")
    (row,) = project.json("up")["hosts"]

    assert row["state"] == "dialing"
    assert any("keeps its present run" in note for note in row["notes"])
