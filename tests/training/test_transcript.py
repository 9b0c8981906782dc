"""What is read from the lines of floDl's agent, and how one window is told from the next."""

import pytest

from flodl_deploy.workloads.flodl.view import is_good as is_well
from flodl_modules.module_utils.agent.launcher import is_same_window, parse_state, turned_away
from flodl_modules.module_utils.agent.transcript import Transcript
from flodl_modules.module_utils.base.runs import RUNS_KEPT, read_runs, record_runs

JOINED = "cluster agent: joined as rank(s) [2, 3]; waiting for world formation (up to 600s)"


def heard(*lines):
    transcript = Transcript()
    for line in lines:
        transcript.hear(line)
    return transcript


def test_a_degraded_run_has_each_ranks_exit_and_the_lines_of_the_one_that_failed():
    run = heard(
        JOINED,
        "[a:0:r2] epoch 1",
        *(f"[a:1:r3] line {number}" for number in range(30)),
        "cluster agent: rank 3 of a exited with signal: 11 (SIGSEGV) (core dumped)",
        'cluster agent: host "a" finished DEGRADED',
    ).run(1, "a", "its binary ended with status 0")

    assert (run["outcome"], run["ranks"]) == ("degraded", [{"rank": 2, "exit": 0}, {"rank": 3, "exit": -11}])
    assert run["lines"] == [f"[a:1:r3] line {number}" for number in range(20, 30)]


def test_a_rank_cannot_speak_for_the_agent():
    run = heard(JOINED, '[a:0:r2] cluster agent: host "a" finished cleanly').run(1, "a", "it ended")
    assert (run["outcome"], run["ranks"][0]["exit"]) == ("failed", None)


def test_a_window_that_is_called_off_is_no_run():
    closed = "cluster agent: controller closed the connection while waiting for world formation"
    assert not heard(JOINED, closed).started


def test_a_repeated_name_has_its_own_finding():
    line = 'cluster agent: join REJECTED by the controller: host "a" already joined this run (duplicate join)'
    assert turned_away("a", heard(line).rejection).findings[0].code == "already-joined"


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({}, True),
        ({"members": [{"host": "a"}, {"host": "b"}], "cap_remaining_secs": 400, "phase": "staging"}, True),
        ({"members": []}, False),
        ({"cap_remaining_secs": 600}, False),
        ({"phase": "training"}, False),
    ],
)
def test_a_new_window_is_told_from_the_last(change, same):
    window = {"phase": "waiting", "members": [{"host": "a"}], "cap_remaining_secs": 500}
    assert is_same_window(window, window | change) == same


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"phase": "waiting"}', b'{"phase": "waiting", "members": [1]}', b"\xff"]
)
def test_another_program_on_the_port_is_no_launcher(body):
    assert parse_state(b"HTTP/1.1 200 OK\r\n\r\n" + body) is None


def test_the_list_keeps_the_last_runs_of_this_workload_and_the_newest_decides(tmp_path):
    failed, clean = heard(JOINED), heard(JOINED, 'cluster agent: host "a" finished cleanly')
    for number in range(1, 9):
        record_runs(tmp_path, "flodl", [failed.run(number, "a", "it ended")])

    def well():
        return is_well({"hosts": [], "gone": [], "runs": read_runs(tmp_path, "flodl")})

    assert not well()
    record_runs(tmp_path, "flodl", [clean.run(8, "a", "it ended")])
    assert well()
    assert [run["run"] for run in read_runs(tmp_path, "flodl")] == list(range(9 - RUNS_KEPT, 9))
    assert read_runs(tmp_path, "torch") == []
