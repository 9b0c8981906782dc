"""The GPU kernels, with plain torch as their judge: on a card if there is one, else in Triton's interpreter.

The interpreter has no bf16, so there the packed formats multiply in f32.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flodl_deploy.planning.manifest import SERVICES
from flodl_deploy.supply.app import pack
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_runtime.protocol import Sampling
from flodl_runtime.stage import engine, selfcheck
from flodl_runtime.stage.backends import gpu_kernels
from flodl_runtime.stage.backends.plain_torch import PlainTorch
from flodl_runtime.stage.caches import OnDevice
from flodl_runtime.stage.layers import Span
from flodl_runtime.stage.sampling import sample

from .rig import ROOT, Rig
from .test_engine import GPU, needs_gpu
from .test_experts import MULTIPLIERS
from .test_formats import packed_at_once
from .test_logits import architecture_of
from .tiny import make_tiny_model

pytest.importorskip("triton", reason="Triton is for Linux only")
from flodl_runtime.stage.gpu import graphs, llama, matrix, sampling
from flodl_runtime.stage.gpu.launch import Launcher

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_CARD else torch.device("cpu")
PACKED = ["fp8", "fp8e5m2", "mxfp8", "f8e3m4", "f8e1m6", "int8", "int4", "mxfp4", "nvfp4", "f4e3m0"]
TOKENS = torch.randint(3, 259, (400,), generator=torch.Generator().manual_seed(0)).tolist()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]


class Interpreter:
    device, processors, is_amd = DEVICE, 4, False

    def __call__(self, kernel, grid, *arguments, warps=4, stages=3, **constants):
        kernel[grid](*arguments, early=False, **constants)


class Interpreted(gpu_kernels.GpuKernels):
    def fused_llama(self, weights):
        kind = gpu_kernels.state_type(weights)
        return llama.GpuStage(weights, Interpreter(), torch.float32 if weights.precision.element else kind)


def load(folder, precision, backend="triton", layers=(0, 2), check=False):
    kinds = {"torch": PlainTorch, "triton": gpu_kernels.GpuKernels if ON_CARD else Interpreted}
    chosen = kinds[backend](backend, DEVICE)
    chosen.is_checked = check
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "choose_backend", lambda device: chosen)
        files = sorted(folder.glob("*.safetensors"))
        return engine.load_stage(architecture_of(folder), layers, files, parse_precision(precision))


def error(got, expected):
    return float((got.double().cpu() - expected.double().cpu()).norm() / expected.double().norm())


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 1}
    return make_tiny_model(tmp_path_factory.mktemp("biased"), mlp_bias=True, rope_scaling=yarn, **sizes)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    options = {"num_hidden_layers": 2, "num_key_value_heads": 1, "mlp_bias": True, **MULTIPLIERS}
    return make_tiny_model(tmp_path_factory.mktemp("granite"), "granite", **options)


@pytest.mark.parametrize("name", PACKED)
def test_packed_matrices_keep_their_values_when_merged_and_multiplied(name, monkeypatch):
    monkeypatch.setattr(matrix, "_REORDERED", 20 * 600)
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(75, 600, generator=generator) * torch.logspace(-3, 1, 600)
    numbers[3], numbers[4, :40] = 0, 0
    parts = [
        packed_at_once(rows, parse_precision(name), DEVICE) for rows in (numbers[:50], numbers[50:] * 90)
    ]
    exact = torch.cat([part.widen() for part in parts])
    merged = matrix.Matrix(parts, Launcher(DEVICE) if ON_CARD else Interpreter())
    wanted = torch.arange(74, -1, -1, dtype=torch.int32, device=DEVICE)
    rounded = 2**-8 if parse_precision(name).scale == "f16" else 1e-6  # such scales are held as bf16
    torch.testing.assert_close(merged.rows(wanted, torch.float32), exact[wanted], rtol=rounded, atol=0)
    for rows in (1, 17, 70, 257):
        x = torch.randn(rows, 600, generator=generator).to(
            DEVICE, torch.bfloat16 if ON_CARD else torch.float32
        )
        assert error(merged(x).sum(0), x.float() @ exact.T) < (0.006 if ON_CARD else rounded)


def logits(stage, steps):
    """Three requests on scattered blocks, of which the second has the first's first block."""
    cache, done = stage.new_cache(15 * 32).fill_(torch.nan), [0, 32, 0]
    tables, outputs = np.int32([[8, 0, 4, 13, 9], [8, 7, 1, 10, 14], [2, 6, 5, 12, 11]]), []
    for counts in steps:
        rows = [at for start, count in zip(done, counts, strict=True) for at in range(start, start + count)]
        spans = [span for span in map(Span, tables, done, counts) if span.length]
        outputs.append(stage.logits(stage.run(stage.embed([TOKENS[row] for row in rows]), cache, spans)))
        done = [start + count for start, count in zip(done, counts, strict=True)]
    return torch.cat(outputs)


