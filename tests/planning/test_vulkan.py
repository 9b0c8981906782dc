"""Vulkan nodes in a plan."""

import contextlib

import pytest

from flodl_deploy.planning.model_checks import check_formats
from flodl_deploy.supply.requirements import Needs, stage_needs
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.system.gpus.vulkan import CHOICE
from tests.control.test_models import open_source
from tests.runtime.quantized import make_quantized
from tests.runtime.tiny import make_tiny_model

from .support import GB, gpu, host, large, model, node, refusal, seat
from .test_devices import masks


def card(index=0, gb=24, **more):
    return gpu(index, gb, vendor="vulkan", arch="amd", uuid=f"GPU-v{index}", **more)


def needs(assignment, name):
    return stage_needs(name, list(assignment.placement.capacity.machines[name].gpus.values()))


def test_a_vulkan_node_stands_beside_cuda_and_cpu_nodes_and_only_its_host_gets_ggml():
    nodes = [node("a", "cuda"), node("a1", "vulkan"), node("b", "vulkan"), node("c")]
    hosts = {"a": host(64, gpus=[gpu(), card(0, 8), card(1)]), "b": host(16, gpus=[card(2)]), "c": host(16)}

    assignment = seat(nodes, hosts)

    cuda, *others = masks(assignment)
    assert cuda["CUDA_VISIBLE_DEVICES"] == "GPU-0" and others == [{CHOICE: "GPU-v1"}, {CHOICE: "GPU-v2"}, {}]
    found = [needs(assignment, name) for name in hosts]
    assert found == [Needs("cu130", vulkan=True), Needs("cpu", vulkan=True), Needs("cpu")]
    assert len({one.name for one in found}) == 3


def test_the_weights_count_against_the_device_and_not_against_ram():
    (stage,) = seat([node("a", "vulkan")], {"a": host(4, gpus=[card()])}, large(16)).layout.stages
    assert 16 * GB < stage.vram < 19 * GB and stage.ram < 3 * GB

    small = {"a": host(64, gpus=[card(free=12)])}
    assert "GPU" in refusal("model-too-large", [node("a", "vulkan")], small, large(16)).cause
    (spilled,) = seat([node("a", "vulkan+cpu")], small, large(16)).layout.stages
    assert 8 <= spilled.gpu_layers < 12


def test_where_only_products_run_on_the_device_the_cache_counts_against_ram():
    def sizes(head_dim):
        shape = model(positions=4096, head_dim=head_dim)
        (stage,) = seat([node("a", "vulkan")], {"a": host(64, gpus=[card()])}, shape).layout.stages
        return stage.ram, stage.vram

    whole, products = sizes(128), sizes(126)
    assert products[0] - whole[0] > 0.7 * GB and whole[1] - products[1] > 0.7 * GB


def test_a_node_that_names_no_device_takes_no_vulkan_card():
    nodes = [node("a", "vulkan"), node("a1", any_device=True)]
    assignment = seat(nodes, {"a": host(64, gpus=[card(0), card(1)])})
    assert [stage.node.devices for stage in assignment.layout.stages] == [("vulkan",), ("cpu",)]


@pytest.mark.parametrize(("case", "runs"), [("awq", False), ("fp8-blocks", False), ("w4a16", True)])
def test_a_quantisation_that_ggml_has_no_type_for_is_refused_from_the_headers(
    tmp_path, monkeypatch, case, runs
):
    monkeypatch.setenv("FLODL_HOME", str(tmp_path / "home"))
    make_quantized(make_tiny_model(tmp_path / "plain", num_hidden_layers=2), tmp_path / case, case)
    found = open_source(tmp_path / case).model
    check_formats(found, [node("a", precision="stored")])

    with contextlib.nullcontext() if runs else pytest.raises(Refusal, match="GGUF"):
        check_formats(found, [node("a", "vulkan", precision="stored")])
