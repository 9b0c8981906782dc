"""What counts as progress and as a hang, for what loopback cannot show: NCCL, many ranks, other launchers."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from flodl_modules.module_utils.agent.output import Output
from flodl_modules.module_utils.agent.ranks import with_hook
from flodl_modules.module_utils.agent.tether import Tether
from flodl_runtime.training.hangs import HostLook, RankLook, judge
from flodl_runtime.training.processes import HostSample, RankSample, Usage, sample
from flodl_runtime.training.progress import Progress, has_progressed
from tests.runtime.rig import until

pytestmark = pytest.mark.slow
HERE = (("train.py", 10, "<module>"),)
IN_NCCL = RankSample(0, 1, stack=HERE, counts=((8, 7),), pending=True)  # as in `loss.item()`
ALONE = replace(IN_NCCL, counts=((8, 8),), pending=False)


def spins(look):
    return Usage(cpu=16.0 * look)


@pytest.mark.parametrize(
    ("rank_at", "is_quiet"),
    [
        (lambda look: replace(IN_NCCL, usage=spins(look), wakes=8000 * look, written=500 * look), True),
        (lambda look: replace(IN_NCCL, usage=spins(look), stack=(("train.py", look % 2, "poll"),)), True),
        (
            lambda look: replace(ALONE, usage=Usage(0.1 * look, 200_000 * look, 5000 * look)),
            True,
        ),  # a monitor
        (lambda look: replace(ALONE, wakes=8000 * look, asleep=True), True),  # it polls a lock
        (lambda look: replace(IN_NCCL, counts=((look + 1, look),)), False),
        (lambda look: replace(IN_NCCL, stack=(("train.py", look % 9, "evaluate"),)), False),
        (lambda look: replace(ALONE, usage=spins(look)), False),  # it waits for its own long kernels
        (lambda look: replace(ALONE, usage=spins(look), stack=None, counts=()), False),
        (lambda look: replace(ALONE, usage=Usage(read=look << 25)), False),
        (lambda look: replace(ALONE, wakes=8000 * look), False),  # an upload
        (lambda look: replace(ALONE, on_disk=True), False),  # fsync
    ],
)
def test_only_work_is_progress(rank_at, is_quiet):
    progress = Progress()
    for look in range(80):
        found = HostSample([rank_at(look)], flushed=look << 25)
        progress.update(8.0 * look, found)
    assert progress.look(found).quiet == (632 if is_quiet else 0)


def test_time_in_which_nobody_looked_is_not_quiet():
    progress, found = Progress(), HostSample([IN_NCCL])
    for now in (0, 8, 4000):
        progress.update(now, found)
    assert progress.look(found).quiet == 0


def test_a_rank_that_misses_one_answer_still_waits():
    progress, silent = Progress(), HostSample([RankSample(0, 1)])
    for now, found in enumerate([HostSample([IN_NCCL]), HostSample([IN_NCCL]), silent]):
        progress.update(now, found)
    assert progress.look(silent).ranks[0].state == "waiting"


def cohort(usual, odd, quiet=600, serves=False):
    """Four hosts of two ranks, of which rank 5 is the odd one."""
    usual = RankLook(0, "waiting", 0, True, 8, "step")._replace(**usual)
    ranks = [usual._replace(rank=rank, **(odd if rank == 5 else {})) for rank in range(8)]
    return {
        f"h{n}": HostLook(900 if n else quiet, serves and not n, ranks[2 * n : 2 * n + 2]) for n in range(4)
    }


@pytest.mark.parametrize(
    ("usual", "odd", "why"),
    [
        ({}, {"state": "idle"}, "in no collective, while the others wait in one"),
        ({"state": "idle"}, {"state": "waiting"}, "in a collective that the others have not entered"),
        ({}, {"collectives": 7}, "at collective 7, and the others at 8"),
        ({}, {"place": "barrier"}, "at another place than the others"),
        ({"declared": False}, {"state": "stopped", "stopped_for": 590}, "stopped by a signal"),
    ],
)
def test_the_rank_that_differs_is_named(usual, odd, why):
    assert judge(cohort(usual, odd), 600).cause == f"No progress for 600 s: rank 5 on h2 is {why}."
    assert judge(cohort(usual, odd, quiet=592), 600) is None


def test_no_rank_is_blamed_where_none_differs():
    assert judge(cohort({}, {}), 600).suspects == ()


def test_a_server_hangs_only_by_a_stopped_rank():
    assert judge(cohort({}, {"state": "idle"}, serves=True), 600) is None
    assert judge(cohort({"state": "idle", "declared": False}, {}), 600) is None
    stopped = cohort({}, {"state": "stopped", "stopped_for": 600}, quiet=0, serves=True)
    assert judge(stopped, 600).suspects == (("h2", 5),)


def test_another_launchers_ranks_are_found_and_its_server_is_noticed(tmp_path):
    rank = "import sys, time; print('from', sys.own); sys.stdout.flush(); time.sleep(900)"
    launcher = f"""
