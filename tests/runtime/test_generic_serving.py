"""Models of the generic family in real processes: batches, a failover, and the planned memory."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from flodl_modules.module_utils.model.memory import stage_footprint
from flodl_modules.module_utils.model.precision import parse_precision

from .generic import opened
from .rig import Rig
from .test_failover import answers_through
from .tiny_types import make_tiny_type

pytestmark = pytest.mark.slow


def start(rig, model, precision="f32"):
    identity = {"name": "test", "signature": "s1", "description": model.description.to_json()}
    rig.start_controller(model={**identity, "commit": None, "dir": str(model.folder)})
    for index in range(len(rig.addrs)):
        rig.start_stage(index, model={**identity, "config": model.config}, precision=precision)
    rig.settled()


def greedy(folder, prompts, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    judge = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = [torch.tensor([tokenizer.encode(prompt)]) for prompt in prompts]
    options = {"max_new_tokens": count, "do_sample": False}
    return [judge.generate(ids, **options)[0, ids.shape[1] :].tolist() for ids in inputs]


def assert_within_the_estimate(rig, model, precision):
    limits = {key: rig.common[key] for key in ("context", "max_requests")}
    for index, stage in rig.stages.items():
        if stage.popen.poll() is None:
            need = stage_footprint(
                model.architecture, *rig.layers[index], precision=parse_precision(precision), **limits
            )
            print(f"stage {index}: {stage.peak_bytes() / 1e6:.0f} MB of {need.ram / 1e6:.0f}")
            assert need.ram / 2 < stage.peak_bytes() < need.ram


def test_a_recurrent_model_gives_the_greedy_tokens_in_a_batch_and_across_a_failover(tmp_path):
    make_tiny_type(tmp_path / "model", "qwen3_next", eos_token_id=None, max_position_embeddings=512)
    prompts = ["The same opening, of more than one block: " * 3 + end for end in ("one", "two", "la " * 20)]
    model, expected = opened(tmp_path / "model").model, greedy(tmp_path / "model", prompts, 48)
    with Rig(tmp_path / "rig", model.folder, [0, 2, 4], standbys=[1], context=256, max_requests=4) as rig:
        start(rig, model)
        asks = [{"prompt": prompt, "max_tokens": 48} for prompt in prompts]
        assert answers_through(rig, rig.stages[1].kill, *asks) == expected
        assert rig.ask(prompts[0], max_tokens=48)["token_ids"] == expected[0]
        assert rig.state()["stages"][1]["addr"] == rig.addrs[2]
        assert_within_the_estimate(rig, model, "f32")


@pytest.mark.long
@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_gpt2_answers_a_batch_across_a_failover_without_its_tokenizer_json(tmp_path, precision):
    names = ["config.json", "vocab.json", "merges.txt", "model.safetensors"]
    hub = Path(huggingface_hub.snapshot_download("openai-community/gpt2", allow_patterns=names))
    (folder := tmp_path / "model").mkdir()
    for name in names:
        shutil.copy(hub / name, folder)
    prompts = [
        "Once upon a time",
        "The capital of France is",
        "Counting: " + json.dumps(list(range(200)))[:-1],
    ]
    model, expected = opened(folder).model, greedy(folder, prompts, 32)
    assert set(model.controller_files()) == set(names[:3])
    with Rig(tmp_path / "rig", folder, [0, 5, 12], standbys=[1], context=1024, max_requests=4) as rig:
        start(rig, model, precision)
        with ThreadPoolExecutor(3) as pool:
            calm = list(pool.map(lambda prompt: rig.ask(prompt, max_tokens=32)["token_ids"], prompts))
        asks = [{"prompt": prompt, "max_tokens": 32} for prompt in prompts]
        broken = answers_through(rig, rig.stages[1].kill, *asks)
        assert_within_the_estimate(rig, model, precision)
    if precision == "f32":
        assert calm == broken == expected
    else:  # rounding turns close choices, of which counting has none
        assert calm[2] == broken[2] == expected[2]
        assert [len(tokens) for tokens in broken] == [32] * 3
