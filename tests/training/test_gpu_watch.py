"""An agent's watch on its cards, and what floDl's agent does when one is sick."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from flodl_deploy.cli.agents import metrics_of
from flodl_deploy.supply.app import pack
from flodl_deploy.workloads.flodl.view import show as print_agents
from flodl_modules.module_utils.agent import admission, dialer, health, watch
from flodl_modules.module_utils.agent.binary import Binary
from flodl_modules.module_utils.agent.gpu_watch import GpuWatch, has_gpus
from flodl_modules.module_utils.agent.join import _Service
from flodl_modules.module_utils.agent.preparation import Preparation
from flodl_modules.module_utils.agent.recipe import Place, Recipe
from flodl_modules.module_utils.base.files import locked, write_atomically, write_json
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.gpu_faults import read_faults, record_faults
from flodl_modules.module_utils.base.layout import Layout
from tests.probe.smi import H100, smi_script
from tests.runtime.rig import until

SICK = H100 | {"ecc.errors.uncorrected.volatile.total": "3"}
FAULT = Finding("gpu-ecc-errors", "GPU 0 has had errors.", "Reset it.")
HUNG = Finding("gpu-driver-hung", "The GPU driver gave no answer.", "Reboot.")
STAGE = {"addr": "a:9100", "device": "cuda"}


@pytest.fixture
def layout(tmp_path):
    layout = Layout(tmp_path / "clusters/c/hosts/a")
    (layout.releases / "r/env/bin").mkdir(parents=True)
    layout.current.symlink_to("releases/r")
    return layout


@pytest.fixture
def smi(tmp_path, monkeypatch):
    """Replaces nvidia-smi in one step, as an agent may be about to run it."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "FLODL_TESTING_GPU_JSON"):
        monkeypatch.delenv(name, raising=False)

    def install(script):
        (tmp_path / "new").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "new").chmod(0o755)
        (tmp_path / "new").replace(tmp_path / "bin/nvidia-smi")

    return install


def codes(faults):
    return [fault.code for fault in faults]


@pytest.mark.slow
def test_an_agent_records_its_own_cards_fault_until_that_is_well_again(layout, smi):
    release, record = layout.current, layout.service_file("stage", "health")
    (release / "env/bin/python").symlink_to(sys.executable)
    (release / "app.pyz").write_bytes(b"".join(pack((), {}).parts))
    spec = {"module": "this", "env": {"CUDA_VISIBLE_DEVICES": "1"}, "settings": STAGE}  # it ends at once
    write_json(release / "release.json", {"services": {"stage": spec}})
    write_json(release / "stage.json", STAGE)
    smi(smi_script(H100, SICK))

    with subprocess.Popen(layout.agent_command("stage"), stderr=subprocess.DEVNULL) as agent:
        try:
            assert codes(until(partial(read_faults, record))) == ["gpu-ecc-errors"]
            smi(smi_script(SICK, H100))
            until(lambda: "Its GPUs are well again." in layout.log("stage").read_text())
        finally:
            agent.terminate()

    assert not record.exists()


@pytest.mark.parametrize(
    ("script", "devices", "found"),
    [
        (smi_script(H100, SICK), None, ["gpu-ecc-errors"]),
        (smi_script(H100, SICK), [0], []),
        (smi_script(H100 | {"pcie.link.width.current": "4"}), None, []),
        (smi_script(H100), [1], ["gpu-index-missing"]),
        (
            "echo 'Unable to determine the device handle for GPU0: Unknown Error'; exit 15",
            None,
            ["nvidia-smi-failed"],
        ),
    ],
    ids=["sick", "unused", "slow", "gone", "lost"],
)
def test_a_training_hosts_faults_are_those_of_its_devices(smi, script, devices, found):
    smi(script)

    assert codes(health.faults_of_service({"recipe": {"devices": devices}})) == found


def test_a_driver_that_hangs_is_a_fault(smi, monkeypatch):
    smi("trap '' TERM INT HUP; sleep 3600")
    monkeypatch.setattr(health, "PATIENCE", 0.5)

    assert codes(health.faults_of_service(STAGE)) == ["gpu-driver-hung"]


@pytest.mark.parametrize(("failures", "found"), [(1, []), (2, ["nvidia-smi-failed"])])
def test_one_failure_of_nvidia_smi_is_no_fault(layout, smi, tmp_path, monkeypatch, failures, found):
    calls, settings = tmp_path / "calls", layout.releases / "r/stage.json"
    smi(f"echo >>{calls}; [ $(wc -l <{calls}) -gt {failures} ] || exit 255\n{smi_script(H100)}")
    write_json(settings, STAGE)
    monkeypatch.setattr(health, "SECOND_LOOK_AFTER", 0)

    health._look(settings)

    assert codes(read_faults(layout.service_file("stage", "health"))) == found