CASES = [
    ("awkward", "f32", 1e-5),
    ("biased", "int4", 0.03),
    ("biased", "f16", 0.01),
    ("biased", "f32", 1e-5),
    ("granite", "f32", 1e-5),
]
ON_CARD_ONLY = [("awkward", "bf16", 0.05), ("biased", "mixed", 1e-5), ("biased", "fp8", 0.03)]


@pytest.mark.parametrize(
    ("model", "precision", "allowed"),
    [*CASES, *(pytest.param(*one, marks=needs_gpu) for one in ON_CARD_ONLY)],
)
def test_a_batch_gives_the_logits_of_plain_torch(request, model, precision, allowed):
    folder, steps = request.getfixturevalue(model), [(66, 0, 3), (1, 68, 1), (1, 1, 1), (0, 2, 0)]
    assert (
        error(logits(load(folder, precision), steps), logits(load(folder, precision, "torch"), steps))
        < allowed
    )


@needs_gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8", "int4"])
def test_a_token_is_the_same_alone_and_among_drafts_and_other_requests(awkward, precision):
    stage = load(awkward, precision)
    alone = logits(stage, [(70, 0, 0), *[(1, 0, 0)] * 5])[70:]
    for others in (0, 20, 50):
        assert torch.equal(logits(stage, [(70, 0, 0), (5, 0, others)])[70:75], alone)


@needs_gpu
def test_graphs_follow_tables_that_outgrow_their_buffer(awkward, monkeypatch):
    steps = [(40, 0, 0), (1, 1, 1), (20, 20, 20)]
    expected = logits(load(awkward, "bf16"), steps)
    monkeypatch.setattr(graphs, "_FIRST_ENTRIES", 2 * matrix.GPU_ROWS + 6)
    assert torch.equal(logits(load(awkward, "bf16"), steps), expected)


class Capturing(Interpreter):
    """Stands in for CUDA's capture: a launch is recorded and not run, and a replay has its very tensors."""

    captured, recording = (), None

    def __call__(self, *arguments, **constants):
        launch = functools.partial(super().__call__, *arguments, **constants)
        launch() if self.recording is None else self.recording.append(launch)

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, mode):
        self.recording = launches = []
        yield
        self.recording, self.captured = None, [*self.captured, graph]
        graph.replay = lambda: [launch() for launch in launches]


