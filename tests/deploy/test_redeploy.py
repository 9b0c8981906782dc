"""Redeploys with detached processes, and on a private network. test_without_root.py has user units."""

import json
import os
import signal

import pytest

from flodl_modules.module_utils.network.settings import Names, secret_of

from . import redeploys
from .project import Project, node, states
from .redeploys import BREAKS_A_NODE, BREAKS_THE_CONTROLLER, OWN_KEY, active, edited, records
from .test_without_root import NO_LINGER

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="module", params=["wireguard", "detached"])
def project(request, make_bed, cache, give_environment, tiny, tmp_path_factory):
    """The private network comes with system units."""
    private = request.param == "wireguard"
    with make_bed(2) as bed:
        for host in bed.hosts:
            host.write("/etc/polkit-1/rules.d/10-no-linger.rules", NO_LINGER)
        give_environment(*bed.hosts, user="root" if private else "op")
        project = Project(tmp_path_factory.mktemp("redeploy"), cache, bed)
        (project.folder / "key").write_text(OWN_KEY)
        nodes = [node(name, user=None if private else "op") for name in ("h1", "h2")]
        project.write(tiny, nodes, api_key_file="key", **({"network": "wireguard"} if private else {}))
        project.private = private
        assert project.json("up")["serving"]
        yield project


def assert_network_follows_the_token(project):
    for host in project.bed.hosts if project.private else ():
        assert host.run(f"cat {Names('default').secret}").stdout == secret_of(records(project)["token"])


def test_a_new_token_fails_no_request(project, tiny):
    redeploys.change_the_token(project, tiny)
    assert_network_follows_the_token(project)


def test_a_controller_that_cannot_start_is_rolled_back_before_another_host_switches(project, tiny):
    redeploys.fail_and_roll_back(project, tiny, "h1", BREAKS_THE_CONTROLLER)
    assert_network_follows_the_token(project)


def test_an_interrupted_run_keeps_the_way_back_and_force_waits_for_nothing(project):
    before = records(project), active(project)
    with edited(project, "h2", BREAKS_A_NODE):
        deploy = project.start("fdl-deploy", "up", "--new-token")
        next(line for line in deploy.stderr if "waiting for the controller to list it" in line)
        os.killpg(deploy.pid, signal.SIGINT)
        deploy.communicate(timeout=120)
        assert "is on trial" in project.json("status", expect=1)["pending"][0]["what"]

    with edited(project, "h2", {**BREAKS_A_NODE, "SECOND": "try"}):
        done = project.cli("up", "--json", "--force", expect=1)

    verdict = json.loads(done.stdout)
    assert (states(verdict), verdict["serving"]) == ({"h1": "restored", "h2": "failed"}, True)
    assert "letting requests in flight finish" not in done.stderr
    assert (records(project), active(project)) == before
