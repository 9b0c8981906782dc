"""Hosts are prepared each at its own pace, and one that lacks nothing is only looked at.

h1's build waits for a word from the test, and h3 is switched off at first.
"""

import json
import re
from collections import Counter

import pytest
import yaml

from benchmarks.converge.lab import BUILD, open_lab
from tests.bed.process import wait_until
from tests.deploy.project import Project, changes, states

pytestmark = pytest.mark.hosts
LIVING = ("--limit", "h1,h2")


@pytest.fixture(scope="module")
def project(make_bed, tmp_path_factory):
    with open_lab(3) as lab:
        project = Project(tmp_path_factory.mktemp("pace"), None, lab.bed)
        content = yaml.safe_load(lab.cluster_file("lab", lab.hosts).read_text())
        slow = f"until [ -e /srv/go ]; do echo waiting; sleep 1; done; {BUILD}"
        content["deploy"]["hosts"]["h1"] = {"join": {"source": {"build": slow}}}
        project.file.write_text(yaml.safe_dump(content))
        yield project


def test_a_slow_host_and_a_dead_one_hold_up_no_other(project):
    slow, quick, dead, _ = project.bed.hosts
    dead.kill()
    staged = "ls ~/.flodl/clusters/lab/hosts/*/releases/*/release.json"

    deploy = project.start("fdl-deploy", "up", "--json")
    wait_until(lambda: deploy.poll() or quick.run(staged, check=False).stdout, "h2 to be prepared", 300)
    assert slow.run(staged, check=False).stdout == ""
    slow.run("touch /srv/go")
    printed, said = deploy.communicate(timeout=300)

    assert deploy.returncode == 1, said
    assert states(json.loads(printed)) == {"h1": "joined", "h2": "joined", "h3": "failed"}
    assert "Cannot reach h3" in said


def test_a_run_with_nothing_to_change_calls_one_module_on_each_host(project):
    run = project.playbook("-vvv", *LIVING)

    assert changes(run) == {"h1": 0, "h2": 0}
    assert "h1: joined" in run.stdout
    called = Counter(re.findall(r"^Using module file .*/(\w+)\.py$", run.stdout, re.M))
    assert called == {"survey": 2}


def test_two_hosts_ask_the_git_server_for_all_and_a_moved_tag_reaches_each(project):
    first, _, last, far = project.bed.hosts
    last.boot()
    project.cli("up")
    for host in (first, last):
        host.write("/usr/local/bin/git", '#!/bin/sh\necho "$@" >> /run/git\nexec /usr/bin/git "$@"\n', 0o755)
        host.write("/run/git", "")

    project.cli("up", "--check")

    assert [host.run("cat /run/git").stdout.count("ls-remote") for host in (first, last)] == [1, 0]
    move = "git -c user.name=op -c user.email=op@example.org commit -qam two && git tag -f v1"
    far.run(f"cd train && echo >> train.c && {move}", user="op")
    rows = project.json("up")["hosts"]
    assert [row["steps"][0] for row in rows] == ["update the training program: new commit, tree"] * 3


def test_a_line_lost_at_the_far_end_is_put_back(project):
    far, keys = project.bed.hosts[-1], "~/.ssh/authorized_keys"
    before = far.run(f"sort {keys}", user="op").stdout
    far.run(f"sed -i '/h2:data$/d' {keys}", user="op")

    run = project.playbook(*LIVING)

    assert changes(run) == {"h1": 0, "h2": 1}
    assert far.run(f"sort {keys}", user="op").stdout == before
