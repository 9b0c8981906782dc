"""The CPU kernels for ggml's blocks and for groups of 4-bit codes, with the widened values as judge."""

import itertools
from dataclasses import replace

import gguf
import pytest
import torch
from unicorn import arm64_const

from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.precision import E4M3, INT4, STORED, parse_precision
from flodl_modules.module_utils.model.tensors import EMBED, NORM, units
from flodl_runtime.stage.backends.cpu_kernels import CpuKernels
from flodl_runtime.stage.backends.plain_torch import PlainTorch
from flodl_runtime.stage.families import FAMILIES
from flodl_runtime.stage.formats.blocks import Blocks
from flodl_runtime.stage.formats.ggml import Ggml
from flodl_runtime.stage.formats.packed import Packed
from flodl_runtime.stage.kernels.build import VARIANTS, compiled
from flodl_runtime.stage.kernels.library import SWITCH, Library, choose_library, runnable
from flodl_runtime.stage.layers import StageWeights

from .arm import Emulated

NAMES = [variant.name for variant in runnable()]
EMULATED = {"neon": "A72", "neon-dot": "MAX"}
# Where each block has its f16 scales.
HALVES = {
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    **dict.fromkeys(["Q5_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)},
}
GROUPS = {"awq": (128, torch.float16, True), "symmetric": (32, torch.bfloat16, False)}
KINDS = [*HALVES, *GROUPS, "int4"]
CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 70}
CONFIG |= {"hidden_size": 512, "intermediate_size": 256, "num_key_value_heads": 2}
ARCH = parse_architecture({**CONFIG, "tie_word_embeddings": True})
# Each token uses both experts, as rounding could change a choice.
MIXTURE = parse_architecture({**CONFIG, "model_type": "mixtral", "num_local_experts": 2})


def matrix(kind, shape):
    """Random codes, but for two rows with the lowest and the highest, which make the largest sums."""
    rows, columns = shape
    generator = torch.Generator().manual_seed(rows)

    def codes(width, extremes):
        drawn = torch.randint(256, (rows, width), generator=generator, dtype=torch.uint8)
        drawn[:2] = torch.tensor(extremes)[:, None]
        return drawn

    def scales(*size):
        return torch.randn(size, generator=generator) / 200

    if kind in ("f16", "bf16"):
        return (scales(*shape) * 8).to({"f16": torch.float16, "bf16": torch.bfloat16}[kind])
    if kind == "int4":
        halves = scales(rows, columns // 32).half()
        return Packed(parse_precision(kind), shape, codes(columns // 2, [0x88, 0x77]), halves)
    if kind in GROUPS:
        span, dtype, has_zeros = GROUPS[kind]
        zeros = (codes(columns // span, [15, 0]) % 16).to(torch.int8) - 8 if has_zeros else None
        grid = scales(rows, columns // span).to(dtype)
        return Blocks(INT4, shape, (1, span), codes(columns // 2, [0x88, 0x77]), grid, zeros)
    span, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = codes(columns // span * size, [0, 255])
    halves = blocks.view(-1, size).view(torch.float16)
    for place in HALVES.get(kind, (0,)):
        halves[:, place // 2] = scales(len(halves))
    shrink = 0.04 / Ggml(kind, shape, blocks).widen().std()
    for place in HALVES.get(kind, (0,)):
        halves[:, place // 2] *= shrink
    return Ggml(kind, shape, blocks)


def backend(kernels, monkeypatch):
    if kernels in NAMES:
        monkeypatch.setenv(SWITCH, kernels)
        return CpuKernels(choose_library())
    image = compiled(next(one for one in VARIANTS if one.name == kernels))
    model = getattr(arm64_const, f"UC_CPU_ARM64_{EMULATED[kernels]}")
    return CpuKernels(Library(kernels, Emulated(image, model)))


@pytest.mark.parametrize("kernels", dict.fromkeys([*NAMES, *EMULATED]))
@pytest.mark.parametrize("kind", KINDS)
def test_a_product_has_the_stored_values_whatever_the_number_of_rows(kind, kernels, monkeypatch):
    weight = matrix(kind, (ARCH.vocab, ARCH.hidden))
    values = weight.widen().clone()
    weights = StageWeights(ARCH, (2, 2), STORED, {EMBED: weight, NORM: torch.ones(ARCH.hidden)})
    stage = backend(kernels, monkeypatch).fused_llama(weights)
    # Whole numbers that reach 127 in each block lose nothing when they are rounded to bytes.
    x = torch.randint(-127, 128, (13, ARCH.hidden), generator=torch.Generator().manual_seed(0)).float()
    x[:, ::32], x[0], x[1] = 127, 127, -127

    got = stage.logits(x)

    torch.testing.assert_close(got, x / x.square().mean(1, True).sqrt() @ values.T, atol=1e-4, rtol=1e-5)
    assert torch.equal(torch.cat([stage.logits(some) for some in x[:7].split([1, 2, 4])]), got[:7])
    assert torch.equal(stage.embed(list(range(ARCH.vocab))), values)
    assert torch.equal(stage.embed([33]), values[33:34])


@pytest.mark.parametrize("kernels", dict.fromkeys([*NAMES, *EMULATED]))
@pytest.mark.parametrize("block", [(1, 512), (64, 96), "act-order"])
def test_fp8_with_a_grid_of_scales_and_act_order_have_the_stored_values(block, kernels, monkeypatch):
    shape, generator = (ARCH.vocab, ARCH.hidden), torch.Generator().manual_seed(0)
    if block == "act-order":
        weight = replace(matrix("awq", shape), groups=torch.randperm(512, generator=generator).int() // 128)
    else:
        codes = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn).view(torch.uint8)
        scales = torch.rand(-(-shape[0] // block[0]), -(-512 // block[1]), generator=generator) / 20
        weight = Blocks(E4M3, shape, block, codes, scales)
    values = weight.widen().clone()
    assert torch.equal(weight.part(range(64, 70)).widen(), values[64:])
    weights = StageWeights(ARCH, (2, 2), STORED, {EMBED: weight, NORM: torch.ones(ARCH.hidden)})
    stage = backend(kernels, monkeypatch).fused_llama(weights)
    x = torch.randn(13, ARCH.hidden, generator=generator).sign()  # which no kernel's rounding changes

    got = stage.logits(x)

    torch.testing.assert_close(got, x @ values.T, atol=1e-4, rtol=1e-5)
    assert torch.equal(torch.cat([stage.logits(some) for some in x[:7].split([1, 2, 4])]), got[:7])
    assert torch.equal(stage.embed(list(range(ARCH.vocab))), values)


def whole_model(kinds, on, arch=ARCH):
    shapes = {name: shape for unit in units(arch).values() for name, shape in unit.items()}
    kinds = itertools.cycle(kinds)
    tensors = {
        name: matrix(next(kinds), shape) if shape[1:] else torch.ones(shape) for name, shape in shapes.items()
    }
    return FAMILIES[arch.family].build(StageWeights(arch, (0, 2), STORED, tensors), on)


def logits(stage):
    return stage.logits(stage.forward(stage.embed(list(range(2, 22))), stage.new_cache(20), 0))


@pytest.mark.parametrize("kernels", NAMES)
@pytest.mark.parametrize("arch", [ARCH, MIXTURE], ids=["dense", "experts"])
def test_each_matrix_of_a_layer_may_have_another_type(arch, kernels, monkeypatch):
    kinds = ["Q6_K", "Q4_K", "bf16", "Q5_0", "awq", "int4", "Q5_K", "Q2_K", "f16", "IQ4_XS", "Q3_K"]
    stage = whole_model(kinds, backend(kernels, monkeypatch), arch)
    expected = logits(whole_model(kinds, PlainTorch("torch", torch.device("cpu")), arch))
    assert stage.kernel == kernels
    assert (logits(stage) - expected).norm() / expected.norm() < 0.04


@pytest.mark.skipif(not NAMES, reason="needs AVX2 or NEON")
def test_a_type_with_no_kernel_runs_in_torch_and_says_so(monkeypatch):
    stage = whole_model(["Q4_K", "IQ2_XXS"], backend(NAMES[0], monkeypatch))
    assert stage.kernel.startswith("torch (") and "q_proj" in stage.kernel
    assert logits(stage).isfinite().all()
