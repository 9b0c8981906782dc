"""The lock's keeper and holders, as real processes. A "host" is a name's suffix, and a "playbook" a sleep."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from flodl_deploy.fleet import keeper
from flodl_modules.module_utils.base import lock_holder
from tests.bed.process import wait_until

pytestmark = pytest.mark.slow
HOLDER = Path(lock_holder.__file__).read_text()
BROKEN = {"refusing": ["false"], "silent": ["sleep", "60"], "missing": ["/no/such/ssh"]}


class Run:
    def __init__(self, name, label, hosts, wait, silence):
        self.name = name
        self.playbook = subprocess.Popen(["sleep", "600"], stderr=subprocess.PIPE, text=True)
        places = [
            (host, BROKEN.get(host) or [sys.executable, "-ISc", HOLDER.replace('"\\0"', f'"\\0{host}"')])
            for host in hosts
        ]
        order = {"name": name, "label": label, "pid": self.playbook.pid, "places": places, "lost": "lost"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.keeper = subprocess.Popen([sys.executable, "-IS", keeper.__file__], text=True, **pipes)
        print(json.dumps({**order, "wait": wait, "silence": silence}), file=self.keeper.stdin, flush=True)

    def hear(self):
        return json.loads(self.keeper.stdout.readline())

    def holders(self):
        return [int(pid) for pid in subprocess.check_output(["pgrep", "-P", str(self.keeper.pid)]).split()]


@pytest.fixture
def start():
    runs, name = [], uuid.uuid4().hex

    def start(label, hosts="abc", *, wait=120, silence=30, cluster=""):
        runs.append(Run(name + cluster, label, hosts, wait, silence))
        return runs[-1]

    yield start
    for run in runs:
        run.playbook.kill()
        run.keeper.send_signal(signal.SIGCONT)
        run.playbook.communicate()
        run.keeper.communicate(timeout=120)


@pytest.mark.parametrize("hosts", ["abc", "bc", "ba", "0ab"], ids=["same", "removed", "moved", "added"])
def test_runs_meet_though_their_files_differ_and_a_killed_one_makes_way(start, hosts):
    first = start("ann")
    assert first.hear() == {"outcome": "taken", "hosts": ["a", "b"]}
    second = start("bob", hosts)
    assert second.hear().items() >= {"outcome": "waiting", "holder": "ann"}.items()

    first.playbook.kill()  # and nobody collects it

    assert second.hear() == {"outcome": "taken", "hosts": list(hosts[:2])}


def test_the_wait_is_bounded_and_is_only_for_another_run_of_the_same_cluster(start):
    start("ann").hear()
    assert start("bob", wait=0).hear() == {"outcome": "busy", "holder": "ann", "on": "a"}
    assert start("bob", wait=0, cluster="other").hear()["outcome"] == "taken"
    assert start("ann", wait=0).hear()["outcome"] == "taken"


def test_dead_hosts_are_passed_over(start):
    assert start("ann", [*BROKEN, "a", "b"]).hear() == {"outcome": "taken", "hosts": ["a", "b"]}
    assert start("bob", ["refusing"]).hear() == {"outcome": "taken", "hosts": []}


def test_a_silent_control_node_loses_the_lock_and_its_run_ends_when_it_wakes(start):
    first = start("ann", silence=3 * keeper.BEAT)
    first.hear()
    second = start("bob")
    assert second.hear()["outcome"] == "waiting"
    first.keeper.send_signal(signal.SIGSTOP)
    assert second.hear()["outcome"] == "taken"

    first.keeper.send_signal(signal.SIGCONT)

    assert first.playbook.wait(120) == -signal.SIGTERM
    assert (first.playbook.stderr.read().strip(), second.playbook.poll()) == ("lost", None)


def test_a_dropped_connection_is_made_again(start):
    first = start("ann", "ab")
    first.hear()
    before = first.holders()
    os.kill(before[0], signal.SIGKILL)
    wait_until(lambda: len(set(first.holders()) - set(before)) == 1, "a new holder")
    locks = Path("/proc/net/unix")
    wait_until(
        lambda: all(f"@{host}{first.name}".encode() in locks.read_bytes() for host in "ab"), "its lock"
    )

    assert [start("bob", host, wait=0).hear()["outcome"] for host in "ab"] == ["busy", "busy"]
    assert first.playbook.poll() is None


def test_runs_that_start_at_once_take_turns(start):
    runs = [start(f"run {number}", hosts) for number, hosts in enumerate(["ab", "ba", "abc", "ba"])]
    for run in runs:
        os.set_blocking(run.keeper.stdout.fileno(), False)
    deadline = time.monotonic() + 120
    while runs and time.monotonic() < deadline:
        time.sleep(0.3)
        holding = [run for run in runs if b'"taken"' in (run.keeper.stdout.buffer.raw.read(9999) or b"")]
        assert len(holding) <= 1
        for run in holding:
            runs.remove(run)
            run.playbook.kill()
    assert runs == []