import asyncio, os, subprocess, sys
for rank in "01":
    wrapped = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", {rank!r}]
    subprocess.Popen(wrapped, env={{**os.environ, "RANK": "1" + rank, "LOCAL_RANK": rank}})
asyncio.run(asyncio.sleep(900))
"""
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.own = 'the user'")
    heard, name = {}, f"test-{os.getpid()}"
    output = Output(2, lambda rank, lines: heard.setdefault(rank, []).extend(lines))
    env = with_hook({**os.environ, "PYTHONPATH": str(tmp_path)}, tmp_path / "hook", name, output)
    with (
        open(output.shared, "wb", closefd=False) as shared,
        Tether([sys.executable, "-c", launcher], env=env, stdout=shared) as tether,
    ):

        def settled():
            found = sample(tether.pid, name)
            return len(heard) == 2 and found.serves and all(one.stack for one in found.ranks) and found

        assert [one.rank for one in until(settled, 120).ranks] == [10, 11]
    output.close()
    assert {rank: "".join(lines) for rank, lines in heard.items()} == dict.fromkeys((10, 11), "from the user")
    late = subprocess.run([sys.executable, "-c", "print(1)"], env=env, capture_output=True, text=True)
    assert (late.stdout, late.stderr) == ("1\n", "")  # the hook is silent where it cannot work


def test_an_upload_that_proc_does_not_count_is_progress(tmp_path):
    rank = """
import os, socket, threading, time
server = socket.create_server(("127.0.0.1", 0))
near, far = socket.create_connection(server.getsockname()), server.accept()[0]
def upload():
    while not os.path.exists("go"):
        time.sleep(0.05)
    for _ in range(500):
        far.recv(near.send(bytes(1000)), socket.MSG_WAITALL)
    open("sent", "w")
threading.Thread(target=upload).start()
open("began", "w")
threading.Event().wait()
"""
    output, name = Output(0, print), f"upload-{os.getpid()}"
    env = with_hook({**os.environ, "RANK": "0", "LOCAL_RANK": "0"}, tmp_path / "hook", name, output)
    with Tether([sys.executable, "-c", rank], env=env, cwd=tmp_path) as tether:

        def traffic_once(file):
            until((tmp_path / file).exists, 120)
            return until(lambda: [one.traffic for one in sample(tether.pid, name).ranks if one.stack], 120)[0]

        before = replace(ALONE, traffic=traffic_once("began"))
        (tmp_path / "go").touch()
        after = replace(ALONE, traffic=traffic_once("sent"))
    output.close()
    assert has_progressed(before, after, 8, 1, 0) and not has_progressed(after, after, 8, 1, 0)


def test_a_rank_that_spins_in_python_answers_however_many_files_it_has_open(tmp_path):
    rank = """
import socket
held = [socket.socket() for _ in range(900)]
open("began", "w")
while True:
    pass
"""
    output, name = Output(0, print), f"spin-{os.getpid()}"
    env = with_hook({**os.environ, "RANK": "0", "LOCAL_RANK": "0"}, tmp_path / "hook", name, output)
    with Tether([sys.executable, "-c", rank], env=env, cwd=tmp_path) as tether:
        until((tmp_path / "began").exists, 120)
        (answered,) = until(lambda: [one for one in sample(tether.pid, name).ranks if one.stack], 120)
    output.close()
    assert len(answered.traffic) == 900
