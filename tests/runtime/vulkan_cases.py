"""The Vulkan backend on the software driver. `test_vulkan.py` runs each class in a process of its own.

A process settles once whether ggml computes in 16 bits, and the driver takes seconds to compile each shader.
"""

import gc
import itertools

import numpy as np
import pytest
import torch

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.precision import F32, STORED, parse_precision
from flodl_runtime.stage import devices
from flodl_runtime.stage.backends import choose_backend
from flodl_runtime.stage.engine import load_stage
from flodl_runtime.stage.formats.codec import pack_rows
from flodl_runtime.stage.formats.packed import Packed
from flodl_runtime.stage.formats.quantized import widened
from flodl_runtime.stage.layers import Span
from flodl_runtime.stage.vulkan import ggml, llama, matrix

from . import generic
from .rig import code_of
from .test_block_kernels import matrix as stored_matrix
from .test_engine import answers, start
from .test_experts import MULTIPLIERS
from .test_logits import TOKENS, YARN, architecture_of, theirs
from .tiny import make_tiny_model
from .tiny_types import make_tiny_type

TWO = {"num_hidden_layers": 2}
MODELS = {
    "every-option": (
        "qwen3",
        {"attention_bias": True, "tie_word_embeddings": True, "head_dim": 16, "rope_scaling": YARN}
        | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    ),
    "stacked-experts": ("granitemoe", {**MULTIPLIERS, "num_local_experts": 4}),
    "separate-experts": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    ),
}


def load(folder, precision="f32", device="vulkan"):
    files = sorted(folder.glob("*.safetensors"))
    return load_stage(architecture_of(folder), (0, 2), files, parse_precision(precision), device)


def logits(stage):
    cache, chunks = stage.new_cache(64), itertools.pairwise([0, 17, 19, 46, 47, 48])
    cache[:, :] = torch.full(cache.shape, torch.nan)  # reading past the end would show
    return torch.cat([stage.logits(stage.forward(stage.embed(TOKENS[a:b]), cache, a)) for a, b in chunks])


def gap(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("small"), **TWO)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.inference_mode():
        yield


def gives_the_logits_of_transformers(folder, case):
    make_tiny_model(folder, MODELS[case][0], **TWO, **MODELS[case][1])
    stage = load(folder)
    assert stage.kernel == "ggml-vulkan"
    torch.testing.assert_close(logits(stage), theirs(folder), atol=2e-4, rtol=0)


