"""No job begins on a machine whose driver is being changed, at whichever moment the two meet."""

import os
import subprocess

import pytest

from flodl_modules.module_utils.agent import activity, dialer, watch
from flodl_modules.module_utils.agent.binary import Binary
from flodl_modules.module_utils.agent.recipe import Program
from flodl_modules.module_utils.base import driver_hold
from flodl_modules.module_utils.base.driver_hold import HELD, driver_holds, hold_until_reboot, holding
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.drivers import ensure
from flodl_modules.module_utils.drivers.recipes import DriverSettings
from tests.cohort.rig import Rig
from tests.cohort.test_coordinator import scene as scene
from tests.training.test_dialer import agent

from .test_choice import NOBLE, put

OPEN = {"phase": "waiting", "members": []}
# For a real host's process: the deploy comes just as the host is told to get ready.
LATE_DEPLOY = """
from pathlib import Path
from flodl_modules.module_utils.base import driver_hold
from flodl_runtime.training.rank_runner import RankRunner

driver_hold.FOLDER, get_ready = Path(__file__).parent, RankRunner.get_ready

def once(*given):
    RankRunner.get_ready = get_ready
    driver_hold.hold_until_reboot()
    get_ready(*given)

RankRunner.get_ready = once
"""


@pytest.fixture(autouse=True)
def holds(tmp_path, monkeypatch):
    monkeypatch.setattr(driver_hold, "FOLDER", tmp_path / "holds")
    driver_hold.FOLDER.mkdir()
    return driver_hold.FOLDER


def test_the_hold_of_a_deploy_that_has_gone_lapses(holds):
    with subprocess.Popen(["true"]) as gone:
        (holds / f"flodl-drivers.{gone.pid}").touch()
    (holds / f"flodl-drivers.{os.getpid()}").touch()  # another process has that deploy's id by now
    hold_until_reboot()
    assert driver_holds() == [HELD]

    os.utime(holds / "flodl-drivers.reboot", (0, 0))
    assert driver_holds() == []


@pytest.mark.parametrize(
    ("job", "rebooting", "stays"), [(None, True, True), ("a job", True, False), (None, False, False)]
)
def test_a_deploy_holds_agents_before_it_looks_for_a_job(tmp_path, monkeypatch, job, rebooting, stays):
    put(tmp_path, {"loaded/nouveau/version": ""})
    monkeypatch.setattr(ensure, "LOADED", tmp_path / "loaded")
    monkeypatch.setattr(ensure, "STATE", tmp_path / "state")
    monkeypatch.setattr(ensure, "read_machine", lambda: NOBLE)
    monkeypatch.setattr(ensure, "require_loadable", lambda _: None)
    monkeypatch.setattr(ensure, "run_when_unlocked", lambda *_: (0, []))
    monkeypatch.setattr(ensure._Driver, "drift", lambda _: [])
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    held = []

    def look():
        held.extend(driver_holds())
        return job

    done = ensure.ensure_drivers(
        {"nvidia": DriverSettings()}, look, baking=False, stall=1, check=False, rebooting=rebooting
    )

    assert (held, done.reboot, bool(driver_holds())) == ([HELD], not job, stays)


def test_flodls_agent_lets_a_window_pass_and_takes_back_a_dial_that_met_a_deploy(tmp_path, monkeypatch):
    program = Program(["/bin/sleep", "600"], None, {}, {}, {}, lasts=True)
    monkeypatch.setattr(Binary, "prepare", lambda *_: program)
    monkeypatch.setattr(watch, "launcher_state", lambda _: OPEN)
    monkeypatch.setattr(dialer.Dialer, "_follow", lambda *_: pytest.fail("it has joined"))
    waiting = agent(tmp_path, 1)
    with holding():
        assert not waiting._may_join(OPEN)
    assert waiting._may_join(OPEN)

    waiting._owner.report = lambda **news: news.get("phase") == "dialing" and hold_until_reboot()
    with pytest.raises(Refusal, match="driver-changing"):
        waiting._attempt()


def test_a_held_controller_starts_no_cohort_and_one_that_has_counts_as_a_job(scene, tmp_path, monkeypatch):
    layout = Layout(tmp_path / "host")
    layout.root.mkdir()
    layout.state.symlink_to(tmp_path)
    monkeypatch.setattr(activity, "_agents", lambda own: [(own, "controller")])
    with holding():
        run = scene()
        assert (run.wait(0), activity.controlled_job(layout)) == (("forming", 0, ""), None)

    assert run.wait(0) == ("training", 1, "abc") and activity.controlled_job(layout)


@pytest.mark.slow
def test_a_torch_host_leaves_the_cohort_that_meets_a_deploy_and_counts_again_after_it(
    tmp_path, monkeypatch, holds
):
    with Rig(tmp_path, "", hosts=("a",), window={"start": "manual"}) as rig:
        (holds / "sitecustomize.py").write_text(LATE_DEPLOY)
        monkeypatch.setenv("PYTHONPATH", str(holds), prepend=os.pathsep)
        rig.host("a")
        rig.state(phase="staging")

        rig.client.order("/start")
        state = rig.state(lambda state: state["gpu_faults"] and state["members"], phase="waiting")
        assert (state["epoch"], state["gpu_faults"][0]["code"]) == (0, "driver-changing")

        (holds / "flodl-drivers.reboot").unlink()
        rig.state(gpu_faults=[])
