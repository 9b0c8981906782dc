"""Checks that share one process still cannot hang or crash each other."""

import ctypes
import os
import signal
import subprocess
import threading

import pytest

from flodl_deploy.fleet.keeper import is_alive
from flodl_modules.module_utils.base import bounded as module
from flodl_modules.module_utils.base.bounded import bounded, is_only_looking, with_threads
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.isolate import Overdue
from flodl_modules.module_utils.base.looks import run_once
from flodl_modules.module_utils.probe.survey import sparing_forks
from tests.bed.process import wait_until


def outcome(check, timeout=5):
    try:
        return bounded(check, timeout=timeout)
    except Overdue:
        return "overdue"
    except Refusal as refusal:
        return refusal.findings[0].code


def refusing():
    raise refuse("stalled", "cause", "fix")


def test_checks_share_a_child_and_one_that_hangs_or_refuses_stops_no_other():
    def work():
        return [outcome(threading.Event().wait, 0.1), outcome(refusing), outcome(os.getpid), os.getpid()]

    hung, refused, of_check, of_child = with_threads(work)

    assert (hung, refused) == ("overdue", "stalled")
    assert of_check == of_child != os.getpid()


def test_the_tool_of_a_check_that_was_given_up_is_ended():
    def work():
        tool = subprocess.Popen(["sleep", "600"])
        return [outcome(tool.wait, 0.1), tool.pid]

    hung, pid = with_threads(work)

    assert hung == "overdue"
    wait_until(lambda: not is_alive(pid), "the tool to end")


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed"),
        (lambda: ctypes.PyDLL(None).sleep(600), "overdue"),  # which keeps the interpreter's lock
    ],
)
def test_a_check_that_takes_the_process_with_it_is_found_with_a_process_for_each(check, fault, monkeypatch):
    monkeypatch.setattr(module, "SILENCE", 0.5)

    assert with_threads(lambda: [outcome(check, 0.5), outcome(lambda: "sound")]) == [fault, "sound"]


def test_a_check_with_variables_of_its_own_leaves_the_others_alone():
    def work():
        own = bounded(lambda: os.environ["FLODL_TEST"], timeout=5, env={"FLODL_TEST": "set"})
        return [own, os.environ.get("FLODL_TEST")]

    assert with_threads(work) == ["set", None]


@pytest.mark.parametrize(
    ("settings", "shares"),
    [({}, True), ({"env": {"FLODL_TEST": "set"}}, False), ({"node_devices": {"h:1": ["cpu"]}}, False)],
)
def test_only_checks_that_need_no_process_of_their_own_share_one(settings, shares):
    assert sparing_forks(settings, is_only_looking) is shares


def test_a_tools_answer_is_shared_only_where_nothing_changes():
    def ask_twice():
        return len({run_once(["sh", "-c", "echo $$"]) for _ in range(2)})

    assert (with_threads(ask_twice), ask_twice()) == (1, 2)
