"""From `init` to results with `run` alone, on real hosts. The tests share one cluster, in this order."""

import pytest

from tests.control.test_source_folder import write
from tests.deploy.project import Project

from .test_loop import TRAIN

pytestmark = [pytest.mark.hosts, pytest.mark.long]


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory, torch_cache):
    with make_bed(2) as bed:
        project = Project(tmp_path_factory.mktemp("loop"), torch_cache, bed)
        write(
            project.folder,
            {"lab/train.py": TRAIN.format(package="."), "lab/settings.py": "LR = 1", ".env": ""},
        )
        project.cli("init", "--ssh-config", bed.ssh_config, "--train", "lab.train", "h1", "op@h2")
        project.bed = None  # the control side has no way out
        project.cli("fetch")
        project.bed = bed
        yield project


def runs(project):
    return [(run["outcome"], run["args"]) for run in project.json("status", expect=None)["history"]]


def test_the_first_run_deploys_and_no_run_begins_without_its_arguments(project):
    done = project.cli("run", "--", "fail", "{{ x }}", expect=7)
    assert "Deploying first" in done.stderr and "lr 1 ['fail', '{{ x }}'] False" in done.stdout
    assert runs(project) == [("failed", ["fail", "{{ x }}"])]


def test_an_edit_needs_no_deploy_and_leaves_no_drift(project):
    write(project.folder, {"lab/settings.py": "LR = 2"})
    done = project.cli("run")
    assert "Deploying" not in done.stderr and done.stdout.count("lr 2 []") == 2
    steps = {step for row in project.json("up", "--check", expect=None)["hosts"] for step in row["steps"]}
    assert steps <= {"remove what it no longer needs"}


def test_a_run_that_down_has_stopped_is_ended_only_when_that_is_asked_for(project):
    project.cli("run", "--detach", "--", "wait")
    project.cli("down")
    assert "The cluster default is down" in project.cli("status", expect=1).stderr
    said = project.cli("run", "--", "next", expect=1).stderr
    assert "[run-under-way]" in said and "the deploy has resumed it" in said
    assert project.cli("run", "--replace", "--", "next").stdout.count("lr 2 ['next']") == 2
    assert runs(project)[2:] == [("cancelled", ["wait"]), ("done", ["next"])]


def test_a_purge_leaves_what_the_runs_wrote_and_none_of_the_source(project):
    project.cli("down", "--purge")
    for host in project.bed.hosts:
        names = host.run("find /root /home -path '*/script/*' -type f -printf '%f\\n'").stdout.split()
        assert "out-2.txt" in names and all(name.startswith("out-") for name in names)
