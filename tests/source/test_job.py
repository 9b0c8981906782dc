"""The detached job: its lock, its progress, and its death."""

import os
import random
import signal
import sys

import pytest

from flodl_modules.module_utils.source import job, stop_build

from .faults import kill_round
from .support import c_program, until

pytestmark = pytest.mark.slow
GATED = 'echo waiting at the gate; until [ -e "$SHOP/gate" ]; do sleep 0.05; done; make'


def test_a_build_outlives_its_caller_and_the_next_call_takes_it_up(shop):
    caller = os.fork()
    if caller == 0:
        try:
            os.setsid()
            shop.ensure(GATED)
        finally:
            os._exit(0)
    until(lambda: shop.builds)
    os.killpg(caller, signal.SIGKILL)
    os.waitpid(caller, 0)
    lines = []

    def say(line):
        lines.append(line)
        (shop.root / "gate").touch()

    outcome = shop.ensure(GATED, say=say)

    assert (outcome.changed, shop.builds, shop.says, lines[0]) == (True, 1, "one", "waiting at the gate")


def test_two_callers_never_build_at_once_and_each_hears_of_its_own_build(shop, refused):
    assert not shop.ensure(f"{GATED}; false", wait=0, ticket="deploy").finished
    until(lambda: shop.builds)
    assert not shop.ensure(wait=0.5, ticket="agent").finished and shop.builds == 1

    (shop.root / "gate").touch()

    assert shop.ensure(ticket="agent").changed
    refused("build-failed", 1, ticket="deploy")
    assert shop.builds == 2


def test_a_build_that_makes_no_progress_is_stopped_with_all_its_processes(shop, refused):
    refusal = refused("stalled", 1, "echo last words; setsid sleep 600 & sleep 600", stall=2)
    assert refusal.log.endswith("last words") and shop.commands() == []


def test_output_and_cpu_time_each_count_as_progress(shop):
    spin = f"{sys.executable} -Sc 'import time\nend = time.time() + 3.2\nwhile time.time() < end: pass'"
    talk = "for n in $(seq 16); do echo $n; sleep 0.2; done"

    assert shop.ensure(f"{spin}; {talk}; make", stall=1).changed


def test_what_a_build_leaves_running_keeps_nobody_waiting(shop):
    assert shop.ensure("sleep 600 & make", stall=5).changed
    assert shop.commands() == []


def test_a_killed_job_is_reported_and_its_orphans_are_ended(shop, refused):
    shop.ensure(GATED, wait=0, ticket="mine")
    until(lambda: shop.builds)
    os.kill(shop.job(), signal.SIGKILL)

    refused("build-killed", 1, GATED, ticket="mine")
    assert shop.commands() == []


def test_a_frozen_job_keeps_nobody_waiting(shop, refused, monkeypatch):
    monkeypatch.setattr(job, "SILENCE", 0)
    shop.ensure(GATED, wait=0)
    until(lambda: shop.builds)
    frozen = shop.job()
    os.kill(frozen, signal.SIGSTOP)
    try:
        refused("busy", 1, stall=0.3)
    finally:
        os.kill(frozen, signal.SIGCONT)


def test_stopping_a_build_ends_all_of_it(shop):
    shop.ensure(GATED, wait=0)
    until(lambda: shop.builds)

    assert stop_build(shop.folder)
    assert (shop.commands(), shop.job(), stop_build(shop.folder)) == ([], None, False)


def test_half_a_file_from_a_killed_compiler_is_never_built_on(shop, refused):
    shop.ensure()
    rule = "out/train: word\n\tmkdir -p out; cc -xc word -o $@\nword: main.c\n"
    rule += '\ttest -e "$$SHOP/gate" || { echo half >$@; kill -9 $$$$; }; cp main.c $@\n'
    shop.write({"Makefile": rule, "main.c": c_program("two")})
    assert "memory" in str(refused("build-failed", 1))

    (shop.root / "gate").touch()
    shop.ensure()

    assert shop.says == "two"


@pytest.mark.parametrize("number", range(3))
def test_a_kill_at_a_random_point_leaves_a_good_binary_and_the_next_run_converges(shop, number):
    kill_round(shop, random.Random(number), number, git=number != 1)
