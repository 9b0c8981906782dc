"""The native kernels, with plain torch as their judge."""

import functools
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from unicorn import arm64_const

from flodl_deploy.planning.manifest import SERVICES
from flodl_deploy.supply.app import pack
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_modules.module_utils.model.tensors import EMBED, NORM
from flodl_runtime.stage.backends import cpu_kernels
from flodl_runtime.stage.backends.cpu_kernels import NativeStage
from flodl_runtime.stage.engine import load_stage
from flodl_runtime.stage.kernels.build import libraries
from flodl_runtime.stage.kernels.library import SWITCH, Library, choose_library, runnable
from flodl_runtime.stage.kernels.matrix import Kind
from flodl_runtime.stage.layers import Span, StageWeights
from flodl_runtime.stage.stored import index_tensors
from flodl_runtime.stage.weights import load_tensors

from .arm import Emulated
from .rig import code_of
from .test_logits import architecture_of

NAMES = [variant.name for variant in runnable()]
TOKENS = torch.randint(3, 259, (90,), generator=torch.Generator().manual_seed(0)).tolist()
# What rounding the inputs (to bf16 or to bytes) and the cache may cost, as a share of the logits' size.
ERRORS = {
    "f32": 1e-5,
    "mixed": 1e-5,
    "f16": 0.005,
    "bf16": 0.02,
    **dict.fromkeys(["fp8", "fp8e5m2", "mxfp8", "f8e3m4", "f8e1m6"], 0.02),
    **dict.fromkeys(["int8", "int4", "mxfp4", "nvfp4"], 0.04),
    **dict.fromkeys(["f8e6m1", "f7e3m3"], 0.002),
    **dict.fromkeys(["f6e2m3", "f5e2m2", "f4e3m0", "f3e1m1", "f2e1m0"], 0.01),
}


def load(folder, precision, kernels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SWITCH, kernels)
        stage = load_stage(
            architecture_of(folder), (0, 2), sorted(folder.glob("*.safetensors")), parse_precision(precision)
        )
    assert stage.kernel.split()[0] == kernels
    return stage


def logits(stage, cuts):
    cache = stage.new_cache(len(TOKENS)).fill_(torch.nan)
    chunks = itertools.pairwise([0, *cuts, len(TOKENS)])
    return torch.cat([stage.logits(stage.forward(stage.embed(TOKENS[a:b]), cache, a)) for a, b in chunks])


@functools.cache
def judged(folder, precision):
    """`mixed` has the weights of bf16 without its coarse arithmetic."""
    return logits(load(folder, precision.replace("bf16", "mixed"), "torch"), [50, 51])


@pytest.mark.parametrize("kernels", NAMES)
@pytest.mark.parametrize("precision", ERRORS)
def test_kernels_agree_with_torch_and_with_themselves_in_any_chunks(awkward, precision, kernels):
    stage, expected = load(awkward, precision, kernels), judged(awkward, precision)
    whole = logits(stage, [])
    assert (whole - expected).norm() / expected.norm() < ERRORS[precision]
    assert torch.equal(logits(stage, itertools.accumulate(range(1, 13))), whole)


@pytest.mark.parametrize("kernels", [*NAMES, "torch"])
@pytest.mark.parametrize("precision", ["f32", "bf16", "mxfp4"])
def test_a_request_is_the_same_in_a_batch_and_on_many_threads(awkward, precision, kernels):
    alone = load(awkward, precision, kernels)
    expected = alone.forward(alone.embed(TOKENS), alone.new_cache(90), 0).float()
    torch.set_num_threads(3)
    try:
        stage = load(awkward, precision, kernels)
    finally:
        torch.set_num_threads(1)
    cache, done = stage.new_cache(9 * 32).fill_(torch.nan), [0, 0, 0]
    tables = np.int32([[8, 0, 4], [3, 7, 1], [2, 6, 5]])
    for counts in [(40, 1, 7), (1, 64, 1), (1, 1, 1), (13, 2, 33)]:
        rows = [at for start, count in zip(done, counts, strict=True) for at in range(start, start + count)]
        got = stage.run(
            stage.embed([TOKENS[row] for row in rows]), cache, list(map(Span, tables, done, counts))
        )
        allowed = 2 * ERRORS[precision] if kernels == "torch" else 0
        assert (got - expected[rows]).norm() / expected[rows].norm() <= allowed
        done = [start + count for start, count in zip(done, counts, strict=True)]


