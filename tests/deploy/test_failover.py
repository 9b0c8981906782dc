"""Faults in mid-answer on test hosts, and what a deploy makes of them."""

import json

import pytest

from tests.bed.process import wait_until
from tests.runtime.tiny import make_tiny_model

from .project import states
from .standbys import FAULTS, HOSTS, deployed, pid, serving

pytestmark = pytest.mark.hosts


@pytest.fixture(scope="module")
def cluster(make_bed, cache, give_environment, tmp_path_factory):
    model = make_tiny_model(tmp_path_factory.mktemp("model"), eos_token_id=None, max_position_embeddings=2048)
    folder = tmp_path_factory.mktemp("failover")
    settings = {"heartbeat_timeout": 3, "speculation": False}  # drafts could end an answer before its fault
    with make_bed(4) as bed:
        give_environment(*bed.hosts)
        with deployed(bed, folder, cache, model, **settings) as lab:
            lab.unbroken = answer(lab)
            assert len(set(lab.unbroken)) > 10
            yield lab


@pytest.fixture
def lab(cluster):
    cluster.reset()
    return cluster


def answer(lab, fault=lambda: None):
    return [event["token_id"] for event in lab.ask("Once upon a time", 1000, fault)]


@pytest.mark.parametrize("fault", ["kill", "power loss", "partition"])
@pytest.mark.parametrize("index", range(3), ids=["first", "middle", "last"])
def test_an_answer_is_that_of_an_unbroken_run(lab, index, fault):
    host, (strike, mend) = lab.bed[HOSTS[index]], FAULTS[fault]
    before = lab.state()["stages"][3 + index]["steps"]

    try:
        tokens = answer(lab, lambda: strike(host))
    finally:
        mend(host)

    assert tokens == lab.unbroken
    now = lab.settle()
    assert serving(now)[index] == f"h4:{9101 + index}"
    assert now["stages"][index]["steps"] > before  # so the fault did fall within the answer
    returned = next(stage for stage in now["stages"] if stage["host"] == host.name)
    assert (returned["role"], returned["covers"]) == ("standby", serving(now)[index])


def test_a_cut_between_two_stages_that_both_reach_the_controller_fails_over_too(lab):
    host = lab.bed["h3"]
    rule = f"ip saddr {lab.bed['h2'].address} drop"
    chain = f"table ip cut {{\nchain in {{\ntype filter hook input priority 0\n{rule}\n}}\n}}\n"

    try:
        assert answer(lab, lambda: host.run("nft -f -", input=chain)) == lab.unbroken
    finally:
        host.run("nft delete table ip cut")

    assert serving(lab.state()) == ["h1:9100", "h2:9100", "h4:9103"]


def test_a_flapping_link_causes_one_failover_and_a_redeploy_leaves_it(lab):
    host, before = lab.bed["h2"], lab.state()["failovers"]
    for _ in range(2):
        host.cut()
        wait_until(lambda: len(lab.state()["members"]) == 5, "the loss")
        host.heal()
        failed_over = lab.settle()
    assert failed_over["failovers"] == before + 1

    verdict = lab.project.json("up")

    assert not any(row["changed"] for row in verdict["hosts"])
    assert "h4:9102 has 2:4" in " ".join(verdict["notes"])
    assert (lab.state()["epoch"], serving(lab.state())) == (failed_over["epoch"], serving(failed_over))
    assert "serves as planned" in lab.project.cli("failback").stdout


def test_drain_retires_a_node_without_failing_a_request_and_a_redeploy_leaves_it_retired(lab):
    controller = pid(lab.bed["h4"], "controller")

    drain = lab.project.start("fdl-deploy", "drain", "h2:9100", "--json")
    next(line for line in drain.stderr if "services" in line)
    while drain.poll() is None:
        assert answer(lab) == lab.unbroken

    assert states(json.loads(drain.communicate()[0]))["h2"] == "ready"
    assert serving(lab.state()) == ["h1:9100", "h4:9102", "h3:9100"]
    assert pid(lab.bed["h4"], "controller") == controller
    assert lab.bed["h2"].run("pgrep -f 'app[.]pyz'", check=False).stdout == ""
    verdict = lab.project.json("up")
    assert not any(row["changed"] for row in verdict["hosts"])
    assert "h2:9100 is retired" in " ".join(verdict["notes"])
