"""Choosing who serves, against brute force."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_runtime.serving.cluster.assignment import Assignment, Candidate, mend, standby_layers
from flodl_runtime.serving.cluster.membership import History

CHAIN = (Assignment("a", "h", (0, 2)), Assignment("b", "h", (2, 5)), Assignment("c", "h", (5, 6)))
seeded = settings(derandomize=True, deadline=None, max_examples=200)


def candidate(addr, holds, most=0, loaded=True, covers=None):
    return Candidate(addr, "h", holds, loaded, lambda start, stop: stop - start <= most, covers)


def present(*nodes):
    return {node.addr: node for node in nodes}


def split(chain):
    return chain and [(seat.addr, *seat.layers) for seat in chain]


@seeded
@given(st.lists(st.integers(1, 3), min_size=2, max_size=4), st.data())
def test_survivors_get_a_chain_that_they_can_hold_whenever_there_is_one(sizes, data):
    cuts = [0, *itertools.accumulate(sizes)]
    chain = tuple(Assignment(f"n{index}", "h", one) for index, one in enumerate(itertools.pairwise(cuts)))
    alive = data.draw(st.lists(st.sampled_from(chain), unique=True))
    nodes = [candidate(s.addr, s.layers, data.draw(st.integers(0, 6))) for s in chain if s in alive]

    found = mend(chain, present(*nodes), cuts[-1])

    inner = itertools.combinations_with_replacement(range(cuts[-1] + 1), max(0, len(nodes) - 1))
    splits = (itertools.pairwise([0, *ends, cuts[-1]]) for ends in inner) if nodes else ()
    possible = any(
        all(a == b or node.can_serve((a, b)) for node, (a, b) in zip(nodes, one, strict=True))
        for one in splits
    )
    assert (found is not None) == possible
    if found:
        assert [layer for seat in found for layer in range(*seat.layers)] == list(range(cuts[-1]))
        assert len({seat.addr for seat in found}) == len(found)
        assert all(present(*nodes)[seat.addr].can_serve(seat.layers) for seat in found)


def test_a_loaded_standby_comes_before_a_node_that_must_load_and_its_own_before_another():
    a, c = candidate("a", (0, 2), 6), candidate("c", (5, 6), 6)
    spares = [candidate("r", None, 6, False), candidate("s", (2, 5)), candidate("t", (2, 5), covers="b")]
    restarted = candidate("b", (2, 5), loaded=False)

    assert mend(CHAIN, present(a, c, restarted, *spares), 6)[1].addr == "t"
    assert mend(CHAIN, present(a, c, *spares[:2]), 6)[1].addr == "s"
    assert mend(CHAIN, present(a, c, spares[0]), 6)[1].addr == "r"
    assert split(mend(CHAIN, present(a, c), 6)) in ([("a", 0, 3), ("c", 3, 6)], [("a", 0, 4), ("c", 4, 6)])


def test_nodes_with_no_plan_share_the_model_evenly():
    clones = present(*(candidate(name, None, 9, False) for name in "xyz"))
    assert split(mend((), clones, 9)) == [("x", 0, 3), ("y", 3, 6), ("z", 6, 9)]


def test_spares_cover_the_largest_uncovered_stages_that_they_fit():
    spares = present(
        candidate("s", (2, 5)), candidate("t", None, 6), candidate("u", None, 1), candidate("v", None)
    )
    assert standby_layers(CHAIN, spares, {}) == {"s": (2, 5), "t": (0, 2), "u": (5, 6)}


def test_a_node_that_keeps_losing_its_link_waits_longer_each_time_to_be_trusted():
    history, waits = History(), []
    for _ in range(9):
        history.note_loss("flapping", "lost")
        waits.append(history.settling("flapping"))
    assert waits == sorted(waits)
    assert (waits[-1], history.settling("restarted")) == (60, 1.5)
