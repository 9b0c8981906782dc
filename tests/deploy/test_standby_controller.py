"""On test hosts: h1 and h2 have a stage and a controller each, and h3 a standby for h1."""

import json
import time

import pytest

from tests.bed.process import wait_until

from .project import Project, node, our_files, processes

pytestmark = [pytest.mark.hosts, pytest.mark.long]
NODES = [node("h1"), node("h2"), node("h3", role="standby", standby_for="h1:9100")]


@pytest.fixture(scope="module")
def project(make_bed, cache, tiny, tmp_path_factory):
    with make_bed(3) as bed:
        project = Project(tmp_path_factory.mktemp("pair"), cache, bed)
        project.write(tiny, NODES, standby_controller={"host": "h2"})
        assert project.json("up")["serving"]
        project.key = project.cli("key", "ada").stdout.strip()
        yield project


def status_of(project, host):
    """That of one request from h3 to this host's controller."""
    body = json.dumps({"prompt": "Hello", "max_tokens": 2})
    command = f"curl -s -m 100 -o /dev/null -w '%{{http_code}}' -H 'Authorization: Bearer {project.key}'"
    return (
        project.bed["h3"].run(f"{command} -d '{body}' http://{host}:1337/v1/completions", check=False).stdout
    )


def roles(project):
    return {one["host"]: one["state"] for one in project.json("status")["controllers"]}


def test_the_second_serves_while_the_first_host_is_off_and_a_deploy_leaves_it_active(project):
    assert roles(project) == {"h1": "active", "h2": "standby"}
    assert [status_of(project, host) for host in ("h1", "h2")] == ["200"] * 2

    project.bed["h1"].kill()
    began = time.monotonic()
    try:
        assert status_of(project, "h2") == "200"
        print(f"Answered {time.monotonic() - began:.1f} s after the host was switched off.")
        assert roles(project) == {"h1": "absent", "h2": "active"}
        assert project.json("generate", "Hello", "--raw", "--max-tokens", "2")["token_ids"]
        told = project.json("key", "ada")
        assert (told["key"], told["standby"]["https_url"]) == (project.key, "https://h2:1337/v1")
    finally:
        project.bed["h1"].boot()

    wait_until(lambda: len(project.json("status")["members"]) == 3, "h1's stage to return")
    assert not any(row["changed"] for row in project.json("up")["hosts"])
    assert roles(project) == {"h1": "standby", "h2": "active"}


def test_a_deploy_that_restarts_everything_fails_no_request_at_either_address(project, tiny):
    before = roles(project)
    project.write(tiny, NODES, pipeline={"max_requests": 8}, standby_controller={"host": "h2"})
    up, statuses = project.start("fdl-deploy", "up", "--json"), []
    next(line for line in up.stderr if "requests in flight" in line)
    while up.poll() is None:
        statuses += [status_of(project, host) for host in ("h1", "h2")]

    assert json.loads(up.communicate()[0])["serving"]
    assert (set(statuses), roles(project)) == ({"200"}, before)


def test_the_second_is_removed_and_added_and_a_purge_leaves_nothing(project, tiny):
    project.write(tiny, NODES, pipeline={"max_requests": 8})
    assert project.json("up")["serving"]
    assert [status_of(project, host) for host in ("h1", "h2")] == ["200", "000"]

    project.write(tiny, NODES, pipeline={"max_requests": 8}, standby_controller={"host": "h3"})
    assert project.json("up")["serving"]
    assert (roles(project), status_of(project, "h3")) == ({"h1": "active", "h3": "standby"}, "200")

    project.cli("down", "--purge")
    assert not any(
        processes(project.bed[host]) or our_files(project.bed[host]) for host in ("h1", "h2", "h3")
    )
