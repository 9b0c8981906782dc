"""The controller's decisions, on a clock that the test moves."""

import asyncio
import json
from dataclasses import asdict, replace

import pytest

from flodl_deploy.planning.run_report import judge_run
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.versions.pin import UNNAMED_RUN
from flodl_runtime.training.coordinator import CohortConfig, Coordinator
from flodl_runtime.training.messages import Report
from flodl_runtime.training.server import describe
from flodl_runtime.training.submission import Submissions
from tests.runtime.rig import STATE_SCHEMA

from .test_window import Clock, rules_of

BYSTANDER = "Traceback\nRuntimeError: Connection closed by peer [10.0.0.2]:4000"


def hello(host, **changes):
    node = {"identity": f"id-{host}", "instance": f"pid-{host}", "release": "r1", "signature": "s1"}
    return {**node, "host": host, "build": "cpu", "ip": "10.0.0.1", "devices": [], "gpus": [], **changes}


class Scene:
    """A coordinator, and hosts that do at once as they are told."""

    def __init__(self, folder, loop, hosts="abc", **rules):
        self.clock, self.loop, self.reports, self.orders, self.deaf = Clock(), loop, {}, {}, set()
        rules = rules_of(**{"roster": tuple("abc"), "min_rank_start": 2, **rules})
        self.config = CohortConfig("lab", "r1", "127.0.0.1", 1337, "token", folder, 120, (), None, rules, 3)
        self.pins = {}
        self.restart()
        self.join(*hosts)

    def restart(self):
        self.coordinator = Coordinator(self.config, self.clock)
        self.members = self.coordinator.members

    def join(self, *hosts, **changes):
        for host in hosts:
            node = hello(host, run=self.pins.get(host, ""), **changes)
            admit = self.members.admit(node, "10.0.0.1", self.coordinator.held)
            self.tell(self.loop.run_until_complete(admit), self.reports.get(host, Report()))
        return self.wait(0)

    def tell(self, member, report):
        self.reports[member.host] = report
        self.members.hear(member, {"type": "report", **asdict(report)})

    def end(self, host, status=0, log=""):
        self.tell(self.members.get(host), Report("ended", self.reports[host].forming, status=status, log=log))

    def cut(self, *hosts):
        for host in hosts:
            self.members.remove(self.members.get(host), "it was silent")
        return self.wait(0)

    def wait(self, seconds):
        self.clock.now += seconds
        for _ in range(6):
            self.coordinator.advance()
            for member in self.members:
                while not member.outbox.empty() and member.host not in self.deaf:
                    self._obey(member, json.loads(member.outbox.get_nowait()))
        STATE_SCHEMA.validate(self.state)
        return (
            self.state["phase"],
            self.state["epoch"],
            "".join(seat["host"] for seat in self.state["cohort"]),
        )

    def _obey(self, member, order):
        forming, stage = order.get("forming"), self.reports[member.host].stage
        if order["type"] == "pin":
            self.pins[member.host] = order["run"]
        elif order["type"] == "unpin":
            del self.pins[member.host]
            self.members.hear(member, {"type": "unpinned"})
        elif order["type"] == "form":
            self.tell(member, Report("ready", forming, "10.0.0.1", 4000))
        elif order["type"] == "start":
            self.orders[member.host] = order["orders"]
            self.tell(member, Report("running", forming))
        elif order["type"] == "stop" and stage != "ended":
            self.tell(member, Report("ended", forming, stopped=True) if stage == "running" else Report())

    @property
    def state(self):
        return describe(self.coordinator)


@pytest.fixture
def scene(tmp_path):
    loop = asyncio.new_event_loop()
    yield lambda *hosts, **rules: Scene(tmp_path, loop, *hosts, **rules)
    loop.close()


def test_a_quorum_goes_on_without_rank_0_and_its_return_costs_nothing(scene):
    run = scene()
    assert run.cut("a") == run.wait(4) == ("training", 1, "abc")
    assert run.wait(1) == ("training", 2, "bc")
    assert (run.orders["b"]["place"], run.state["failures"], run.state["error"]["code"]) == (
        0,
        0,
        "host-lost",
    )
    assert run.join("a") == ("training", 2, "bc")
    assert run.reports["a"].stopped  # its ranks were still waiting for the others


