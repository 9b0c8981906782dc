"""Planned stops of real agents and torchrun, on loopback, with a checkpoint folder for each host."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from flodl_modules.module_utils.agent.output import Output
from flodl_modules.module_utils.agent.ranks import with_hook
from tests.runtime.rig import until

from .rig import Rig

pytestmark = pytest.mark.slow
# It takes longer to save than the 5 s that a failure allows. A rank that is alone ignores the signal.
SAVES = """
import os, pathlib, signal, sys, time
folder, rank = pathlib.Path(os.environ["FLODL_CHECKPOINT_PATH"]), os.environ["RANK"]

def save(*_):
    time.sleep(6)
    (folder / "step-7").mkdir(exist_ok=True)
    (folder / f"step-7/rank{rank}").write_text(rank)
    sys.exit(0)

signal.signal(signal.SIGTERM, save if os.environ["WORLD_SIZE"] == "2" else signal.SIG_IGN)
print("found", sorted(file.read_text() for file in folder.glob("step-7/*")))
time.sleep(3600)
"""


def test_all_ranks_save_when_one_host_is_stopped_and_the_rest_have_its_part(tmp_path):
    window = {"min_rank_start": 1, "target_ranks": 2}
    with Rig(tmp_path, SAVES, window=window, stop_timeout=60) as rig:
        for name in "ab":
            (tmp_path / name).mkdir()
        b, a = (rig.host(name, checkpoint_path=tmp_path / name) for name in "ba")
        until(lambda: all("found []" in host.log for host in (a, b)), 180)

        a.popen.terminate()

        assert a.popen.wait(120) == 0
        until(lambda: "found ['0', '1']" in b.log, 180)
        assert (tmp_path / "a/step-7/rank0").exists()
        rig.state(phase="training", run=1, epoch=2, failures=0)


def test_a_script_that_ignores_the_signal_is_ended_and_a_shared_folder_gets_no_copy(tmp_path):
    script = SAVES.replace('== "2"', '== "0"')
    with Rig(tmp_path, script, stop_timeout=1) as rig:
        hosts = rig.host("a"), rig.host("b")
        until(lambda: all("found []" in host.log for host in hosts), 180)

        hosts[1].popen.terminate()

        until(lambda: "The ranks were stopped" in hosts[0].log, 120)
        rig.state(phase="waiting", failures=0)
        assert hosts[1].popen.wait(120) == 0
        assert [file.name for file in rig.checkpoints.iterdir()] == [".flodl-folder-id"]


# As `accelerate launch` does, it passes the signal on, waits for its rank, and ends with a traceback.
LAUNCHER = """
import os, signal, subprocess, sys
env = {**os.environ, "RANK": os.environ["NODE_RANK"], "LOCAL_RANK": "0"}

def stop(*_):
    rank.terminate()
    os.waitpid(rank.pid, 0)
    raise RuntimeError("got a signal")

signal.signal(signal.SIGTERM, stop)
rank = subprocess.Popen([sys.executable, *sys.argv[1:]], env=env, start_new_session=True)
while True:
    signal.pause()
"""
FAILS_ON_RANK_1 = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit({"0": 0}[os.environ["RANK"]]))
print("Traceback of a warning, long before the stop")
time.sleep(3600)
"""


LOADS = """
import multiprocessing, os, signal, sys

class Stop:
    "A new Python takes it up before it knows its task."

    def __reduce__(self):
        return os.killpg, (0, signal.SIGTERM)

if __name__ == "__main__":
    import torch

    signal.signal(signal.SIGTERM, lambda *_: print("asked"))
    for method in sys.argv[1:]:
        data = [*range(20), Stop()]
        options = {"sampler": range(20), "num_workers": 1, "multiprocessing_context": method}
        for step, _ in enumerate(torch.utils.data.DataLoader(data, **options)):
            if step == 1:
                os.killpg(0, signal.SIGTERM)  # as torchrun does
        print("saved")
        other = multiprocessing.get_context(method).Process(target=id, args=[Stop()])
        other.start()
        other.join()
        print(other.exitcode)
"""