@pytest.mark.skipif(ON_CARD, reason="the other tests then run real graphs")
def test_each_graph_is_captured_once_for_a_cache_and_gives_the_results_of_its_launches(biased, monkeypatch):
    monkeypatch.setattr(llama, "_SPLITS", 2)  # the interpreter takes milliseconds for each program
    monkeypatch.setattr(graphs, "_SIZES", [1, 2, 4])
    monkeypatch.setattr(graphs, "_FIRST_ENTRIES", 2 * 4 + 6)
    card = Capturing()
    monkeypatch.setitem(globals(), "Interpreter", lambda: card)
    eager, stage = (load(biased, "f32", layers=(0, 1)) for _ in range(2))
    stand_ins = {"graph": card.graph, "CUDAGraph": SimpleNamespace, "Stream": object}
    for name, value in {**stand_ins, "graph_pool_handle": object}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    stage._has_graphs = True
    runners = [OnDevice(one, 8) for one in (eager, stage)]

    def captures_after(position, length, blocks):
        x, spans = stage.embed(TOKENS[position:][:length]), [Span(np.int32(blocks), position, length)]
        assert torch.equal(*(run(x, spans, [0]) for run in runners))
        return len(card.captured)

    assert len(card.captured) == 3
    assert [captures_after(0, 3, [0]), captures_after(3, 1, [0])] == [3, 3]
    assert [captures_after(4, 4, range(8)), captures_after(8, 1, range(8))] == [4, 5]  # a longer table


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_spoils_its_own_request_and_no_other(biased, value):
    stage = load(biased, "f16")
    x = stage.embed(TOKENS[:2])
    x[0, 5] = value
    x = stage.run(x, stage.new_cache(64), [Span(np.int32([block]), 0, 1) for block in (0, 1)])
    assert [token is None for token in stage.sample(x, [Sampling(1, 0.9, 0, 0.5)] * 2)] == [True, False]


def test_a_kernel_is_never_given_places_outside_its_memory(biased):
    stage = load(biased, "f16")
    x, cache = stage.embed([1, 2]), stage.new_cache(32)
    for block, position, length in [(0, 31, 2), (0, 0, 3), (1, 0, 2), (-1, 0, 2)]:
        with pytest.raises(IndexError):
            stage.run(x, cache, [Span(np.int32([block]), position, length)])
    with pytest.raises(IndexError):
        stage.embed([259])


SAMPLINGS = st.builds(
    Sampling,
    st.sampled_from([0, 5e-324, 0.3, 1, 2]),
    st.sampled_from([1e-300, 0.45, 0.9, 1]),
    st.sampled_from([0, 1, 3, 40, 2**40]),
    st.sampled_from([0, 0.137, 0.51, 0.93]),
    st.sampled_from([0, 0, 0.05, 1]),
)


@settings(max_examples=60)
@given(
    st.lists(SAMPLINGS, min_size=1, max_size=6),
    st.integers(0, 99),
    st.sampled_from([0, -torch.inf, torch.nan]),
)
def test_the_card_draws_the_tokens_that_a_cpu_does(hows, seed, odd):
    scores = (
        torch.randn(len(hows), 90, generator=torch.Generator().manual_seed(seed)) * 4
    ).round() / 2  # with ties
    scores[0, 7] = odd
    assert sampling.sample_rows(scores.to(DEVICE), hows) == list(map(sample, scores, hows))


@pytest.fixture
def short_check(monkeypatch):
    if not ON_CARD:  # the interpreter takes milliseconds for each program
        monkeypatch.setattr(selfcheck, "_STEPS", ((3, 2), (1, 1)))


def test_kernels_that_agree_with_torch_are_used(biased, short_check):
    assert load(biased, "f16", check=True).kernel == "triton"


def _fail(*arguments, **keywords):
    raise OSError("no ptxas\nand a long trace")


