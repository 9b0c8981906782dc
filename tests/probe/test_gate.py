"""The probe refuses what a deploy would, with the deploy's own finding and on the host at fault."""

import json
import re

import pytest

from tests.deploy.project import REPO, Project, node
from tests.libtorch.archive import real_libtorch

from .support import errors_by_host, probe_bed, tiny_model, told

pytestmark = pytest.mark.hosts

FILES = "find /home /srv /root /opt -path /opt/torch -prune -o -printf '%p %s %T@\\n' | sort"
LIBTORCH = "/home/op/.flodl/libtorch"
SCRIPT = {"workload": "torch", "controller": {"host": "h1", "ssh": "op@h1"}}


@pytest.fixture(scope="module")
def bed(make_bed):
    with make_bed(2, binds={"/opt/torch": real_libtorch()}) as bed:
        for host in bed.hosts:
            host.write(f"{LIBTORCH}/.active", "precompiled/cpu\n")
            host.write(f"{LIBTORCH}/precompiled/cpu/.arch", "cuda=none\ntorch=2.10.0\narchs=cpu\n")
            host.run(f"ln -s /opt/torch/lib {LIBTORCH}/precompiled/cpu/lib && chown -hR op /home/op/.flodl")

            host.write("/srv/train/train.py", "print('training')\n")
        before = [host.run(FILES).stdout for host in bed.hosts]
        yield bed
        assert [host.run(FILES).stdout for host in bed.hosts] == before


@pytest.fixture
def project(bed, tmp_path):
    return Project(tmp_path, None, bed)


def write_recipe(project, join, *, h2=None, **deploy):
    hosts = {"h1": {"ssh": "op@h1"}, "h2": {"ssh": "op@h2", **({"join": h2} if h2 else {})}}
    deploy = {"ssh_config": str(project.bed.ssh_config), "hosts": hosts, **deploy}
    project.file.write_text(json.dumps({"join": join, "deploy": deploy}))


def strict(project, *arguments):
    return probe_bed(project.bed, project.file, "--strict", *arguments)


def test_a_ckpt_dir_that_cannot_be_made_stops_the_command_the_playbook_and_a_deploy_alike(project):
    project.write(tiny_model(), [node("h1", user="op"), node("h2", user="op", ckpt_dir="/srv/closed")])

    reports = strict(project)
    assert not list(project.home.glob("clusters"))  # no token was made

    refused, said = project.refused("-v")
    assert errors_by_host(reports) == refused == {"h2": ["needs-root"]}
    assert said.count("Plan the cluster]") == 1  # a deploy's own probe does not plan as well
    assert "sudo install -d -o op /srv/closed" in told(reports["h2"], "needs-root")
    played = project.run("ansible-playbook", "flodl.cluster.probe", "-i", project.file, cwd=REPO, expect=2)
    assert re.findall(r"(h\d) .* failed=(\d)", played.stdout) == [("h1", "0"), ("h2", "1")]
    assert "[needs-root]" in played.stdout


def test_a_node_that_is_too_small_is_blamed_unless_planning_is_skipped(project):
    nodes = [node("h1", user="op", layers="0:3"), node("h2", user="op", layers="3:6", max_ram_gb=0.05)]
    project.write(tiny_model(), nodes, pipeline={"placement": {"policy": "manual"}})

    assert errors_by_host(strict(project)) == {"h2": ["model-too-large"]}
    assert errors_by_host(strict(project, "--skip-plan")) == {}


def test_a_source_that_a_host_lacks_is_found_before_anything_is_built(project):
    source = {"from": "file:///srv/train", "build": "true", "bin": "train"}
    write_recipe(project, {"source": source}, h2={"source": {"from": "file:///srv/absent"}})

    reports = strict(project, "--cpu")

    assert errors_by_host(reports) == {"h2": ["fetch-failed"]}
    assert "/srv/absent: No such file or directory" in told(reports["h2"], "fetch-failed")


def test_a_script_is_judged_where_it_lies(project):
    join = {"source": {"from": "file:///srv/train", "bin": "train.py"}, "libtorch": "cpu"}
    write_recipe(project, join, h2={"source": {"from": "file:///srv/absent"}}, **SCRIPT)
    assert errors_by_host(strict(project)) == {"h2": ["fetch-failed"]}

    write_recipe(project, join, h2={"source": {"bin": "trian.py"}}, requirements=["torch<2"], **SCRIPT)
    assert errors_by_host(strict(project)) == {"h1": ["bad-requirement"], "h2": ["artifact-missing"]}


def test_a_repository_is_asked_for_its_ref(project):
    for host in project.bed.hosts:
        host.run(
            "git init -q -b main /tmp/repo && "
            "git -C /tmp/repo -c user.name=a -c user.email=a@b commit -q --allow-empty -m first"
        )
    source = {"from": "git+file:///tmp/repo#main", "build": "true", "bin": "train"}
    write_recipe(project, {"source": source}, h2={"source": {"from": "git+file:///tmp/repo#v9"}})

    assert errors_by_host(strict(project, "--cpu")) == {"h2": ["ref-missing"]}


def test_a_discovered_host_that_a_deploy_would_skip_fails_only_a_strict_probe(project):
    discover = {"ssh_hosts": ["op@h2"], "ckpt_dir": "/srv/closed"}
    project.write(tiny_model(), [node("h1", user="op")], pipeline={"discover": discover})

    lenient = probe_bed(project.bed, project.file)

    assert (errors_by_host(lenient), lenient["h2"]["left_out"]) == ({}, True)
    assert "needs-root" in told(lenient["h2"], "host-skipped")
    assert errors_by_host(strict(project)) == {"h2": ["host-skipped"]}
