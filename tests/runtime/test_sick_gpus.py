"""A node whose agent has found its GPU sick hands over to a standby, and serves on without one."""

import urllib.request
from dataclasses import replace
from types import SimpleNamespace

import pytest

from flodl_deploy.workloads.pipeline.view import show as print_pipeline
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.gpu_faults import record_faults
from flodl_runtime.control import clock
from flodl_runtime.serving.cluster.assignment import Assignment, Candidate, relieve
from flodl_runtime.serving.cluster.placement import Placement

from .rig import Rig, code_of

FAULT = Finding("gpu-ecc-errors", "GPU 0 has had errors.", "Reset it.")
CHAIN = (Assignment("a", "h", (0, 2)), Assignment("b", "h", (2, 6)))
A, B, WARM, COLD = (
    Candidate(addr, "h", holds, bool(holds), lambda start, stop: True)
    for addr, holds in {"a": (0, 2), "b": (2, 6), "warm": (2, 6), "cold": None}.items()
)
SICK = replace(B, sick=True)


def present(*nodes):
    return {node.addr: node for node in nodes}


@pytest.mark.parametrize(
    ("nodes", "last"),
    [
        ((B, WARM), "b"),
        ((SICK,), "b"),
        ((SICK, COLD, WARM), "warm"),
        ((SICK, COLD, replace(WARM, sick=True)), "cold"),
        ((SICK, replace(COLD, fits=lambda start, stop: False)), "b"),
    ],
)
def test_only_a_well_spare_that_fits_takes_a_sick_nodes_place(nodes, last):
    assert relieve(CHAIN, present(A, *nodes)) == (CHAIN[0], replace(CHAIN[1], addr=last))


def test_a_standby_that_cannot_link_is_tried_once_and_none_during_a_deploy(tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: 0.0)
    config = SimpleNamespace(state_dir=tmp_path, stall_timeout=60, signature="s", chain=CHAIN, discovers=True)
    placement, nodes = Placement(config, 6), present(A, SICK, WARM)
    placement.commit(CHAIN)
    placement.hold(60)
    assert placement.choose(nodes) == CHAIN

    placement.release()
    assert placement.choose(nodes)[1].addr == "warm"
    assert placement.blame(["a", "warm"], nodes)
    assert placement.choose(nodes) == CHAIN
    placement.commit(CHAIN)
    assert placement.relieved(CHAIN, nodes) == CHAIN


@pytest.mark.slow
def test_a_sick_node_hands_over_to_its_standby_and_one_without_serves_on(tiny, tmp_path, capsys):
    with Rig(tmp_path, tiny, [0, 2, 6], standbys=[1], max_ram=1) as rig:
        rig.start().settled()
        answer = rig.ask(max_tokens=100)["token_ids"]
        stream = rig.client.generate(prompt="Hello", max_tokens=100)
        next(stream)
        for index in (0, 1):
            record_faults(rig.stages[index].folder / "progress.health", [FAULT])

        state = rig.state(lambda state: state["serving"] and state["failovers"] and state["gpu_faults"][1:])

        assert list(stream)[-1]["token_ids"] == rig.ask(max_tokens=100)["token_ids"] == answer
        assert [one["addr"] for one in state["stages"] if one["role"] == "active"] == rig.addrs[::2]
        print_pipeline(state)
        assert f"sick GPU on {rig.addrs[1]}: {FAULT}" in capsys.readouterr().out
        with urllib.request.urlopen(f"http://127.0.0.1:{rig.port}/metrics", timeout=60) as reply:
            assert "flodl_gpu_sick 2.0" in reply.read().decode()
        with pytest.raises(Refusal) as caught:
            rig.client.order("/failback")
        assert code_of(caught) == "gpu-ecc-errors"

        record_faults(rig.stages[1].folder / "progress.health", [])
        rig.state(lambda state: len(state["gpu_faults"]) == 1)
        rig.client.order("/failback")
        assert rig.settled(as_planned=True)["gpu_faults"][0]["addr"] == rig.addrs[0]
