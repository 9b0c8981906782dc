"""Hangs, logs and pull on test hosts. The tests share one cluster, in this order.

h1 has the controller and the repository, and h2 reaches the controller through a tunnel.
"""

import re
import time

import pytest
import yaml

from tests.bed.process import wait_until
from tests.deploy.project import Project
from tests.teardown.snapshot import snapshot, undocumented

from .test_watch import SCRIPT

pytestmark = [pytest.mark.hosts, pytest.mark.long]
TIMEOUT = 10
COMMIT = "cd train; git init -q; git add .; git -c user.name=op -c user.email=op@example.org commit -qm one; git tag v1"  # noqa: E501


def tell(project, order):
    project.bed["h1"].run(f"cd /mnt/runs; printf {order} >.next; mv .next .order", user="op")


def logged(project, text):
    wait_until(lambda: text in project.cli("logs").stdout, text)


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory, torch_cache):
    with make_bed(2, shared=["/mnt/runs"]) as bed:
        bed["h1"].run("mkdir train", user="op")
        bed["h1"].write("/home/op/train/train.py", SCRIPT)
        bed["h1"].run(COMMIT, user="op")
        project = Project(tmp_path_factory.mktemp("watch"), torch_cache, bed)
        hosts = {
            "h1": {},
            "h2": {"join": {"ssh": {"target": "h1", "user": "op"}}},
        }
        content = {
            "join": {"source": {"from": "git+ssh://op@h1/home/op/train#v1", "bin": "train.py"}},
            "deploy": {
                "workload": "torch",
                "ssh_config": str(bed.ssh_config),
                "checkpoint_path": "/mnt/runs",
                "hang_timeout": TIMEOUT,
                "env": {"OMP_NUM_THREADS": "1"},
                "hosts": hosts,
            },
        }
        project.file.write_text(yaml.safe_dump(content))
        project.bed = None  # the control side has no way out
        project.cli("fetch")
        project.bed = bed
        tell(project, "train")
        project.before = {host.name: snapshot(host) for host in bed.hosts}
        project.cli("up")
        logged(project, "rank 1 has pid")
        cohort = project.json("status")["cohort"]
        project.second = cohort[1]["host"]
        yield project


def hang_of(project):
    return project.json("status", expect=None)["hang"]


def named(project):
    """By the host's own count it was found in time, however long this machine takes to ask."""
    began = time.monotonic()
    hang = wait_until(lambda: hang_of(project), "a hang")
    print(f"named after {time.monotonic() - began:.1f} s: {hang['cause']}")
    assert hang["ranks"] == [{"host": project.second, "rank": 1}]
    assert TIMEOUT <= hang["secs"] <= TIMEOUT + 30
    return project.cli("status", expect=1).stdout


def test_a_slow_rank_is_never_named(project):
    tell(project, "evaluate")
    logged(project, "begins to evaluate")
    time.sleep(2 * TIMEOUT)  # that nothing happens can only be waited out
    assert "in evaluate" in project.cli("stacks").stdout
    assert "No progress" not in project.cli("logs").stdout


def test_a_deadlocked_collective_is_named(project):
    tell(project, "deadlock")
    assert "in forgets_the_collective" in named(project)
    tell(project, "train")
    wait_until(lambda: not hang_of(project), "progress")


def test_a_stopped_rank_is_named(project):
    host, pid = project.bed[project.second], re.search(r"rank 1 has pid (\d+)", project.cli("logs").stdout)[1]
    host.run(f"kill -STOP {pid}")
    assert 'train.py", line' in named(project).partition("rank 0 on")[0]
    host.run(f"kill -CONT {pid}")
    wait_until(lambda: not hang_of(project), "progress")


def test_the_run_is_followed_to_its_end_and_pulled(project):
    tell(project, "end")
    followed = project.cli("logs", "--follow")
    assert f"[{project.second}:1] the end" in followed.stdout and "done, exit 0" in followed.stderr
    assert "git+ssh://h1/home/op/train#v1 train.py @" in project.cli("status").stdout

    project.cli("pull", "out")

    first, out = ({"h1", "h2"} - {project.second}).pop(), project.folder / "out"
    assert {str(one.relative_to(out)) for one in out.glob("h?/**/[!.]*") if one.is_file()} == {
        *(f"{first}/run/out0/model.pt", f"{project.second}/run/out1/model.pt"),
        *(f"{first}/checkpoints/shard{rank}" for rank in (0, 1)),
    }
    assert [one["pulled"] for one in project.json("pull", "out")["hosts"]] == [0, 0]


def test_a_purge_leaves_nothing_of_the_watch_but_logs(project):
    project.cli("down", "--purge")
    assert [undocumented(host, project.before[host.name]) for host in project.bed.hosts] == [[], []]
