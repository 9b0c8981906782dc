"""Hangs, stacks, logs and pull, with real ranks under real torchrun on loopback.

The tests share one run, in this order. Its two ranks do what the test tells each through a file.
"""

import json
import os
import re
import signal
import time
import urllib.request

import pytest

from flodl_deploy.cli.destination import Destination
from flodl_deploy.cli.run_log import follow_run
from flodl_modules.module_utils.base.findings import Refusal
from tests.runtime.rig import until

from .rig import Rig

pytestmark = pytest.mark.slow
TIMEOUT = 5
SCRIPT = """
import json, os, pathlib, subprocess, sys, threading, time
import torch, torch.distributed as dist
folder, rank = pathlib.Path(os.environ["FLODL_CHECKPOINT_PATH"]), int(os.environ["RANK"])
order = folder / ".order"
dist.init_process_group("gloo")

def say(text):  # in one piece, or a heartbeat might come between
    os.write(1, f"{text}\\n".encode())

say(f"rank {rank} has pid {os.getpid()}")

def heartbeat():
    while True:
        say("alive")
        time.sleep(0.5)

def lasts(name):
    return order.read_text() == name

def forgets_the_collective():
    while lasts("deadlock") or lasts("spin"):
        time.sleep(0.2)

def evaluate():
    while lasts("evaluate"):
        for _ in range(20): torch.ones(64, 64) @ torch.ones(64, 64)
        time.sleep(0.001)

def compile_in_a_child():
    busy = f"while open({str(order)!r}).read() == 'compile': sum(range(10**6))"
    subprocess.run([sys.executable, "-Ic", busy])

def save():
    with open(folder / ".slow", "wb", 0) as stream:
        while lasts("save"):
            stream.write(b"x")
            time.sleep(0.5)

threading.Thread(target=heartbeat, name="heartbeat", daemon=True).start()
work = {"evaluate": evaluate, "compile": compile_in_a_child, "save": save}
work.update(deadlock=forgets_the_collective, spin=forgets_the_collective)
while True:
    told = [order.read_text()]
    dist.broadcast_object_list(told)
    if told == ["end"]:
        break
    if rank == 1 and told[0] in work:
        say(f"begins to {told[0]}")
        work[told[0]]()
    pending = dist.all_reduce(torch.ones(1), async_op=True)
    while told == ["spin"] and not pending.is_completed():  # as a rank does in NCCL
        pass
    pending.wait()
    time.sleep(0.2)
pathlib.Path(f"out{rank}").mkdir()
pathlib.Path(f"out{rank}/model.pt").write_bytes(bytes(range(256)) * 20_000)
(folder / f"shard{rank}").write_text("weights")
print("the end, with no line break", end="")
dist.barrier()
os._exit(0)
"""


def tell(rig, order):
    (rig.checkpoints / ".next").write_text(order)
    (rig.checkpoints / ".next").rename(rig.checkpoints / ".order")


def lines_of(rig, run=None):
    lines = []
    follow_run(rig.cluster, run, show=lines.append, follow=False)
    return lines


def printed(rig, pattern):
    return until(lambda: [one for one in lines_of(rig) if re.fullmatch(pattern, one["text"])], 180)


def begin(folder, script, **deploy):
    (folder / "project").mkdir()
    (folder / "project/train.py").write_text(script)
    return Rig(folder, folder / "project/train.py", **deploy)


@pytest.fixture(scope="module", autouse=True)
def _own_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLODL_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watch")
    with begin(folder, SCRIPT, hang_timeout=TIMEOUT, join={"args": ["--key", "s3cret word"]}) as rig:
        tell(rig, "train")
        (rig.script.parent / "notes.bin").write_text("from before")
        rig.host("a")
        rig.state(joined_hosts=1)
        rig.host("b")
        rig.state(phase="training")
        printed(rig, r"rank 0 has pid \d+")
        rig.pid = int(printed(rig, r"rank 1 has pid \d+")[0]["text"].split()[-1])
        yield rig


def test_stacks_shows_every_thread_of_a_healthy_run(rig):
    rig.state(hang=None)
    ranks = json.loads(rig.cli("stacks", "--json").stdout)["ranks"]
    assert [(one["host"], one["rank"]) for one in ranks] == [("a", 0), ("b", 1)]
    for one in ranks:
        assert one["threads"][0]["frames"][-1][::2] == [str(rig.script), "<module>"]
    assert "heartbeat" in [thread["name"] for thread in ranks[1]["threads"]]


@pytest.mark.parametrize("work", ["evaluate", "compile", "save"])
def test_one_rank_that_works_alone_is_no_hang(rig, work):
    rig.state(hang=None)
    tell(rig, work)
    printed(rig, f"begins to {work}")
    end = time.monotonic() + 2 * TIMEOUT  # that nothing happens can only be waited out
    while time.monotonic() < end:
        assert rig.client.state()["hang"] is None
        time.sleep(0.5)
    tell(rig, "train")


@pytest.mark.parametrize("how", ["deadlock", "spin"])
def test_a_rank_that_skips_a_collective_is_named_despite_heartbeats(rig, how):
    tell(rig, how)
    printed(rig, f"begins to {how}")
    hang = rig.state(lambda state: state["hang"], phase="training")["hang"]
    assert hang["ranks"] == [{"host": "b", "rank": 1}] and hang["secs"] >= TIMEOUT
    assert re.search(
        r"rank 1 on b: idle.*in forgets_the_collective\nrank 0 on a: waiting", hang["stacks"], re.S
    )
    if how == "deadlock":
        status = rig.cli("status")
        assert status.returncode == 1
        assert (
            "rank 1 on b is in no collective" in status.stdout and "forgets_the_collective" in status.stdout
        )
        with urllib.request.urlopen(f"http://127.0.0.1:{rig.port}/metrics", timeout=60) as reply:
            assert b"flodl_run_hung 1.0" in reply.read()
        stranger = rig.client.anonymous()
        assert not re.search("forgets|s3cret|train.py", json.dumps(stranger.state()))
        for route in ("/stacks", "/log", "/question"):
            with pytest.raises(Refusal, match="no-credentials"):
                stranger.order(route)
    tell(rig, "train")
    rig.state(hang=None, epoch=1)


