"""floDl's rules for the admission window."""

from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.config import Admission
from flodl_modules.module_utils.base.findings import Refusal
from flodl_runtime.control.window import JoinRules, Window
from flodl_runtime.settings import Settings

OPEN = {"discovery": True, "min_rank_start": 2}
ROSTER = {"roster": ("a", "b", "c")}


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def rules_of(roster=(), **given):
    """As a deploy writes them for a file that gives these keys."""
    return JoinRules.parse(Settings({**asdict(Admission(**given)), "roster": list(roster)}, Path("test")))


def seats(*ranks):
    return dict(zip("abcd", ranks, strict=False))


def standing_at(seconds, present, **rules):
    clock = Clock()
    window = Window(rules_of(**rules), clock)
    clock.now = seconds
    return window.standing(present)


@pytest.mark.parametrize(
    ("rules", "present", "early", "from_join_timeout", "at_the_cap"),
    [
        (ROSTER, seats(1, 1, 1), "closed", "closed", "closed"),
        (ROSTER, seats(8, 8), "waiting", "waiting", "expired"),
        (ROSTER | {"min_rank_start": 2}, seats(2), "waiting", "closed", "closed"),
        (ROSTER | {"min_rank_start": 2, "target_ranks": 2}, seats(1, 1), "closed", "closed", "closed"),
        (OPEN, seats(1), "waiting", "waiting", "expired"),
        (OPEN, seats(4, 4, 4), "waiting", "closed", "closed"),
        (OPEN | {"target_ranks": 3}, seats(2, 2), "closed", "closed", "closed"),
        (OPEN | {"start": "manual"}, seats(1), "waiting", "waiting", "expired"),
        (OPEN | {"start": "manual"}, seats(1, 1), "staging", "staging", "expired"),
        (ROSTER | {"start": "manual"}, seats(1, 1, 1), "staging", "staging", "expired"),
        (OPEN | {"start": "hybrid"}, seats(1, 1), "staging", "closed", "closed"),
        (OPEN | {"start": "hybrid", "target_ranks": 2}, seats(1, 1), "closed", "closed", "closed"),
    ],
)
def test_when_a_window_closes(rules, present, early, from_join_timeout, at_the_cap):
    found = [standing_at(seconds, present, **rules) for seconds in (299, 300, 600)]
    assert found == [early, from_join_timeout, at_the_cap]


def test_the_operators_word_needs_a_quorum_and_lapses_with_it():
    window = Window(rules_of(**OPEN, start="manual"), Clock())
    with pytest.raises(Refusal, match=r"1 of the 2 ranks.*no-quorum"):
        window.arm(seats(1))
    window.arm(seats(1, 1))
    assert [window.standing(one) for one in (seats(1, 1), seats(1), seats(1, 1))] == [
        "closed",
        "waiting",
        "staging",
    ]
    with pytest.raises(Refusal, match="start-is-auto"):
        Window(rules_of(**OPEN)).arm(seats(1, 1))


def test_the_countdowns_run_out():
    clock = Clock()
    window = Window(rules_of(**ROSTER), clock)
    clock.now = 412
    fields = window.describe(seats(2))
    assert (fields["window_remaining_secs"], fields["cap_remaining_secs"]) == (None, 188)
    assert (fields["joined_ranks"], fields["min_rank_start"], fields["target_ranks"]) == (2, 4, 4)


@pytest.mark.parametrize(
    ("rules", "peer", "code"),
    [(ROSTER, "10.0.0.9", "unknown-host"), (OPEN | {"tunnel_only": True}, "10.0.0.9", "tunnel-only")],
)
def test_who_may_not_join(rules, peer, code):
    with pytest.raises(Refusal, match=code):
        rules_of(**rules).check_host("z", peer)
    rules_of(**rules).check_host("a", "127.0.0.1")


@given(
    st.sampled_from(["auto", "manual", "hybrid"]),
    st.integers(1, 6),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 300), st.lists(st.integers(1, 3), max_size=4)), max_size=8),
)
def test_no_window_closes_below_its_quorum_or_stays_open_past_its_cap(start, quorum, resuming, history):
    clock, rules = Clock(), rules_of(min_rank_start=quorum, discovery=True, start=start)
    window = Window.resuming(rules, 1, 30, clock) if resuming else Window(rules, clock)
    for seconds, ranks in history:
        clock.now += seconds
        standing = window.standing(seats(*ranks))
        assert standing != "closed" or sum(ranks) >= quorum
        assert clock.now < 600 or standing in ("closed", "expired")
