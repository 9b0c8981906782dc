"""A host leaves a torch cluster in the middle of a run, which lasts for as long as /srv/job exists."""

import pytest
import yaml

from tests.bed.process import wait_until
from tests.deploy.project import Project, processes, states

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1800)]
SCRIPT = "import os, time\nwhile os.path.exists('/srv/job'):\n    time.sleep(0.2)\n"


def write(project, hosts, *args):
    content = {
        "cluster": {"controller": {"host": "h1", "path": "/srv"}, "workers": []},
        "join": {"bin": "/srv/train.py", "args": list(args)},
        "deploy": {
            "workload": "torch",
            "ssh_config": str(project.bed.ssh_config),
            "hosts": {name: {} for name in hosts},
        },
    }
    project.file.write_text(yaml.safe_dump(content))


def ranks(bed):
    return [host.run("pgrep -f 'python -u .*train[.]py'", check=False).stdout for host in bed.hosts]


def test_the_run_goes_on_with_it_and_it_goes_when_the_run_has_ended(make_bed, torch_cache, tmp_path):
    with make_bed(2) as bed:
        for host in bed.hosts:
            host.write("/srv/train.py", SCRIPT)
            host.write("/srv/job", "")
        project = Project(tmp_path, torch_cache, bed)
        write(project, ["h1", "h2"])
        project.bed = None  # the control side has no way out
        project.cli("fetch")
        project.bed = bed
        project.cli("up")
        wait_until(lambda: all(ranks(bed)), "the ranks")
        before = ranks(bed)

        write(project, ["h1", "h2"], "--other")
        assert project.refused("--limit", "h2", expect=2)[0] == {"h2": ["limit-splits-cluster"]}

        write(project, ["h1"])
        assert states(project.json("up")) == {"h1": "joined", "h2": "retiring"}
        wait_until(lambda: len(project.json("status")["members"]) == 2, "h2 to be heard again")
        assert (ranks(bed), project.json("status")["epoch"]) == (before, 1)

        for host in bed.hosts:
            host.run("rm /srv/job")
        wait_until(lambda: processes(bed["h2"]) == [], "h2 to stop by itself")
        wait_until(lambda: project.json("status")["phase"] == "done", "the end of the run")