def test_a_stopped_rank_is_named_with_its_stack(rig):
    os.kill(rig.pid, signal.SIGSTOP)
    try:
        hang = rig.state(lambda state: state["hang"])["hang"]
    finally:
        os.kill(rig.pid, signal.SIGCONT)
    assert hang["ranks"] == [{"host": "b", "rank": 1}] and "stopped by a signal" in hang["cause"]
    assert re.match(r'rank 1 on b: stopped[^\n]*\n  MainThread.*\n +File "\S*train.py"', hang["stacks"])
    rig.state(hang=None, epoch=1)


def test_a_follower_outlasts_the_controller_and_gets_every_line_once(rig):
    lines = []

    def show(line):
        if not lines:
            rig.controller.kill()
            tell(rig, "end")
            rig.controller.start()
        lines.append(line)

    ended = follow_run(rig.cluster, show=show)

    assert (ended["run"], ended["outcome"], ended["exit"]) == (1, "done", 0)
    assert lines == lines_of(rig, 1)
    last = [
        (one["host"], one["rank"]) for one in lines if one["text"].startswith("the end, with no line break")
    ]
    assert sorted(last) == [("a", 0), ("b", 1)]
    shown = rig.cli("logs", "b", "--run", "1").stdout
    assert "[b:1] begins to save\n" in shown and "[a" not in shown
    listed = rf"1 +done +0 .*{rig.script} @\w+ +--key 's3cret word' +[ab]:{rig.script.parent}\n"
    assert re.search(listed, rig.cli("status").stdout)


def pull(rig, folder, *options, expect=0):
    done = rig.cli("pull", folder, "--json", *options)
    assert done.returncode == expect, done.stdout + done.stderr
    return {one["host"]: one for one in json.loads(done.stdout)["hosts"]}


def files_in(folder):
    names = (str(one.relative_to(folder)) for one in folder.rglob("*") if not one.is_dir())
    return {name for name in names if not name.startswith(".flodl-pull") and "/." not in name}


def test_pull_brings_what_the_run_wrote_resumes_and_spares_local_files(rig, tmp_path):
    project, model = rig.script.parent, "run/out0/model.pt"
    (project / "leak").symlink_to(rig.folder)
    found = (project / "out0/model.pt").stat()
    interrupted = Destination(tmp_path, rig.state(joined_hosts=2)["history"][0]["id"], 1)
    with interrupted.opened(), interrupted.open(f"a/{model}", [found.st_size, found.st_mtime_ns], 0) as part:
        part.write(bytes(range(256)) * 15_000)
    (tmp_path / "b/run/out1").mkdir(parents=True)
    (tmp_path / "b/run/out1/model.pt").write_text("mine")

    hosts = pull(rig, tmp_path, expect=1)

    each = {f"{host}/run/out{rank}/model.pt" for host in "ab" for rank in (0, 1)}
    assert files_in(tmp_path) == {*each, "a/checkpoints/shard0", "a/checkpoints/shard1"}  # shared, so once
    assert (tmp_path / "a" / model).read_bytes() == (project / "out0/model.pt").read_bytes()
    assert hosts["a"]["bytes"] < 256 * 26_000 and hosts["a"]["skipped"] == ["run/leak"]
    assert (tmp_path / "b/run/out1/model.pt").read_text() == "mine"
    assert [fault.partition(":")[0] for fault in hosts["b"]["faults"]] == ["run/out1/model.pt"]

    (tmp_path / "b/run/out1/model.pt").unlink()
    (rig.checkpoints / "shard0").write_text("newer weights")
    hosts = pull(rig, tmp_path)
    assert (hosts["a"]["pulled"], hosts["b"]["pulled"]) == (1, 1)
    assert (tmp_path / "a/checkpoints/shard0").read_text() == "newer weights"


def test_a_restart_is_a_failed_try_and_each_run_keeps_its_own_log_and_files(tmp_path):
    script = "#!/bin/sh\necho $1 $FLODL_EPOCH; echo $FLODL_EPOCH >result\n[ $FLODL_EPOCH = 1 ] && exec sleep 900\nexit 7\n"  # noqa: E501
    settings = {"hang_timeout": 2, "hang_restart": True, "max_tries": 1, "join": {"args": ["epoch"]}}
    with begin(tmp_path, script, hosts=("a",), **settings) as rig:
        rig.script.chmod(0o755)
        rig.host("a")
        state = rig.state(phase="failed")
        assert state["error"]["code"] == "hung" and "rank 0 on a is idle" in state["error"]["cause"]
        pull(rig, tmp_path / "out")

        rig.client.order("/start/again")
        followed = rig.cli("logs", "--follow")

        assert "[a] epoch 2\n" in followed.stdout and "epoch 1" not in followed.stdout
        assert "Run 2: failed, exit 7." in followed.stderr
        assert "epoch 1" in [one["text"] for one in lines_of(rig, 1)]
        assert pull(rig, tmp_path / "first", "--run", "1")["a"]["pulled"] == 0  # run 2 has overwritten it
        pull(rig, tmp_path / "out")
        kept = {file.name: file.read_text() for file in (tmp_path / "out/a/run").iterdir()}
        assert kept == {"result": "2\n", "result.run-1": "1\n"}
        assert "no-such-run" in rig.cli("logs", "--run", "9").stderr
