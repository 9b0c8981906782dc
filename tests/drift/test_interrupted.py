"""A first deploy is killed at its first task, the next at its second, and so on. The one after converges."""

import pytest

from tests.deploy.project import Project, node

from .clusters import training
from .support import assert_clean, interrupted_in_turn

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1800)]


def converges(project, state):
    tasks, last = interrupted_in_turn(project)
    print(f"killed at {len(tasks)} tasks:", *tasks, sep="\n")
    assert f"h1: {state}" in last.stdout and tasks[-1].endswith("Give the verdict")
    assert_clean(project)
    assert project.bed["h1"].run("find /root /home -name '*.partial' -o -name .staging").stdout == ""


def test_a_training_host(make_bed, tmp_path):
    with make_bed(1) as bed:
        converges(training(bed, tmp_path, {"h1": {"user": "op"}}), "dialing")
        assert bed["h1"].run("pgrep -xc train; cat /flodl/data/a", user="op").stdout == "1\nsample\n"


def test_a_pipeline(make_bed, cache, tiny, tmp_path):
    with make_bed(1) as bed:
        project = Project(tmp_path, cache, bed)
        project.write(tiny, [node("h1"), node("h1", port=9101, precision="mxfp4")])
        converges(project, "joined")
        assert project.json("generate", "--raw", "--max-tokens", 2, "Hi")["token_ids"]