class TestExact:
    def test_whole_layers_give_the_logits_of_transformers(self, tmp_path):
        gives_the_logits_of_transformers(tmp_path, "every-option")

    @pytest.mark.parametrize(
        "kind", ["f16", "bf16", "int8", "int4", "mxfp4", "Q4_K", "Q6_K", "Q5_0", "IQ4_XS"]
    )
    def test_a_matrix_keeps_its_size_and_its_values_in_the_type_of_ggml(self, kind):
        if kind in ("int8", "int4", "mxfp4"):
            parts = pack_rows(parse_precision(kind), torch.randn(40, 150).numpy(), 1.0)
            weight = Packed(parse_precision(kind), (40, 150), *map(torch.from_numpy, parts))
        else:
            weight = stored_matrix(kind, (40, 512))
        held = matrix.DeviceMatrix(ggml.Device(exact=True), weight)
        assert held.nbytes == weight.nbytes
        torch.testing.assert_close(held.widen(), widened(weight), atol=1e-7, rtol=0)

    def test_the_layers_of_transformers_multiply_on_the_device(self, tmp_path):
        make_tiny_type(tmp_path / "model", "gemma2")
        stages = generic.stages_of(generic.opened(tmp_path / "model"), (0, 2, 4), device="vulkan")
        assert stages[0].kernel == "transformers on ggml-vulkan products"
        assert generic.error(generic.ours(stages), generic.theirs(tmp_path / "model")) < 1e-4

    def test_layers_that_ggml_cannot_run_whole_multiply_on_the_device(self, awkward):
        stage = load(awkward)
        assert stage.kernel == "ggml-vulkan products"
        torch.testing.assert_close(logits(stage), theirs(awkward), atol=2e-4, rtol=0)

    @pytest.mark.parametrize("kv_cache", ["device", "host"])
    def test_batches_and_copied_blocks_give_the_tokens_of_a_cpu(self, small, kv_cache):
        first = start(small, (0, 2), devices=("vulkan", "cpu"), gpu_layers=1, kv_cache=kv_cache)
        assert first.kernel.startswith("ggml-vulkan + ") and "llvmpipe" in first.gpus[0]
        assert answers(first) == answers(start(small, (0, 2)))

    def test_the_weights_are_on_the_device_alone_until_the_stage_is_closed(self, small):
        def on_device():
            return sum(one.nbytes for one in ggml._memories)

        def in_ram():
            found = (one for one in gc.get_objects() if type(one) is torch.Tensor)
            return sum(one.shape == (128, 64) for one in found)

        gc.collect()
        before = on_device(), in_ram()
        engine = start(small, (0, 2), devices=("vulkan",))
        assert on_device() - before[0] > engine.weight_bytes and in_ram() == before[1]
        assert devices.capacity("vulkan") > engine.weight_bytes
        engine.close()
        assert on_device() == before[0]

    def test_a_matrix_in_pieces_gives_any_of_its_rows_and_their_products(self, monkeypatch):
        monkeypatch.setattr(matrix, "PIECE_BYTES", 256 * 64 * 4)
        backend, weight, x = choose_backend("vulkan"), torch.randn(700, 64), torch.randn(2, 64)
        held = backend.hold(weight, F32)
        for rows in (range(700), range(255, 513), range(300, 699, 2), range(512, 513)):
            assert torch.equal(held.part(rows).widen(), weight[rows])
            torch.testing.assert_close(backend.linear(x, held.part(rows)), x @ weight[rows].T)
        assert torch.equal(backend.rows(held, [699, 0, 255, 256, 256]), weight[[699, 0, 255, 256, 256]])
        with pytest.raises(IndexError):
            backend.rows(held, [1, 700])

    def test_a_cache_refuses_places_outside_it_and_more_than_the_device_has(self, small):
        stage = load(small)
        with pytest.raises(MemoryError):  # which a smaller cache can follow
            stage.new_cache(1 << 26)
        with pytest.raises(IndexError):
            stage.run(torch.zeros(1, 64), stage.new_cache(32), [Span(np.ones(1, np.int32), 0, 1)])

    @pytest.mark.parametrize("part", ["product", "layer"])
    def test_a_device_that_computes_wrongly_is_refused_at_the_start(self, small, monkeypatch, part):
        multiply = matrix.DeviceMatrix.multiply
        if part == "product":
            monkeypatch.setattr(matrix.DeviceMatrix, "multiply", lambda self, x: multiply(self, x) * 1.01)
        else:
            monkeypatch.setattr(llama, "_HALVES", 0)
        with pytest.raises(Refusal, match="differs from torch") as caught:
            load(small)
        assert code_of(caught) == "vulkan-unfit"


class TestExactMore:
    @pytest.mark.parametrize("case", ["stacked-experts", "separate-experts"])
    def test_whole_layers_give_the_logits_of_transformers(self, tmp_path, case):
        gives_the_logits_of_transformers(tmp_path, case)

    def test_a_stage_without_a_cache_gives_the_tokens_of_a_cpu(self, small):
        assert answers(start(small, (0, 2), devices=("vulkan",), kv_cache="none")) == answers(
            start(small, (0, 2))
        )


class TestSixteenBits:
    """As ggml computes for every precision but f32."""

    @pytest.mark.parametrize(("precision", "options"), [("int4", {"intermediate_size": 150}), ("bf16", {})])
    def test_a_precision_agrees_with_a_cpu(self, tmp_path, precision, options):
        folder = make_tiny_model(tmp_path, **TWO, **options)
        stage = load(folder, precision)
        assert stage.kernel == "ggml-vulkan"
        assert gap(logits(stage), logits(load(folder, precision, "cpu"))) < 0.05

    @pytest.mark.parametrize("kind", ["f16", "Q4_K"])
    def test_a_product_has_the_values_of_the_stored_matrix(self, kind):
        weight, x, backend = stored_matrix(kind, (40, 512)), torch.randn(1, 512), choose_backend("vulkan")
        assert gap(backend.linear(x, backend.hold(weight, STORED)), x @ widened(weight).T) < 0.01
