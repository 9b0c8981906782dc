"""Three stages on h1 to h3. h4 has the controller and a standby for each."""

import json
import sys

import pytest

from tests.bed.process import wait_until
from tests.runtime.tiny import make_tiny_model

from .project import Project, node, states

pytestmark = pytest.mark.hosts
STAGES = {"first": "h1", "middle": "h2", "last": "h3"}
TOKENS = 1500
# Asks as `fdl-deploy generate` does, once for each line of its input, and prints each event as it comes.
ASKER = f"""
import json, sys
from flodl_deploy.access import controller_client
from flodl_deploy.common import load
with controller_client(load(None, None), asks=True) as client:
    for line in sys.stdin:
        if line.startswith("/"):
            print(json.dumps(client.order(line.strip())), flush=True)
            continue
        for event in client.generate(prompt=line, max_tokens={TOKENS}):
            print(json.dumps(event), flush=True)
"""


@pytest.fixture(scope="module")
def cluster(make_bed, cache, tmp_path_factory):
    model = make_tiny_model(tmp_path_factory.mktemp("model"), eos_token_id=None, max_position_embeddings=2048)
    with make_bed(4) as bed:
        project = Project(tmp_path_factory.mktemp("failover"), cache, bed)
        standbys = [
            node("h4", port=9101 + index, role="standby", standby_for=f"{host}:9100")
            for index, host in enumerate(STAGES.values())
        ]
        project.write(
            model,
            [*map(node, STAGES.values()), *standbys],
            pipeline={"heartbeat_timeout": 3},
            controller={"host": "h4", "ssh": "h4"},
        )
        assert project.json("up")["serving"]
        with project.start(sys.executable, "-c", ASKER) as project.asker:
            project.unbroken = answer(project)
            assert len(set(project.unbroken)) > 10
            yield project
            project.asker.kill()


@pytest.fixture
def project(cluster):
    """As planned, with every standby ready."""
    settle(cluster)
    say(cluster, "/failback")
    wait_until(lambda: state(cluster)["as_planned"], "the plan", 60)
    settle(cluster)
    return cluster


def say(project, line):
    print(line, file=project.asker.stdin, flush=True)
    return hear(project)


def hear(project):
    return json.loads(project.asker.stdout.readline() or pytest.fail(project.asker.stderr.read()))


def answer(project, fault=lambda: None):
    """The tokens as they were streamed, with the fault struck after the first."""
    events = [say(project, "Once upon a time")]
    fault()
    while not events[-1].get("done"):
        events.append(hear(project))
    return [event["token_id"] for event in events[:-1]]


def state(project):
    return json.loads(project.bed["h4"].run("curl -s http://127.0.0.1:1337/state.json").stdout)


def settle(project):
    def ready():
        now = state(project)
        return now["serving"] and all(stage["state"] == "joined" for stage in now["stages"])

    wait_until(ready, "every node to join", 120)
    return state(project)


def serving(now):
    return [stage["addr"] for stage in now["stages"] if stage["role"] == "active"]


def pid(host, service, process="child"):
    status = host.run(f"cat ~/.flodl/clusters/default/hosts/*/run/{service}.status").stdout
    return json.loads(status)[process]


def kill_stage(host):
    host.run(f"kill -9 {pid(host, 'node-9100')}")


@pytest.mark.parametrize("fault", ["kill", "power loss", "partition"])
@pytest.mark.parametrize("place", STAGES)
def test_an_answer_is_that_of_an_unbroken_run(project, place, fault):
    host, index = project.bed[STAGES[place]], list(STAGES).index(place)
    strike, mend = {
        "kill": (lambda: kill_stage(host), lambda: None),
        "power loss": (host.kill, host.boot),
        "partition": (host.cut, host.heal),
    }[fault]
    before = state(project)["stages"][3 + index]["steps"]

    try:
        tokens = answer(project, strike)
    finally:
        mend()

    assert tokens == project.unbroken
    now = settle(project)
    assert serving(now)[index] == f"h4:{9101 + index}"
    assert now["stages"][index]["steps"] > before  # so the fault did fall within the answer
    returned = next(stage for stage in now["stages"] if stage["host"] == host.name)
    assert (returned["role"], returned["covers"]) == ("standby", serving(now)[index])


def test_a_cut_between_two_stages_that_both_reach_the_controller_fails_over_too(project):
    host = project.bed["h3"]
    rule = f"ip saddr {project.bed['h2'].address} drop"
    chain = f"table ip cut {{\nchain in {{\ntype filter hook input priority 0\n{rule}\n}}\n}}\n"

    try:
        assert answer(project, lambda: host.run("nft -f -", input=chain)) == project.unbroken
    finally:
        host.run("nft delete table ip cut")

    assert serving(state(project)) == ["h1:9100", "h2:9100", "h4:9103"]


def test_a_flapping_link_causes_one_failover_and_a_redeploy_leaves_it(project):
    host, before = project.bed["h2"], state(project)["failovers"]
    for _ in range(2):
        host.cut()
        wait_until(lambda: len(state(project)["members"]) == 5, "the loss", 30)
        host.heal()
        failed_over = settle(project)
    assert failed_over["failovers"] == before + 1

    verdict = project.json("up")

    assert not any(row["changed"] for row in verdict["hosts"])
    assert "h4:9102 has 2:4" in " ".join(verdict["notes"])
    assert (state(project)["epoch"], serving(state(project))) == (failed_over["epoch"], serving(failed_over))
    assert "serves as planned" in project.cli("failback").stdout


def test_drain_retires_a_node_without_failing_a_request_and_a_redeploy_leaves_it_retired(project):
    controller = pid(project.bed["h4"], "controller")

    drain = project.start("fdl-deploy", "drain", "h2:9100", "--json")
    next(line for line in drain.stderr if "services" in line)
    while drain.poll() is None:
        assert answer(project) == project.unbroken

    assert states(json.loads(drain.communicate()[0]))["h2"] == "ready"
    assert serving(state(project)) == ["h1:9100", "h4:9102", "h3:9100"]
    assert pid(project.bed["h4"], "controller") == controller
    assert project.bed["h2"].run("pgrep -f 'app[.]pyz'", check=False).stdout == ""
    verdict = project.json("up")
    assert not any(row["changed"] for row in verdict["hosts"])
    assert "h2:9100 is retired" in " ".join(verdict["notes"])