@pytest.mark.parametrize("kernels", NAMES)
@pytest.mark.parametrize("precision", ["f32", "bf16", "mxfp8", "mxfp4", "int4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_spoils_its_own_request_and_no_other(awkward, precision, kernels, value):
    stage = load(awkward, precision, kernels)
    x = stage.embed(TOKENS[:2])
    x[0, 5] = value
    got = stage.logits(stage.run(x, stage.new_cache(64), [Span(np.int32([block]), 0, 1) for block in (0, 1)]))
    assert got.isfinite().any(1).tolist() == got.isfinite().all(1).tolist() == [False, True]


@pytest.mark.skipif(not NAMES, reason="needs AVX2 or NEON")
def test_native_code_is_never_given_places_outside_its_memory(awkward):
    stage = load(awkward, "f32", NAMES[0])
    x, cache = stage.embed([1, 2]), stage.new_cache(32)
    for given, block, position, length in [
        *((cache, 0, 31, 2), (cache, 0, -1, 2), (cache[:1], 0, 0, 2), (cache, 0, 0, 3)),
        *((cache, 1, 0, 2), (cache, -1, 0, 2)),
    ]:
        with pytest.raises((IndexError, ValueError)):
            stage.run(x, given, [Span(np.int32([block]), position, length)])
    with pytest.raises(IndexError):
        stage.embed([259])


def test_kernels_that_the_cpu_cannot_run_are_refused(awkward):
    with pytest.raises(Refusal, match="torch") as caught:
        load(awkward, "f32", "sve")
    assert code_of(caught) == "kernels-unavailable"


@pytest.mark.parametrize(
    ("kernels", "model", "precision"),
    [
        *(("neon", "A72", precision) for precision in ("f32", "f16", "bf16", "mxfp8", "nvfp4", "f7e3m3")),
        *(("neon-dot", "MAX", precision) for precision in ("mxfp4", "int4")),
    ],
)
def test_neon_agrees_with_torch_on_an_emulated_cpu(awkward, kernels, model, precision, monkeypatch):
    expected = judged(awkward, precision)[:43]
    code = Emulated(libraries()[f"{kernels}.so"], getattr(arm64_const, f"UC_CPU_ARM64_{model}"))
    monkeypatch.setattr(cpu_kernels, "choose_library", lambda: Library(kernels, code))
    stage = load(awkward, precision, kernels)
    cache = stage.new_cache(43)
    states = [stage.forward(stage.embed(TOKENS[a:b]), cache, a) for a, b in [(0, 40), (40, 42), (42, 43)]]
    assert (stage.logits(torch.cat(states)) - expected).norm() / expected.norm() < ERRORS[precision]


@pytest.mark.skipif(not NAMES, reason="needs AVX2 or NEON")
def test_a_host_with_no_compiler_gets_its_kernels_from_the_zipapp(tmp_path):
    (tmp_path / "app.pyz").write_bytes(b"".join(pack(SERVICES, libraries()).parts))
    script = "from flodl_runtime.stage.kernels.library import *; print(compiler(), choose_library().name)"
    env = {"PYTHONPATH": str(tmp_path / "app.pyz"), "PATH": os.devnull}
    printed = subprocess.check_output([sys.executable, "-S", "-c", script], env=env, cwd=tmp_path, text=True)
    assert printed.split() == ["None", NAMES[0]]


@pytest.mark.parametrize("kernels", [name for name in NAMES if name in ("avx512-bf16", "avx2")])
@pytest.mark.parametrize(("odd", "shrunk"), [(0, True), (60, True), (9000, False)])
def test_bf16_loses_no_bit_to_shrinking_however_its_weights_are_spread(
    awkward, odd, shrunk, kernels, monkeypatch
):
    monkeypatch.setenv(SWITCH, kernels)
    arch, generator = architecture_of(awkward), torch.Generator().manual_seed(0)
    found = index_tensors(awkward.glob("*.safetensors"), parse_precision("bf16"))
    shapes = {name: stored.shape for name, stored in found.items()}
    tensors = load_tensors(
        found, shapes, parse_precision("bf16"), torch.device("cpu"), lambda done, total: None
    )
    places = torch.randperm(259 * 70, generator=generator)[:odd]
    tensors[EMBED].view(-1)[places] *= -(2.0 ** torch.randint(-60, 60, (odd,), generator=generator))
    table, norm = tensors[EMBED].float(), tensors[NORM].float()

    stage = NativeStage(StageWeights(arch, (0, 2), parse_precision("bf16"), tensors), choose_library())

    wide = Kind.BF16 if kernels == "avx2" else Kind.BF16_PAIRS
    assert stage._panels[EMBED].struct.kind == (Kind.BF16_SLIM if shrunk else wide)
    assert torch.equal(stage.embed(list(range(259))), table)
    inputs = norm * (1 / (torch.tensor(1.0) / 70 + arch.norm_eps).sqrt())  # of a row with a single 1
    expected = (table * (inputs if kernels == "avx2" else inputs.bfloat16().float())).T
    for rows in (1, 2, 4, 70):
        assert torch.equal(torch.cat(list(map(stage.logits, torch.eye(70).split(rows)))), expected)
