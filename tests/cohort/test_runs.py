"""Runs of real scripts under real torchrun, on loopback."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.runtime.rig import until

from .rig import Rig

pytestmark = pytest.mark.slow
# It notes how it was started and then waits, so that a test decides when and how it ends.
PATIENT = """
import json, os, pathlib, sys, time
folder, name = pathlib.Path(os.environ["FLODL_CHECKPOINT_PATH"]), f"{os.environ['FLODL_EPOCH']}-{os.environ['RANK']}"
(folder / f"{name}.tmp").write_text(json.dumps({**os.environ, "pid": os.getpid(), "args": sys.argv[1:]}))
(folder / f"{name}.tmp").rename(folder / f"{name}.json")
while not (folder / "end").exists():
    time.sleep(0.1)
"""  # noqa: E501


def started(rig, epoch, ranks):
    until(lambda: len(rig.written(f"{epoch}-*.json")) == ranks, 180)
    return rig.written(f"{epoch}-*.json")


def is_alive(rank):
    return Path(f"/proc/{rank['pid']}").exists()


def test_a_job_outlives_strangers_and_its_controller_and_then_a_host(tmp_path):
    gpus = {"FLODL_TESTING_GPU_JSON": json.dumps([{"arch": "sm_89", "vram_mb": 23034}] * 3)}
    window, args = {"discovery": True, "min_rank_start": 2, "target_ranks": 3}, ["--nnodes", "$HOME; a b"]
    with Rig(tmp_path, PATIENT, hosts=(), window=window, join={"args": args}) as rig:
        first = rig.host("a")
        rig.state(joined_hosts=1, phase="waiting")
        rig.host("b", env=gpus, builds=("cpu", "cu126"), devices=(0, 2))
        ranks = started(rig, 1, 3)
        seen = [(one["FLODL_HOST_NAME"], one["WORLD_SIZE"], one["CUDA_VISIBLE_DEVICES"]) for one in ranks]
        assert seen == [("a", "3", ""), ("b", "3", "0,2"), ("b", "3", "0,2")]
        assert {(one["GLOO_SOCKET_IFNAME"], one["FLODL_BACKEND"]) for one in ranks} == {("lo", "gloo")}
        assert ranks[0]["args"] == args
        assert [one["libtorch"] for one in rig.state()["members"]] == ["cpu", "cu126"]

        (tmp_path / "apart").mkdir()
        strangers = {
            "wrong-token": ("thief", rig.host("thief", token="0" * 32)),
            "duplicate-host": ("a", rig.host("a")),
            "wrong-model": ("other", rig.host("other", args=("--lr", "1"))),
            "checkpoint-not-shared": ("apart", rig.host("apart", checkpoint_path=tmp_path / "apart")),
        }
        for code, (name, stranger) in strangers.items():
            refusal = rig.refusal(name)
            assert refusal["code"] == code
            until(lambda: refusal["cause"] in stranger.log and refusal["cause"] in rig.controller.log)  # noqa: B023
            stranger.kill()

        rig.controller.kill()
        rig.controller.start()
        rig.host("late")
        state = rig.state(joined_hosts=3)
        assert {one["host"]: one["ranks"] for one in state["members"]} == {"a": [0], "b": [1, 2], "late": []}
        assert (state["phase"], state["epoch"], all(map(is_alive, ranks))) == ("training", 1, True)

        first.kill()
        assert sorted(one["FLODL_HOST_NAME"] for one in started(rig, 2, 3)) == ["b", "b", "late"]
        until(lambda: not any(map(is_alive, ranks)))

        rig.controller.kill()  # so the end is heard only from the hosts' own records
        (rig.checkpoints / "end").touch()
        for host in rig.services[2], rig.services[-1]:
            until(lambda: "ended with status 0" in host.log)  # noqa: B023
            until((host.layout.state / "outcome.json").exists)
            until(lambda: '"stopped": false' in (host.layout.state / "outcome.json").read_text())  # noqa: B023
            host.kill()
            host.start()
        rig.controller.start()
        rig.state(phase="done", epoch=2, failures=0)


def test_a_paused_controller_gives_up_on_no_host(tmp_path):
    with Rig(tmp_path, PATIENT, window={"min_rank_start": 1}) as rig:
        hosts = rig.host("a"), rig.host("b")
        ranks = started(rig, 1, 2)
        read, admitted = {host: len(host.log) for host in hosts}, rig.controller.log.count("Admitted")

        rig.controller.freeze()
        until(lambda: all("it is silent" in host.log[read[host] :] for host in hosts))
        rig.controller.popen.send_signal(signal.SIGCONT)

        until(lambda: rig.controller.log.count("Admitted") >= admitted + 2)
        state = rig.state(joined_hosts=2)
        assert (state["epoch"], [seat["fate"] for seat in state["cohort"]]) == (1, ["running"] * 2)
        assert all(map(is_alive, ranks))


def test_a_script_that_keeps_failing_stops_and_shows_its_traceback(tmp_path):
    script = "def load():\n    raise KeyError('no such column')\n\nload()\n"
    with Rig(tmp_path, script, hosts=("a",), max_tries=2) as rig:
        host = rig.host("a")
        rig.state(phase="failed", epoch=2, failures=2)
        status = rig.cli("status")
        assert status.returncode == 1
        assert "failed on a, in try 2 of 2" in status.stdout
        assert re.search(r"Traceback.*line 2, in load.*KeyError: 'no such column'", status.stdout, re.S)
        assert "no such column" not in json.dumps(rig.client.anonymous().state())
        assert "ChildFailedError" not in status.stdout

        rig.script.write_text(f"#!/bin/sh\n[ $RANK = 0 ] && [ -x {sys.executable} ]\n")
        rig.script.chmod(0o755)
        assert rig.cli("start", "--again").returncode == 0
        rig.state(phase="done", run=2, failures=0, traceback=None)
        status = rig.cli("status")
        assert status.returncode == 0 and re.search(r"1 +a +failed .*\n2 +a +clean .* 0 +0\n", status.stdout)
        assert host.popen.poll() is None
