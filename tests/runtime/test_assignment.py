"""Choosing who serves, against brute force, and the parts of scheduling that touch no socket."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_modules.module_utils.model.memory import PREFILL_CHUNK
from flodl_runtime.serving.assignment import Assignment, Candidate, mend, standby_layers
from flodl_runtime.serving.membership import History
from flodl_runtime.serving.scheduler import CacheSlots, GenerationJob, ScheduledRequest, next_batch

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


def request(length, fed):
    return ScheduledRequest(GenerationJob([], 9, (), 0, 1, 0, None), 0, [1] * length, fed=fed)


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 3000), st.sampled_from([0, 1, 70, 3000])), max_size=300),
    st.integers(1, 5),
)
def test_a_batch_keeps_to_its_size_and_is_empty_only_when_nothing_can_run(shapes, stages):
    running = [request(length, max(0, length - unfed)) for length, unfed in shapes]

    batch = next_batch(running, stages, may_decode=True)

    assert sum(count for _, count in batch) <= PREFILL_CHUNK
    assert all(0 < count <= one.unfed for one, count in batch)
    assert len({one for one, _ in batch}) == len(batch)
    assert bool(batch) == any(one.unfed for one in running)


def test_decoding_requests_are_shared_out_so_that_every_stage_has_a_batch():
    assert len(next_batch([request(5, 4) for _ in range(8)], 2, may_decode=True)) == 4


def test_a_conversation_finds_its_slot_and_a_shared_opening_does_not_take_anothers():
    slots, opening = CacheSlots(2), [1, 2]
    first, _ = slots.take([*opening, 3, 4, 5, 6])
    slots.give_back(first, [*opening, 3, 4, 5, 6])
    second, cached = slots.take([*opening, 7, 8, 9])
    slots.give_back(second, [*opening, 7, 8, 9])

    assert (second != first, cached) == (True, 0)
    assert slots.take([*opening, 3, 4, 5, 6, 10]) == (first, 6)
    assert slots.take([*opening, 7, 8, 9]) == (second, 4)
