"""A run keeps its version, and a cohort agrees on its files: real agents and torchrun, on loopback."""

import os
import signal

import pytest

from tests.runtime.rig import until

from .rig import Rig
from .test_runs import started

pytestmark = pytest.mark.slow
SCRIPT = """
import json, os, pathlib, sys, time
from nets.model import WIDTH
folder, rank = pathlib.Path(os.environ["FLODL_CHECKPOINT_PATH"]), os.environ["RANK"]
name = f"{os.environ['FLODL_EPOCH']}-{rank}"
if rank == "0":
    for output in ("metrics.json", "out/hparams.yaml", "out/code/model.py"):
        pathlib.Path(output).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(output).write_text(name)
beside = pathlib.Path(__file__).with_name("vocab.bin").read_text()
version = [WIDTH, sys.argv[1:], os.environ.get("LR"), os.environ.get("WARMUP"), beside]
(folder / f"{name}.tmp").write_text(json.dumps({"pid": os.getpid(), "version": version}))
(folder / f"{name}.tmp").rename(folder / f"{name}.json")
while not (folder / "end").exists():
    time.sleep(0.1)
"""


def project(folder, width):
    (folder / "nets").mkdir(parents=True, exist_ok=True)
    files = {
        "train.py": SCRIPT,
        "nets/model.py": f"WIDTH = {width}",
        "vocab.bin": "abc",
        "metrics.json": "{}",
    }
    for name, text in {**files, "config.yaml": "depth: 2"}.items():
        (folder / name).write_text(text)
    return str(folder / "train.py")


def versions(rig, epoch):
    return [rank["version"] for rank in started(rig, epoch, 2)]


def test_a_run_keeps_its_version_and_the_next_takes_the_edit(tmp_path):
    old, new = [8, ["--steps", "1"], "0.1", None, "abc"], [16, ["--steps", "2"], "0.5", "9", "abc"]
    first = {"args": ("--steps", "1"), "env": {"LR": "0.1"}}
    edit = {"args": ("--steps", "2"), "env": {"LR": "0.5", "WARMUP": "9"}}
    with Rig(
        tmp_path / "rig", "", hosts=(), window={"discovery": True, "target_ranks": 2, "min_rank_start": 2}
    ) as rig:
        a = rig.host("a", bin=project(tmp_path / "a", 8), **first)
        rig.state(joined_hosts=1)
        b = rig.host("b", bin=project(tmp_path / "b", 4), **first)
        assert rig.refusal("b")["cause"] == "b differs from a in: nets/model.py."
        project(tmp_path / "b", 8)
        (tmp_path / "b/notes.txt").write_text("only here")
        assert versions(rig, 1) == [old, old]

        for host in (a, b):
            (tmp_path / host.host.name / "nets/model.py").write_text("WIDTH = 16")
            rig.redeploy(host, **edit)
        rig.state(lambda state: sum("edit" in one["what"] for one in state["pending"]) == 2)
        late = rig.host("late", bin=project(tmp_path / "late", 16), **edit)
        assert (
            "from run 1, which keeps its version, in: nets/model.py, the arg" in rig.refusal("late")["cause"]
        )
        late.kill()

        os.kill(started(rig, 1, 2)[1]["pid"], signal.SIGKILL)
        for host in (a, b):  # as their supervisors do, once the ranks have ended
            assert host.popen.wait(120) == 0
            host.start()
        assert versions(rig, 2) == [old, old]

        (tmp_path / "b/config.yaml").write_text("depth: 3")
        for service in (rig.controller, a, b):  # a power cut
            service.kill()
            service.start()
        assert "config.yaml in" in rig.refusal("b")["cause"]
        (tmp_path / "b/config.yaml").write_text("depth: 2")
        assert versions(rig, 3) == [old, old]

        (rig.checkpoints / "end").touch()
        rig.state(phase="done", run=1, epoch=3)
        until(lambda: not any((host.layout.state / "pin.json").exists() for host in (a, b)))
        rig.client.order("/start/again")
        assert versions(rig, 4) == [new, new]
        rig.state(run=2)