def test_ranks_keep_the_files_order_and_other_hosts_their_first_place(scene):
    run = scene("", roster=("b", "a"), discovery=True, target_ranks=4)
    assert run.join(*"yaxb") == ("training", 1, "bayx")
    run.restart()
    run.join(*"xayb")
    assert crash(run, *"abxy") == ("training", 2, "bayx")


def test_hosts_share_the_checkpoint_folder_all_or_none(scene):
    run = scene("", min_rank_start=3)
    run.join("a", checkpoints="one")
    run.join("b", checkpoints="two")
    for folder in ("one", ""):
        with pytest.raises(Refusal, match="checkpoint-not-shared"):
            run.join("c", checkpoints=folder)
    assert run.join("c", checkpoints="three")[0] == "training"


def test_a_host_that_leaves_the_roster_finishes_its_run_and_gets_no_other(scene):
    run = scene()
    run.config = replace(run.config, rules=replace(run.config.rules, roster=tuple("ab")))
    run.restart()
    assert run.join(*"abc") == run.wait(1000) == ("training", 1, "abc")
    for host in "abc":
        run.end(host)
    assert run.wait(0)[0] == "done"
    run.coordinator.start(again=True)
    assert run.wait(0)[::2] == ("training", "ab")
    run.cut("c")
    with pytest.raises(Refusal, match="not on the controller's roster"):
        run.join("c")


def test_a_dropped_connection_costs_no_job(scene):
    run = scene()
    run.cut("a", "b", "c")
    assert run.wait(200) == run.join("a") == run.wait(3) == run.join("b", "c") == ("training", 1, "abc")
    assert run.wait(1000) == ("training", 1, "abc")


def test_without_a_quorum_it_waits_then_fails_and_can_go_on(scene):
    run = scene(start="manual")
    run.coordinator.start()
    run.wait(0)
    run.cut("a", "b")
    assert run.wait(30) == ("waiting", 1, "abc")
    assert (run.wait(600)[0], run.state["error"]["code"]) == ("failed", "window-expired")
    assert run.join("b")[0] == "failed"
    run.coordinator.start(reopen=True)
    assert run.wait(0)[0] == "waiting"
    assert (run.wait(30), run.state["run"]) == (("training", 2, "bc"), 1)


def test_ranks_that_fail_because_a_host_is_gone_cost_no_try(scene):
    run = scene()
    run.end("b", 1, BYSTANDER)
    run.deaf.add("a")
    run.wait(0)
    run.wait(5)
    run.cut("a")
    assert (run.wait(5), run.state["failures"]) == (("training", 2, "bc"), 0)


def test_the_traceback_is_that_of_the_rank_at_fault(scene):
    run = scene()
    run.end("a", 1, BYSTANDER)
    run.end("c", 1, "Traceback\nValueError: nan")
    run.wait(0)
    assert run.wait(2) == ("training", 2, "abc")
    assert (run.state["traceback"], run.state["failures"]) == ("Traceback\nValueError: nan", 1)


def test_a_failed_run_stays_failed_until_a_deploy_changes_something(scene):
    run = scene("a", roster=("a",), min_rank_start=1)
    for _ in range(3):
        run.end("a", 1)
        run.wait(0)
    run.restart()
    assert run.join("a") == ("failed", 3, "a")
    run.cut("a")
    assert (run.join("a", signature="s2"), run.state["run"]) == (("training", 4, "a"), 2)


def test_a_finished_run_stays_finished_whatever_is_deployed(scene):
    run = scene()
    for host in "abc":
        run.end(host)
        run.wait(0)
        run.cut(host)  # as a machine does that switches itself off
        run.wait(1)
    run.restart()
    assert run.join(*"abc", signature="s2", release="r2") == run.wait(5000) == ("done", 1, "abc")
    with pytest.raises(Refusal, match="window-closed"):
        run.coordinator.start()
    run.coordinator.start(again=True)
    assert (run.wait(0), run.state["run"]) == (("training", 2, "abc"), 2)
    with pytest.raises(Refusal, match="window-closed"):
        run.coordinator.start(again=True)


