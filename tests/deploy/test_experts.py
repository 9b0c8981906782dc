"""A trained mixture of experts on three test hosts, against transformers. It takes about 15 GB of RAM."""

import huggingface_hub
import pytest
import torch
import transformers

from flodl_runtime.stage.kernels.library import runnable

from .project import Project, node
from .standbys import brought_up, serving

pytestmark = [pytest.mark.hosts, pytest.mark.long, pytest.mark.timeout(1800)]
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
STORY = "Once upon a time, in a town by the sea,"
COUNTING = "Counting on: " + ", ".join(map(str, range(75)))  # more than one prefill chunk
LENGTHS = {STORY: 64, COUNTING: 12}


def greedy_tokens(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    judge = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = {}
    for prompt, length in LENGTHS.items():
        inputs = tokenizer(prompt, return_tensors="pt")
        whole = judge.generate(**inputs, max_new_tokens=length, do_sample=False)
        answers[prompt] = whole[0, inputs["input_ids"].shape[1] :].tolist()
        assert len(answers[prompt]) == length
    return answers


def test_granite_gives_the_greedy_tokens_of_transformers_also_across_a_failover(make_bed, cache, tmp_path):
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    expected = greedy_tokens(folder)
    standby = node("h1", port=9101, role="standby", standby_for="h2:9100")
    nodes = [
        node("h1"),
        node("h2", layers="11:14"),
        node("h3"),
        standby,
    ]  # a short stage has a small standby
    settings = {"heartbeat_timeout": 10, "speculation": False}  # drafts could end an answer before its fault

    with make_bed(3) as bed:
        project = Project(tmp_path, cache, bed)
        project.write(folder, nodes, pipeline=settings)
        with brought_up(project, "h1") as lab:

            def answer(prompt, fault=lambda: None):
                return [event["token_id"] for event in lab.ask(prompt, LENGTHS[prompt], fault)]

            before = lab.settle()
            assert serving(before) == ["h1:9100", "h2:9100", "h3:9100"]
            assert {stage["kernel"] for stage in before["stages"]} == {runnable()[0].name}
            assert {prompt: answer(prompt) for prompt in LENGTHS} == expected

            assert answer(STORY, bed["h2"].kill) == expected[STORY]

            after = lab.state()
            assert serving(after) == ["h1:9100", "h1:9101", "h3:9100"]
            assert after["stages"][1]["steps"] > before["stages"][3]["steps"]  # the fault fell in the answer
