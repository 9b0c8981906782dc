"""A quantised checkpoint, and then an adapter on it, deployed with no precision."""

import peft
import pytest
import transformers

from tests.runtime.quantized import make_quantized, rewrite
from tests.runtime.test_adapters import edit, make_adapter
from tests.runtime.test_quantized import loaded, opened, values
from tests.runtime.tiny import make_tiny_model

from .project import Project, node

pytestmark = [pytest.mark.hosts, pytest.mark.long]
PROMPT = "The quick brown fox"


def test_they_are_served_as_stored(make_bed, cache, tmp_path):
    plain = make_tiny_model(tmp_path / "plain", num_hidden_layers=2)
    make_quantized(plain, tmp_path / "awq", "awq")
    twin = rewrite(plain, tmp_path / "twin", values(loaded(opened(tmp_path / "awq").model)))
    make_adapter(twin, tmp_path / "adapter", target_modules="all-linear")
    edit(tmp_path / "adapter", base_model_name_or_path="awq", lora_alpha=40)  # enough to change the answer
    nodes = [{key: one for key, one in node(host).items() if key != "precision"} for host in ("h1", "h2")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)
    judge = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(twin), tmp_path / "adapter"
    )
    expected = {"adapter": int(judge(**tokenizer(PROMPT, return_tensors="pt")).logits[0, -1].argmax())}
    with judge.disable_adapter():
        expected["awq"] = int(judge(**tokenizer(PROMPT, return_tensors="pt")).logits[0, -1].argmax())
    assert expected["awq"] != expected["adapter"]
    with make_bed(2) as bed:
        project = Project(tmp_path / "project", cache, bed)
        for model in ("awq", "adapter"):
            project.write(tmp_path / model, nodes)
            assert project.json("up")["serving"]
            assert project.cli("status").stdout.count(" stored ") == 2
            assert project.json("generate", "--raw", "--max-tokens", 1, PROMPT)["token_ids"] == [
                expected[model]
            ]
        assert not any(row["changed"] for row in project.json("up")["hosts"])
