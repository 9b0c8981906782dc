import os

import pytest

from .support import Machine

AMBIENT = ("CUDA_", "HIP_", "ROCR_", "ROCM_", "HSA_", "GPU_DEVICE", "FLODL_", "FDL_", "LD_LIBRARY_PATH")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(AMBIENT)]:
        monkeypatch.delenv(name)
    machine = Machine(tmp_path / "machine")
    for tool in ("ldd", "sleep", "curl", "unzip", "c++"):
        machine.tool(tool, f'PATH=/usr/bin:/bin exec {tool} "$@"')
    return machine
