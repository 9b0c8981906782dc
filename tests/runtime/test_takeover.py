"""No standby: the survivors share out a lost stage's layers."""

import pytest

from .rig import Rig
from .test_failover import ASK, answers_through

pytestmark = pytest.mark.slow


def layers(state):
    return [(one["host"], one["role"], one["layers"]) for one in state["stages"]]


def test_survivors_take_the_layers_and_the_lost_node_returns_as_a_standby(tiny, tmp_path):
    with Rig(tmp_path, tiny, [0, 2, 4, 6]) as rig:
        unbroken = rig.start().ask(**ASK)["token_ids"]

        assert answers_through(rig, rig.stages[1].kill, ASK) == [unbroken]

        rig.start_stage(1)
        shared = [("h0", "active", "0:3"), ("h2", "active", "3:6"), ("h1", "standby", "3:6")]
        assert layers(rig.settled()) == shared

        assert answers_through(rig, lambda: rig.client.order("/failback"), ASK) == [unbroken]
        planned = [("h0", "active", "0:2"), ("h1", "active", "2:4"), ("h2", "active", "4:6")]
        assert layers(rig.settled(as_planned=True)) == planned