@pytest.mark.parametrize(("state", "found"), [("D", [HUNG]), ("R", [HUNG]), ("S", []), ("Z", [])])
def test_no_nvidia_smi_is_started_beside_one_that_is_stuck(layout, smi, tmp_path, monkeypatch, state, found):
    record, settings = layout.service_file("stage", "health"), layout.releases / "r/stage.json"
    smi(smi_script(H100))
    write_json(settings, STAGE)
    record_faults(record, [HUNG])
    write_atomically(tmp_path / "proc/70/stat", f"70 (nvidia-smi) {state} 1")
    monkeypatch.setattr(health, "PROCESSES", tmp_path / "proc")

    health._look(settings)

    assert read_faults(record) == found


def test_a_look_that_does_not_end_holds_up_nothing_and_gets_no_second_beside_it(tmp_path):
    started = tmp_path / "started"
    looks = GpuWatch(["/bin/sh", "-c", f"echo $$ >> {started}; exec sleep 3600"], os.environ, print)
    looks.poll()
    until(lambda: started.exists() and started.read_text())
    looks.look_in(0)
    looks.poll()
    looks.close()

    (pid,) = started.read_text().split()
    assert not os.path.exists(f"/proc/{pid}")


def test_only_a_service_that_may_use_a_real_card_is_watched(smi):
    smi(smi_script(H100))

    assert has_gpus(STAGE, os.environ) and has_gpus({"recipe": {"libtorch": "auto"}}, os.environ)
    for settings in (STAGE | {"device": "cpu"}, {"recipe": {"libtorch": "cpu"}}, {"bind": "0.0.0.0"}):
        assert not has_gpus(settings, os.environ)
    assert not has_gpus(STAGE, {**os.environ, "FLODL_TESTING_GPU_JSON": json.dumps([])})


def test_flodl_prepares_nothing_on_a_sick_card_and_tries_again(layout, smi):
    smi(smi_script(SICK))

    with pytest.raises(Refusal) as caught:
        Preparation(Recipe("a", "127.0.0.1", 1), Place.of(layout), print, True).program()

    assert (codes(caught.value.findings), caught.value.permanent) == (["gpu-ecc-errors"], False)
    assert read_faults(layout.service_file("join", "health")) == list(caught.value.findings)


def test_flodls_agent_lets_an_open_window_pass_until_its_card_is_well(layout, monkeypatch):
    record, looks = layout.service_file("join", "health"), []

    def launcher_state(_):
        looks.append(json.loads(progress.read_text())["fault"] if progress.exists() else None)
        if len(looks) == 3:
            record_faults(record, [])
        return {"phase": "waiting", "members": []}

    progress = layout.service_file("join", "progress")
    record_faults(record, [FAULT])
    monkeypatch.setattr(watch, "launcher_state", launcher_state)
    monkeypatch.setattr(watch, "POLL", 0)
    binary = Binary(Recipe("a", "127.0.0.1", 1), Place.of(layout), None, print, deployed=True)
    agent = dialer.Dialer(binary, _Service(layout, "join", "r"))
    agent._open()

    agent._wait(float("inf"), None)

    assert looks == [None, *[Refusal([FAULT]).to_json()] * 2]


def test_status_shows_a_card_that_has_fallen_sick_under_a_run(layout, monkeypatch, capsys):
    monkeypatch.setattr(admission, "_recipe", lambda *_: Recipe("a", "127.0.0.1", 1))
    monkeypatch.setattr(
        admission, "launcher_state", lambda _: {"phase": "training", "members": [{"host": "a"}]}
    )
    monkeypatch.setattr(admission, "is_behind", lambda _: False)
    write_json(layout.service_file("join", "status"), {"child": 7, "release": "r"})
    news = {"pid": 7, "phase": "dialing", "via": ["127.0.0.1", 1], "admitted": [0]}
    write_json(layout.service_file("join", "progress"), news)
    record_faults(layout.service_file("join", "health"), [FAULT])

    with locked(layout.service_file("join", "lock"), 0):
        row = {"host": "a", **admission.standing(layout)}
    print_agents({"cluster": "c", "launcher": None, "hosts": [row], "gone": [], "runs": []})

    assert (row["state"], row["fault"]) == ("joined", FAULT.to_json())
    assert capsys.readouterr().out.count(f"a: {FAULT}") == 1


def test_flodls_metrics_name_the_sick_host_and_the_one_that_does_not_answer():
    hosts = [
        {"host": 'a"\\', "state": "joined", "gpu_faults": [FAULT.to_json()] * 2},
        {"host": "b", "state": "dialing", "gpu_faults": []},
        {"host": "c", "state": "unknown"},
    ]
    families = text_string_to_metric_families("\n".join(metrics_of({"cluster": "c", "hosts": hosts})))

    found = {(one.name, one.labels.get("host")): one for family in families for one in family.samples}

    assert found["flodl_gpu_sick", None].value == 1 and found["flodl_gpu_faults", 'a"\\'].value == 2
    assert found["flodl_host_state", "c"].labels == {"cluster": "c", "host": "c", "state": "unknown"}
