"""A Vulkan stage on Mesa's software driver."""

import os
import subprocess
import sys

import pytest
import torch
import transformers

from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.memory import stage_footprint
from flodl_modules.module_utils.model.precision import F32
from flodl_modules.module_utils.system.gpus.vulkan import MASK
from flodl_runtime.stage.backends.cpu_kernels import CpuKernels
from flodl_runtime.stage.backends.vulkan import VulkanBackend
from tests.ggml import needs_mesa, stage_env

from .rig import BYTECODE, ROOT, Rig, until
from .test_real_model import model  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500), needs_mesa]


@pytest.mark.parametrize(
    "name", ["Exact", *(pytest.param(one, marks=pytest.mark.long) for one in ("ExactMore", "SixteenBits"))]
)
def test_the_backends_cases(tmp_path, name):
    cases = f"{ROOT}/tests/runtime/vulkan_cases.py::Test{name}"
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "t", cases],
        env={**env, **BYTECODE, **stage_env()},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]


def test_whole_layers_have_every_option_of_the_tuned_family():
    """Or the planner, which goes by `runs_layers`, would count a cache on the device that is in RAM."""
    assert VulkanBackend.computes >= CpuKernels.computes


def test_a_vulkan_stage_beside_a_cpu_gives_the_greedy_tokens_of_transformers(tmp_path, model):  # noqa: F811
    judge = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(model)(
        "Once upon a time, in a land far away, there was"
    )
    prompt = inputs["input_ids"]
    expected = judge.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt) :]

    with Rig(tmp_path, model, [0, 1, 30], env=stage_env(), context=384, stall_timeout=1200) as rig:
        stages = [
            {"addr": addr, "host": f"h{index}", "layers": layers, "precision": "f32", "device": device}
            for index, (addr, layers, device) in enumerate(
                zip(rig.addrs, rig.layers, ["vulkan", "cpu"], strict=True)
            )
        ]
        rig.start_controller(stages=stages)
        vulkan = rig.start_stage(0, device="vulkan")
        rig.start_stage(1)
        until(lambda: "Loaded at" in vulkan.log or vulkan.popen.poll(), 1200)  # the driver compiles slowly
        state = rig.serving()

        assert (
            rig.ask("Once upon a time, in a land far away, there was", max_tokens=24)["token_ids"]
            == expected.tolist()
        )
        assert (state["stages"][0]["device"], state["stages"][0]["kernel"]) == ("vulkan", "ggml-vulkan")
        arch = parse_architecture(judge.config.to_dict())
        size = stage_footprint(
            arch, 0, 1, precision=F32, context=384, max_requests=2, device="vulkan", gpu_layers=1
        )
        assert vulkan.peak_bytes() < size.ram + size.vram  # this device's memory is RAM


def test_a_stage_does_not_take_the_software_device_unasked(tmp_path, tiny):
    env = {name: value for name, value in stage_env().items() if name != MASK}
    with Rig(tmp_path, tiny, [0, 6], env=env) as rig:
        assert rig.start_stage(0, device="vulkan").fault().code == "device-missing"
