"""A loaded stage under each setting of its devices and cache."""

import functools
import gc
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.precision import F32
from flodl_runtime.protocol import Run, Sampling, Step
from flodl_runtime.stage import caches, engine
from flodl_runtime.stage.allocation import shares
from flodl_runtime.stage.backends.plain_torch import PlainTorch
from flodl_runtime.stage.engine import Engine
from flodl_runtime.stage.families import llama
from flodl_runtime.stage.kernels.library import SWITCH
from tests.planning.support import model

from .rig import code_of
from .test_logits import architecture_of
from .tiny import make_tiny_model

GREEDY = [Sampling(0, 1, 0, 0)]
GPU = "rocm" if torch.version.hip else "cuda"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def start(folder, layers=(0, 6), progress=lambda done, total: None, architecture=None, **changes):
    architecture = architecture or architecture_of(folder)
    settings = {
        **{"addr": "node", "architecture": architecture, "precision": F32, "devices": ("cpu",)},
        **{"gpu_layers": None, "kv_cache": "device", "threads": 1, "context": 300, "max_requests": 2},
    }
    settings |= {"layers": layers, "card_layers": (), "cache_blocks": None, "max_ram": None, "reserve": 0}
    config = SimpleNamespace(**{**settings, "stall_timeout": 60, **changes})
    return Engine(config, layers, sorted(folder.glob("*.safetensors")), progress)


def answers(*engines):
    """Two requests in one batch, on scattered blocks. Then one goes back, and goes on from a copied block."""
    tables = [list(range(19, 0, -2)), list(range(0, 20, 2))]

    def step(*runs, copies=()):
        fed = [Run(slot, at, len(tokens), how, 0, tables[slot]) for slot, at, tokens, how in runs]
        whole, result = Step(0, fed, [token for run in runs for token in run[2]], copies), None
        for one in engines:
            result = one.thread.call(functools.partial(one.run, whole, result))
        return result

    assert step((0, 0, list(range(250)), [])) == []
    tokens = [step((1, 0, [9, 8, 7], GREEDY), (0, 250, list(range(20)), GREEDY))]
    for index in range(3):
        one, zero = tokens[-1]
        tokens.append(step((1, 3 + index, [one], GREEDY), (0, 270 + index, [zero], GREEDY)))
    tokens.append(step((1, 6, [4], []), (0, 100, [5, 6], GREEDY * 2)))
    source, tables[0][3] = tables[0][3], 18
    assert step((0, 100, [5, 6], GREEDY * 2), copies=[(source, 18)]) == tokens[-1]
    return tokens


@pytest.fixture(scope="module")
def expected(tiny):
    return answers(start(tiny))


@pytest.mark.parametrize("kernels", ["", "torch"])
@pytest.mark.parametrize("kv_cache", ["device", "host", "none"])
def test_every_cache_setting_gives_the_same_tokens(tiny, expected, kv_cache, kernels, monkeypatch):
    monkeypatch.setenv(SWITCH, kernels)
    assert answers(start(tiny, (0, 2), kv_cache=kv_cache), start(tiny, (2, 6), kv_cache=kv_cache)) == expected


def test_a_cache_that_is_lent_layer_by_layer_gives_the_same_tokens(tiny, expected, monkeypatch):
    monkeypatch.setenv(SWITCH, "torch")
    monkeypatch.setattr(
        caches, "OnDevice", lambda stage, blocks: caches.OnHost(stage, 300, blocks)
    )  # as on a GPU
    assert answers(start(tiny)) == expected


@pytest.mark.parametrize("kv_cache", ["device", "none"])
def test_layers_that_spill_give_the_same_tokens(tiny, expected, kv_cache, monkeypatch):
    monkeypatch.setattr(engine.devices, "choose_device", lambda name: torch.device("cpu"))
    monkeypatch.setattr(
        engine, "choose_backend", lambda name: PlainTorch(f"torch ({name})", torch.device("cpu"))
    )
    seen = []
    spilled = start(
        tiny, progress=lambda *at: seen.append(at), devices=("cuda", "cpu"), gpu_layers=2, kv_cache=kv_cache
    )
    assert spilled.kernel == "torch (cuda) + torch (cpu)"
    assert answers(spilled) == expected
    assert seen == sorted(seen)
    assert seen[-1] == (start(tiny).weight_bytes,) * 2


@pytest.mark.parametrize("kv_cache", ["device", "none"])
def test_layers_over_several_cards_give_the_same_tokens(tiny, expected, kv_cache, monkeypatch):
    asked = []
    monkeypatch.setattr(
        engine.devices, "choose_device", lambda name: asked.append(name) or torch.device("cpu")
    )
    assert answers(start(tiny, devices=("cuda",), card_layers=(2, 0, 4), kv_cache=kv_cache)) == expected
    assert set(asked) == {"cpu", "cuda:0", "cuda:1", "cuda:2"}


def test_tokens_are_the_same_however_many_rows_are_sampled_at_once(tiny, expected, monkeypatch):
    monkeypatch.setattr("flodl_runtime.stage.layers.sampled_rows", lambda arch: 1)
    assert answers(start(tiny)) == expected


@pytest.mark.parametrize(
    ("devices", "gpu_layers", "placed"),
    [
        (("cuda", "cpu"), 3, [("cuda", (4, 7)), ("cpu", (7, 9))]),
        (("cuda", "cpu"), None, [("cuda", (4, 9))]),
        (("cuda", "cpu"), 8, [("cuda", (4, 9))]),
        (("cuda", "cpu"), 0, [("cpu", (4, 9))]),
        (("cuda",), 3, [("cuda", (4, 9))]),  # a failover may bring more layers, but never a fall to the CPU
    ],
)
def test_each_layer_gets_one_device(devices, gpu_layers, placed):
    config = SimpleNamespace(architecture=model(), devices=devices, gpu_layers=gpu_layers, card_layers=())
    config.layers = (4, 9)
    assert shares(config, (4, 9)) == placed


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("device", ["cuda", "rocm", "metal", "oneapi"])
def test_a_missing_device_is_refused_even_if_the_cpu_could_take_its_layers(tiny, device):
    with pytest.raises(Refusal, match=device) as caught:
        start(tiny, devices=(device, "cpu"), gpu_layers=0)
    assert code_of(caught) == "device-missing"


def test_closing_gives_the_weights_back_to_the_system(tmp_path):
    def resident():
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024

    loaded = start(make_tiny_model(tmp_path, hidden_size=256, intermediate_size=2048))
    before = resident()
    loaded.close()
    assert before - resident() > 0.9 * loaded.weight_bytes


@needs_gpu
@pytest.mark.parametrize("kv_cache", ["device", "host", "none"])
@pytest.mark.parametrize("gpu_layers", [None, 2])
def test_a_gpu_gives_the_tokens_of_a_cpu(tiny, expected, kv_cache, gpu_layers):
    loaded = start(tiny, devices=(GPU, "cpu"), gpu_layers=gpu_layers, kv_cache=kv_cache)
    assert answers(loaded) == expected
    assert engine.devices.capacity(GPU) > loaded.weight_bytes


def test_a_load_that_is_given_up_keeps_no_tensor(tiny, monkeypatch):
    read, load_tensors = [], llama.load_tensors

    def give_up(*arguments):
        tensors = load_tensors(*arguments)
        read.extend(map(weakref.ref, tensors.values()))
        raise InterruptedError

    monkeypatch.setattr(llama, "load_tensors", give_up)
    with pytest.raises(InterruptedError):
        start(tiny)
    gc.collect()

    assert read and all(tensor() is None for tensor in read)
