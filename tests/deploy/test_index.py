"""Hosts that install from an index of their own."""

import subprocess
import sys

import pytest

from .project import Project, node, states

pytestmark = pytest.mark.hosts


def test_a_host_installs_from_the_index_and_is_sent_only_uv(make_bed, cache, tiny, tmp_path):
    of_stages = [one.parent for one in cache.glob("wheels/*/gguf-*")]
    wheels = min(of_stages, key=lambda folder: folder.stat().st_mtime)  # other tests add later ones
    for wheel in wheels.glob("*.whl"):
        page = tmp_path / "simple" / wheel.name.split("-")[0].replace("_", "-").lower()
        page.mkdir(parents=True, exist_ok=True)
        (page / wheel.name).symlink_to(wheel)
    with make_bed(1) as bed:
        serve = [
            sys.executable,
            "-m",
            "http.server",
            "8080",
            "--bind",
            "198.18.0.254",
            "--directory",
            str(tmp_path),
        ]
        with (
            (tmp_path / "requests").open("w") as log,
            subprocess.Popen(bed.command(serve), stderr=log) as server,
        ):
            project = Project(tmp_path / "project", None, bed)
            project.write(tiny, [node("h1")], index="http://ctl:8080/simple")
            project.env.update(
                PIP_NO_INDEX="1", PIP_FIND_LINKS=str(wheels)
            )  # the control node's source of uv
            try:
                verdict = project.json("up")
            finally:
                server.kill()

    assert states(verdict) == {"h1": "joined"}
    assert "GET /simple/torch/torch-" in (tmp_path / "requests").read_text()
    assert [file.name[:3] for file in project.home.glob("cache/wheels/*/*.whl")] == ["uv-"]