def test_a_cancelled_run_stays_ended_whatever_returns_restarts_or_is_deployed(scene):
    run = scene()
    run.cut("c")
    run.coordinator.cancel(2)
    assert not run.state["cancelled"]
    run.coordinator.cancel(1)
    run.wait(0)
    run.restart()
    run.join("a", "b")
    assert run.wait(1000) == run.join("c") == ("done", 1, "abc")
    run.cut(*"abc")
    assert run.join(*"abc", signature="s2") == ("done", 1, "abc")
    assert run.reports["c"].stopped and run.pins == {}
    assert [(one["outcome"], one["exit"]) for one in run.state["history"]] == [("cancelled", 143)]


def test_a_submitted_run_begins_only_with_hosts_that_took_it_up(scene):
    run = scene("ab", start="manual")
    run.coordinator.expect("request", list(run.members))
    run.join("a", "b")
    assert run.wait(100) == ("waiting", 0, "")
    assert run.join("a", "b", request="request") == ("training", 1, "ab")


def test_after_a_power_cut_the_whole_cohort_is_waited_for(scene):
    run = scene()
    run.reports.clear()
    run.restart()
    assert run.join("a", "b") == run.wait(40) == ("training", 1, "abc")
    assert run.join("c") == ("training", 2, "abc")


def test_a_host_that_never_gets_ready_is_left_out(scene):
    run = scene("ab")
    run.deaf.add("c")
    assert run.join("c")[0] == run.wait(119)[0] == "forming"
    assert run.wait(2) == ("training", 1, "ab")


def test_f25_a_duplicate_never_replaces_the_first_even_while_that_is_away(scene):
    run = scene()
    run.restart()
    with pytest.raises(Refusal, match="duplicate-host"):
        run.join("a", identity="a clone", instance="another")
    assert run.join(*"abc") == run.wait(100) == ("training", 1, "abc")


@pytest.mark.parametrize(
    ("builds", "backend"), [(["cu126", "cu130"], "nccl"), (["cu126", "rocm7.2"], "gloo")]
)
def test_nccl_is_advised_only_among_one_vendors_gpus(scene, builds, backend):
    run = scene("", roster=("a", "b"))
    for host, build in zip("ab", builds, strict=True):
        run.join(host, build=build, devices=[0, 1], gpus=["x", "y"])
    assert (run.orders["b"]["backend"], run.state["cohort"][1]["ranks"]) == (backend, [2, 3])


@pytest.mark.parametrize(("status", "then"), [(0, ("done", 0, "")), (1, ("training", 1, "abc"))])
def test_a_moved_controller_lets_the_job_end_and_does_not_repeat_a_finished_one(
    scene, tmp_path, status, then
):
    run = scene()
    pins = dict(run.pins)
    (tmp_path / "run.json").unlink()
    run.restart()
    assert run.join(*"abc") == run.wait(5000) == ("waiting", 0, "")
    for host in "abc":
        assert run.reports[host].stage == "running"
        run.end(host, status)
    assert run.wait(0) == then
    assert run.pins == (pins if status else {})


def test_run_does_not_take_a_moved_controllers_old_run_for_its_own(scene, tmp_path):
    run = scene()

    def begin():
        return run.loop.run_until_complete(Submissions(run.coordinator, None)._begin(None, {}, 3600))

    assert begin() == 1
    for name in ("run.json", "history.json"):
        (tmp_path / name).unlink()
    run.restart()
    run.join(*"abc")
    with pytest.raises(Refusal, match="run-under-way"):
        begin()


def test_the_verdict_refuses_a_quorum_that_the_roster_cannot_make(scene):
    run = scene("ab", min_rank_start=4)
    assert "is waiting" in judge_run(run.state, discovery=False)
    run.join("c")
    assert "is waiting" in judge_run(run.state, discovery=True)
    with pytest.raises(Refusal, match="no-quorum"):
        judge_run(run.state, discovery=False)


