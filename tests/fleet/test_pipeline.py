"""Hosts that come and go under a pipeline that is being asked. The tests share one cluster, in this order."""

import json
import sys

import pytest

from tests.deploy.project import Project, node, processes, states
from tests.deploy.standbys import ASKER, Lab

from .support import rows

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def project(make_bed, cache, give_environment, tiny, tmp_path_factory):
    with make_bed(3) as bed:
        give_environment(bed["h1"], bed["h3"])
        project = Project(tmp_path_factory.mktemp("fleet"), cache, bed)
        project.write(tiny, [node("h1"), node("h3")])
        project.cli("up")
        yield project


def up_while_asked(project):
    with project.start(sys.executable, "-c", ASKER) as asker:
        lab = Lab(project, asker, "h1")
        try:
            answers = [[event["token_id"] for event in lab.ask("Once", 20)]]
            with project.start("fdl-deploy", "up", "--json") as up:
                next(line for line in up.stderr if "services" in line)
                while up.poll() is None:
                    answers.append([event["token_id"] for event in lab.ask("Once", 20)])
                stdout, stderr = up.communicate()
        finally:
            asker.kill()
    assert up.returncode == 0, stderr
    assert len(answers) > 1 and all(answer == answers[0] for answer in answers)
    return json.loads(stdout)


def stages(project):
    return [stage["addr"] for stage in project.json("status")["stages"]]


def test_a_host_is_added_and_another_removed_and_no_request_fails(project, tiny):
    project.write(tiny, [node("h1"), node("h2"), node("h3")])
    assert states(up_while_asked(project)) == dict.fromkeys(["h1", "h2", "h3"], "joined")

    project.write(tiny, [node("h1"), node("h3")])
    assert states(up_while_asked(project)) == {"h1": "joined", "h3": "joined", "h2": "retired"}
    project.bed["h2"].reboot()
    assert (stages(project), processes(project.bed["h2"])) == (["h1:9100", "h3:9100"], [])


def test_a_second_cluster_on_the_same_hosts_leaves_the_first_alone(
    project, cache, give_environment, tiny, tmp_path
):
    give_environment(project.bed["h1"], cluster="other")
    other, before = Project(tmp_path, cache, project.bed), processes(project.bed["h1"])
    other.write(tiny, [node("h1", port=9200)], name="other", port=1338)
    assert other.json("up")["serving"]
    project.cli("up", "--check")
    other.cli("down", "--purge")
    project.cli("up", "--check")
    assert processes(project.bed["h1"]) == before


def test_a_renamed_host_is_refused_with_a_fix_that_works(project, give_environment, tiny):
    project.write(
        tiny, [node("h1"), {**node("h3"), "addr": f"{project.bed['h3'].address}:9100", "ssh": "198.18.0.3"}]
    )
    codes, said = project.refused()
    ((name, found),) = codes.items()
    assert found == ["port-in-use"] and f"down --limit {name}" in said

    project.cli("down", "--limit", name)
    give_environment(project.bed["h3"], name="198.18.0.3")

    assert project.json("up")["serving"]


def test_the_controller_moves_as_its_host_leaves(project, tiny):
    project.write(tiny, [node("h2"), {**node("h3"), "addr": "198.18.0.3:9100", "ssh": "198.18.0.3"}])
    verdict = project.json("up")
    assert verdict["serving"] and rows(verdict)["h1"] == ("retired", True)
    assert processes(project.bed["h1"]) == [] and project.is_serving()


def test_a_node_whose_host_is_dead_is_drained_and_then_taken_out(project, tiny):
    project.bed["h3"].kill()

    assert project.json("drain", "198.18.0.3:9100")["serving"]
    assert stages(project) == ["h2:9100"]

    project.write(tiny, [node("h2")])
    assert states(project.json("up")) == {"h2": "joined", "198.18.0.3": "left"}
    project.bed["h3"].boot()
    assert states(project.json("down")) == {"h2": "down", "198.18.0.3": "retired"}
    assert processes(project.bed["h3"]) == []


def test_a_host_that_leaves_is_taken_off_the_private_network(project, tiny):
    project.write(tiny, [node("h2"), node("h1")], network="wireguard")
    project.cli("up")
    project.write(tiny, [node("h2")], network="wireguard")

    assert states(project.json("up")) == {"h2": "joined", "h1": "retired"}
    assert (
        project.bed["h1"].run("ip -br link | grep flodl; ls /var/lib/flodl-network", check=False).stdout == ""
    )
