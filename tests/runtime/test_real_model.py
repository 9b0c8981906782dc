"""SmolLM2 through real processes, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.memory import stage_footprint
from flodl_modules.module_utils.model.precision import parse_precision

from .rig import Rig

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKS = [
    {"prompt": "Once upon a time"},
    {"prompt": "def fibonacci(n):\n"},
    {"prompt": "Counting on: " + ", ".join(map(str, range(75)))},  # more than one prefill chunk
    {"messages": [{"role": "user", "content": "Explain how a rainbow forms."}]},
    {"messages": [{"role": "user", "content": "Write a long story about a café in Zürich. 🙂"}]},
]
SHORT = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}


@pytest.fixture(scope="module")
def model():
    return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="module")
def expected(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    judge = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    answers = []
    for ask in [*ASKS, SHORT]:
        text = ask.get("prompt") or tokenizer.apply_chat_template(
            ask["messages"], add_generation_prompt=True, tokenize=False
        )
        inputs = tokenizer(text, return_tensors="pt")
        count = inputs["input_ids"].shape[1]
        ids = judge.generate(**inputs, max_new_tokens=32, do_sample=False)[0, count:].tolist()
        answers.append(
            {
                "done": True,
                "text": tokenizer.decode(ids, skip_special_tokens=True),
                "token_ids": ids,
                "finish_reason": "stop" if ids[-1] == tokenizer.eos_token_id else "length",
                "prompt_tokens": count,
            }
        )
    assert [len(answer["token_ids"]) for answer in answers[:-1]] == [32] * 5
    assert answers[-1]["finish_reason"] == "stop"
    return answers


@pytest.mark.parametrize("cuts", [[0, 30], [0, 17, 30], [0, 9, 22, 30]], ids=["one", "two", "three"])
def test_greedy_tokens_equal_those_of_transformers(tmp_path, model, expected, cuts):
    with Rig(tmp_path, model, cuts, context=384) as rig, ThreadPoolExecutor(2) as pool:
        rig.start()

        answers = pool.map(lambda ask: list(rig.client.generate(**ask, max_tokens=32))[-1], [*ASKS, SHORT])

        assert list(answers) == expected
        arch = parse_architecture(json.loads((model / "config.json").read_text()))
        for index, stage in rig.stages.items():
            estimate = stage_footprint(
                arch, *rig.layers[index], precision=parse_precision("f32"), context=384, max_requests=2
            ).ram
            assert estimate / 2 < stage.peak_bytes() < estimate