def test_a_damaged_record_is_not_taken_for_a_new_run(scene, tmp_path):
    (tmp_path / "run.json").write_text('{"format": 1, "ru')
    with pytest.raises(Refusal, match="damaged"):
        scene()


def crash(run, *hosts):
    for host in hosts:
        run.end(host, 1)
    return run.wait(0)


@pytest.mark.parametrize("quorum", [None, 3])
@pytest.mark.parametrize("edit", [{"signature": "s2"}, {"shared": "another env"}])
def test_a_host_added_with_an_edit_neither_joins_the_run_nor_holds_it_up(scene, quorum, edit):
    run = scene("ab", roster=("a", "b"), min_rank_start=None)
    run.config = replace(run.config, rules=rules_of(tuple("abc"), min_rank_start=quorum))
    run.restart()
    with pytest.raises(Refusal, match="c differs from run 1"):
        run.join("c", **edit)
    run.join("a", "b")
    assert crash(run, "a", "b") == ("training", 2, "ab")


def test_a_host_that_stands_by_keeps_the_version_too(scene):
    run = scene("ab", target_ranks=2)
    assert run.join("c") == ("training", 1, "ab")
    assert run.pins["c"] == run.pins["a"]


def test_force_ends_the_run_and_the_next_needs_no_operator(scene):
    run = scene(start="manual")
    run.coordinator.start()
    run.wait(0)
    run.cut("a")
    run.reports["a"] = Report()
    run.join("a", ends=True, shared="new")
    assert (run.state["run"], run.reports["b"].stopped, run.pins) == (2, True, {})
    assert run.wait(5)[0] == "waiting"  # the deploy has yet to reach the others
    run.restart()
    assert (run.join(*"abc", shared="new"), run.state["run"]) == (("training", 2, "abc"), 2)


def test_a_host_that_cannot_resume_is_refused_until_the_run_is_given_up(scene):
    run = scene(min_rank_start=3)
    run.cut("a")
    run.wait(30)
    with pytest.raises(Refusal, match=r"a cannot go on with run 1: lr\.yaml changed"):
        run.join("a", unable="lr.yaml changed")
    run.coordinator.start(again=True)
    run.join("a", unable="lr.yaml changed")
    assert (run.state["run"], run.state["phase"], run.pins) == (2, "waiting", {})


@pytest.mark.parametrize(("status", "then"), [(0, ("done", 4, "ab")), (1, ("training", 5, "ab"))])
def test_a_run_of_the_first_release_is_waited_for_until_its_agents_hand_over(scene, tmp_path, status, then):
    seat = {"ranks": 1, "version": "5d41402abc4b2a76", "fate": "running", "log": ""}
    seats = [{**seat, "host": host, "identity": f"id-{host}"} for host in "ab"]
    stored = {"number": 2, "phase": "training", "epoch": 4, "forming": "f4", "seats": seats, "failures": 0}
    stored |= {"error": None, "traceback": ""}
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "run": stored}))
    run = scene("")
    run.restart()
    assert run.wait(100_000) == run.wait(100_000) == ("training", 4, "ab")
    assert json.loads((tmp_path / "run.json").read_text())["run"] == stored  # so a rollback can read it

    for host in "ab":
        run.pins[host], run.reports[host] = UNNAMED_RUN, Report("ended", "f4", status=status)
        run.wait(20)
        now = run.join(host)
    assert (now, run.state["run"], run.state["failures"]) == (then, 2, status)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("exited with status 3", 3), ("was killed by SIGSEGV", -11), ("was killed by <N/A>", None)],
)
def test_a_failed_run_has_the_exit_code_of_the_rank_that_failed(scene, ending, status):
    run = scene()
    for _ in range(3):
        run.end("b", 1, f"Traceback\nRank 1 {ending}.")
        run.wait(0)
        run.wait(5)

    assert [part["ranks"][0]["exit"] for part in run.state["runs"]] == [None, status, None]
