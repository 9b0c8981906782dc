"""A real controller and real hosts, one of which has a sick card."""

import os
import urllib.request

import pytest

from flodl_modules.module_utils.agent.health import faults_of_service
from flodl_modules.module_utils.base.gpu_faults import record_faults
from tests.probe.smi import H100, smi_script

from .rig import Rig

pytestmark = pytest.mark.slow


def test_a_host_with_a_sick_card_is_shown_and_counts_only_once_that_is_well(tmp_path, monkeypatch):
    smi = tmp_path / "bin/nvidia-smi"
    smi.parent.mkdir()
    smi.write_text("#!/bin/sh\n" + smi_script(H100 | {"remapped_rows.pending": "Yes"}))
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{smi.parent}:{os.environ['PATH']}")
    with Rig(tmp_path, "", hosts=("a",), window={"start": "manual"}) as rig:
        host = rig.host("a", builds=("cu126",))

        state = rig.state(lambda state: state["members"])
        assert (state["phase"], state["joined_ranks"], state["members"][0]["ranks"]) == ("waiting", 0, [])
        assert "sick GPU on a: GPU 0 (NVIDIA H100" in rig.cli("status").stdout
        with urllib.request.urlopen(f"http://127.0.0.1:{rig.port}/metrics", timeout=60) as reply:
            assert 'flodl_gpu_faults{addr="a",code="gpu-remap-pending",host="a"} 1.0' in reply.read().decode()

        smi.write_text("#!/bin/sh\n" + smi_script(H100))
        found = faults_of_service({"recipe": {"devices": None}})  # as its agent would
        record_faults(host.layout.service_file("join", "health"), found)
        rig.state(phase="staging", joined_ranks=1, gpu_faults=[])

        smi.write_text("#!/bin/sh\n" + smi_script(H100 | {"gpu_recovery_action": "Reboot"}))
        rig.client.order("/start")  # before its agent has looked again
        state = rig.state(lambda state: state["gpu_faults"] and state["members"], phase="waiting")
        assert (state["epoch"], state["gpu_faults"][0]["code"]) == (0, "gpu-needs-recovery")