def test_a_data_loaders_workers_outlive_the_signal_and_other_children_do_not(tmp_path):
    output = Output(0, print)
    env = with_hook(os.environ, tmp_path / "hook", "loader", output)
    output.close()
    (tmp_path / "train.py").write_text(LOADS)
    command = [sys.executable, tmp_path / "train.py", "fork", "spawn", "forkserver"]
    said = subprocess.check_output(command, env=env, start_new_session=True, text=True)
    forked, fresh = ["asked", "saved", "0"], ["asked", "asked", "saved", "asked", "-15"]
    assert said.split() == forked + fresh + fresh


ENDS = """
import multiprocessing, os, signal, time

def _worker_loop(began):
    "Like torch's, it ends with its parent, which is the fork server."
    parent, until = os.getppid(), time.monotonic() + 40
    began.send(True)
    while os.getppid() == parent and time.monotonic() < until:
        time.sleep(0.05)

if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("forkserver").Process(target=_worker_loop, args=[theirs]).start()
    ours.recv()
    os.killpg(0, signal.SIGTERM)
"""


def test_a_script_that_dies_of_the_signal_leaves_no_fork_server_to_wait_for(tmp_path):
    output = Output(0, print)
    env = with_hook(os.environ, tmp_path / "hook", "loader", output)
    output.close()
    (tmp_path / "train.py").write_text(ENDS)
    command = [sys.executable, tmp_path / "train.py"]
    # The output ends only with the last process that holds it.
    ended = subprocess.run(command, env=env, start_new_session=True, capture_output=True, timeout=20)
    assert (ended.returncode, ended.stderr) == (-15, b"")


def test_only_a_ranks_traceback_after_the_signal_spoils_its_save(tmp_path):
    (tmp_path / "launch.py").write_text(LAUNCHER)
    launcher = f"{sys.executable} {tmp_path / 'launch.py'}"
    with Rig(tmp_path, FAILS_ON_RANK_1, launcher=launcher, stop_timeout=120) as rig:
        for name in "ab":
            (tmp_path / name).mkdir()
        a, b = (rig.host(name, checkpoint_path=tmp_path / name) for name in "ab")
        until(lambda: all("long before" in host.log for host in (a, b)), 180)

        a.popen.terminate()

        def endings():
            return [json.loads((tmp_path / name / ".flodl-state").read_text())["ended"] for name in "ab"]

        until(lambda: all(endings()), 180)
        assert endings() == ["clean", "broken"] and "got a signal" in a.log


@pytest.mark.long
def test_a_save_that_torchrun_cuts_off_is_not_taken_for_complete(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1")  # as an older torch has its own limit
    with Rig(tmp_path, SAVES.replace("sleep(6)", "sleep(600)"), stop_timeout=120) as rig:
        for name in "ab":
            (tmp_path / name).mkdir()
        a, b = (rig.host(name, checkpoint_path=tmp_path / name) for name in "ab")
        until(lambda: all("found []" in host.log for host in (a, b)), 180)

        a.popen.terminate()

        assert a.popen.wait(180) == 0 and "forcefully exiting" in a.log
        assert json.loads((tmp_path / "a/.flodl-state").read_text())["ended"] == "broken"


def test_status_is_not_green_while_checkpoints_cannot_be_copied(tmp_path):
    with Rig(tmp_path, "echo started; exec sleep 3600", launcher="sh") as rig:
        for name in "ab":
            (tmp_path / name).mkdir()
        a, b = (rig.host(name, checkpoint_path=tmp_path / name) for name in "ab")
        until(lambda: all("started" in host.log for host in (a, b)), 180)

        with (tmp_path / "b/model.pt").open("wb") as sparse:
            sparse.truncate(shutil.disk_usage(tmp_path).free)

        rig.state(lambda state: state["copy_faults"])
        status = rig.cli("status")
        assert status.returncode == 1 and "checkpoint-no-room" in status.stdout
        (tmp_path / "b/model.pt").unlink()
        rig.state(copy_faults={}, phase="training")