@pytest.mark.parametrize(
    ("precision", "name", "value", "why"),
    [
        ("f16", "frequencies", lambda rope, size: torch.ones(size // 2), "triton differs from torch by"),
        ("f16", "Graphs", _fail, "triton cannot start: no ptxas)"),
        ("f6e3m2", "Graphs", llama.Graphs, "the kernels read weights of 4 or 8 bits, not 6)"),
    ],
)
def test_other_kernels_give_way_to_plain_torch_which_says_why(
    biased, short_check, monkeypatch, precision, name, value, why
):
    monkeypatch.setattr(llama, name, value)
    stage, steps = load(biased, precision, check=True), [(40, 0, 2)]
    assert stage.kernel.startswith(f"torch ({why}")
    assert torch.equal(logits(stage, steps), logits(load(biased, precision, "torch"), steps))


def test_after_a_capture_that_failed_the_process_starts_again_though_the_card_answers(monkeypatch):
    started = []
    monkeypatch.setattr(os, "execve", lambda program, arguments, env: started.append(env[selfcheck.FAULT]))
    selfcheck.explain(OSError("no ptxas"), "triton", DEVICE)
    selfcheck.explain(torch.AcceleratorError("an error during capture"), "triton", DEVICE)
    assert started == ["triton cannot start: an error during capture"]


def test_a_driver_that_lacks_memory_ends_the_load_and_does_not_choose_plain_torch(
    biased, short_check, monkeypatch
):
    launcher = SimpleNamespace(_prefix="cu", _driver=SimpleNamespace(cuModuleLoadData=lambda: 2))
    monkeypatch.setattr(llama, "Graphs", lambda states: Launcher._call(launcher, "ModuleLoadData"))
    with pytest.raises(RuntimeError, match="out of memory"):
        load(biased, "f16", check=True)


def test_after_a_fault_that_spoils_the_card_the_process_starts_again_with_plain_torch():
    script = """if True:
        import torch
        from flodl_runtime.stage import devices, selfcheck
        from flodl_runtime.stage.backends import gpu_kernels

        def spoilt(device):
            raise RuntimeError("an illegal memory access")

        devices.finish, torch.cuda.get_device_capability = spoilt, lambda device: (9, 0)
        if isinstance(why := gpu_kernels.load(None), str):
            raise SystemExit(why)
        selfcheck.explain(RuntimeError("an illegal memory access"), "triton", None)
    """
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300, check=False
    )
    assert ended.stderr.endswith("\ntriton cannot start: an illegal memory access\n")


@pytest.mark.parametrize("target", ["cuda 90 32", "hip gfx942 64"])
def test_every_kernel_compiles_from_the_zipapp_with_no_c_compiler(tmp_path, target):
    (tmp_path / "app.pyz").write_bytes(b"".join(pack(SERVICES, {}).parts))
    env = {"PATH": "", "PYTHONPATH": str(tmp_path / "app.pyz"), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, ROOT / "tests/runtime/compile_gpu.py", *target.split()]
    ended = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    report = json.loads(ended.stdout)
    assert "app.pyz" in report["source"]
    assert set(report["shared"]) == {
        "multiply",
        "widen",
        "add_and_norm",
        "gate",
        "rotate_and_cache",
        "attend",
        "combine",
    }


@needs_gpu
def test_a_host_with_no_compiler_serves_from_the_kernels_over_two_stages(tiny, tmp_path):
    with Rig(tmp_path / "cpu", tiny, [0, 6], env={"FLODL_KERNELS": "torch"}) as rig:
        expected = rig.start().ask("Hello" * 60, temperature=0.8, seed=1)["token_ids"]
    with Rig(tmp_path / "gpu", tiny, [0, 2, 6], env={"PATH": "", "CC": os.devnull}) as rig:
        rig.start(device=GPU)
        assert [stage["kernel"] for stage in rig.state()["stages"]] == ["triton"] * 2
        assert rig.ask("Hello" * 60, temperature=0.8, seed=1)["token_ids"] == expected


def test_the_benchmark_runs_at_a_small_size_on_the_cpu():
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "--small",
        "--only",
        "bf16",
        "two-stages",
        "int4",
        "transformers",
    ]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    for row in (
        "limit at bf16 ",
        "transformers ",
        "int4 decode",
        "32 requests",
        "prefill, share",
        "two stages,",
    ):
        assert f"\n{row}" in ended.stdout
