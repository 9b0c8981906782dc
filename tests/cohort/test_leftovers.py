"""A launcher that ends before its ranks do."""

import importlib.util
import os
import shlex
import sys
from pathlib import Path

import pytest

from flodl_modules.module_utils.agent import leftovers, tether
from flodl_modules.module_utils.agent.rank_hook import IN_RANK
from tests.runtime.rig import until

LIBTORCH = Path(importlib.util.find_spec("torch").origin).with_name("lib") / "libtorch_cpu.so"
# It maps torch's library, which is how a rank is known, and spares the import.
RANK = f"""
import mmap, os, signal, sys, time
held = mmap.mmap(os.open({str(LIBTORCH)!r}, os.O_RDONLY), 1, access=mmap.ACCESS_READ)
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
def save(*_):
    open("asked", "w"), wait_for("save"), open("saved", "w"), sys.exit()
signal.signal(signal.SIGTERM, save)
open("began", "w")
wait_for("end")
sys.exit(3)
"""
PYTHON = shlex.join([sys.executable, "-Ic", RANK])
BEGAN = "until [ -e began ]; do sleep 0.02; done"


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.setattr(tether, "GRACE", 0.2)
    monkeypatch.setattr(leftovers, "STARTING", 0)
    return lambda script: tether.Tether(["sh", "-c", script], env=os.environ, cwd=tmp_path, is_launcher=True)


@pytest.mark.parametrize("is_young", [False, True])
def test_a_rank_that_is_left_running_keeps_the_run_going_and_gives_its_status(
    launch, tmp_path, monkeypatch, is_young
):
    monkeypatch.setattr(leftovers, "STARTING", 600 * is_young)
    with launch(f"(sleep 0.2; {PYTHON}) &" if is_young else f"{PYTHON} & {BEGAN}") as launcher:
        until((tmp_path / "began").exists, 120)
        assert launcher.wait(1) is None
        (tmp_path / "end").touch()
        assert launcher.wait(120) == 3


def test_a_monitor_or_a_ranks_helper_ends_with_the_launcher(launch):
    with launch(f"sleep 600 & {IN_RANK}=1 {PYTHON} & {BEGAN}") as launcher:
        assert launcher.wait(120) == 0


def test_a_rank_gets_the_signal_and_its_time_though_the_launcher_has_gone(launch, tmp_path):
    with launch(f"trap 'exit 0' TERM; setsid {PYTHON} & wait") as launcher:
        until((tmp_path / "began").exists, 120)
        launcher.ask_to_end()
        until((tmp_path / "asked").exists, 120)
        assert launcher.wait(1) is None
        (tmp_path / "save").touch()
        assert launcher.wait(120) == 0 and (tmp_path / "saved").exists()
