"""A run that the first release began outlives an upgrade, and an edit that comes with it."""

import json

import pytest
import yaml

from tests.bed.process import wait_until
from tests.deploy.project import Project, states
from tests.deploy.test_upgrade import released  # noqa: F401

pytestmark = [pytest.mark.hosts, pytest.mark.long, pytest.mark.timeout(1800)]
SCRIPT = """
import json, os, pathlib, sys, time
import torch, torch.distributed as dist
from helper import WIDTH
dist.init_process_group("gloo")
best = pathlib.Path("best.pt")
with open("/srv/starts", "a") as starts:
    print(json.dumps([WIDTH, sys.argv[1:], os.environ["LR"], best.read_text()]), file=starts)
best.write_text("trained")
ending = torch.zeros(1)
while not ending:
    ending += os.path.exists("/srv/end")
    dist.all_reduce(ending)
    time.sleep(0.3)
"""


def write(project, width, rate):
    for host in project.bed.hosts:
        host.write("/srv/project/helper.py", f"WIDTH = {width}")
    content = {
        "cluster": {"controller": {"host": "h1", "path": "/srv"}, "workers": []},
        "join": {"source": {"from": "file:///srv/project", "bin": "train.py"}, "args": ["--lr", rate]},
        "deploy": {
            "workload": "torch",
            "ssh_config": str(project.bed.ssh_config),
            "env": {"LR": rate, "OMP_NUM_THREADS": "1"},
            "hosts": {"h1": {}, "h2": {}},
        },
    }
    project.file.write_text(yaml.safe_dump(content))


def start(bed, number):
    """What each host's rank saw when it started for that time."""

    def seen():
        lines = [host.run("cat /srv/starts", check=False).stdout.splitlines() for host in bed.hosts]
        return [json.loads(some[number - 1]) for some in lines if len(some) >= number]

    wait_until(lambda: len(seen()) == 2, f"start {number}")
    return seen()


def ranks(bed):
    return [host.run("pgrep -f 'python -u .*train[.]py'").stdout for host in bed.hosts]


@pytest.fixture
def project(make_bed, torch_cache, released, tmp_path):  # noqa: F811
    """Upgraded and edited, while the run of the first release trains."""
    with make_bed(2) as bed:
        for host in bed.hosts:
            host.run("mkdir /srv/project; printf initial > /srv/project/best.pt")
            host.write("/srv/project/train.py", SCRIPT)
        project = Project(tmp_path, torch_cache, bed)
        write(project, 8, "0.1")
        project.bed = None  # the control side has no way out
        project.cli("fetch", env=released)
        project.cli("fetch")
        project.bed = bed
        project.cli("up", env=released)
        assert start(bed, 1) == [[8, ["--lr", "0.1"], "0.1", "initial"]] * 2
        before = ranks(bed)

        write(project, 16, "0.5")
        verdict = project.json("up")

        assert (states(verdict), verdict["pending"]) == ({"h1": "joined", "h2": "joined"}, ["h1", "h2"])
        state = project.json("status")
        assert (state["phase"], sorted(state["unheard"]), ranks(bed)) == ("training", ["h1", "h2"], before)
        yield project


def test_it_keeps_its_version_through_a_crash_and_a_reboot_until_force(project):
    bed, old = project.bed, [[8, ["--lr", "0.1"], "0.1", "trained"]] * 2
    bed["h2"].run(f"kill -9 {ranks(bed)[1]}")
    assert start(bed, 2) == old
    assert project.json("up")["pending"] == ["h1", "h2"]  # which prunes what the run does not need

    bed["h1"].reboot()
    assert start(bed, 3) == old
    assert not any(row["changed"] for row in project.json("up")["hosts"])
    assert "pending on h2: an edit" in project.cli("status").stdout

    assert project.json("up", "--force")["pending"] == []
    assert start(bed, 4) == [[16, ["--lr", "0.5"], "0.5", "trained"]] * 2
    assert project.json("status")["run"] == 2


def test_it_ends_under_its_old_agents_and_the_next_takes_the_edit(project):
    for host in project.bed.hosts:
        host.run("touch /srv/end")

    def is_done():
        state = project.json("status")
        return (state["phase"], state["run"], state["joined_hosts"], state["pending"]) == ("done", 1, 2, [])

    wait_until(is_done, "the end of the run")
    project.cli("start", "--again")
    assert start(project.bed, 2) == [[16, ["--lr", "0.5"], "0.5", "trained"]] * 2
