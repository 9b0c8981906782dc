"""PEFT adapters against peft, from the control node's units to a stage's logits."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.memory import weight_bytes
from flodl_modules.module_utils.model.precision import F32, STORED, parse_precision
from flodl_runtime.stage.formats.pack import pack_file
from flodl_runtime.stage.generic.describe import describe
from flodl_runtime.stage.stored import readable_layers
from tests.control.test_models import open_source

from . import generic
from .quantized import make_quantized, rewrite
from .test_quantized import TOKENS, delivered, error, loaded, opened, served, values
from .tiny import make_tiny_model
from .tiny_types import make_tiny_type

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, on tied and saved embeddings
TIED = {"tie_word_embeddings": True}
CASES = {
    "all-linear": ({}, {"target_modules": "all-linear"}),
    "patterns": ({}, {"use_rslora": True, "rank_pattern": {"1.*q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
    "dora": ({"attention_bias": True}, {"use_dora": True, "target_modules": ["k_proj", "down_proj"]}),
    "saved-modules": (
        {"attention_bias": True},
        {"bias": "all", "modules_to_save": ["lm_head", "input_layernorm"]},
    ),
    "tied-embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied-head": (TIED, {"target_modules": ["lm_head"]}),
    "tied-saved-embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("base"), num_hidden_layers=2)


def make_adapter(base, folder, *, vocab=None, saves_tables="auto", **settings):
    """Save an adapter whose every trained tensor has moved. Returns its logits in peft."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings))
    with torch.no_grad():
        for weight in (one for one in model.parameters() if one.requires_grad):
            weight += torch.randn_like(weight) * 0.1
        model.save_pretrained(folder, save_embedding_layers=saves_tables)
        return model.eval()(torch.tensor([TOKENS])).logits[0]


def edit(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def logits_of(folder, precision="f32"):
    """With each unit packed as a host packs it."""
    source = open_source(folder)
    files = delivered(source, folder.with_name(f"units-{precision}"))
    for file in files:
        pack_file(file, file, parse_precision(precision))
    return served(source.model.architecture, files, precision)[0]


@pytest.mark.parametrize("case", CASES)
def test_logits_match_peft(tmp_path, case):
    options, settings = CASES[case]
    base = make_tiny_model(tmp_path / "base", num_hidden_layers=2, **options)
    expected = make_adapter(base, tmp_path / "adapter", **settings)
    torch.testing.assert_close(logits_of(tmp_path / "adapter"), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_a_tied_table_that_the_adapter_did_not_save_serves_both_ends(tmp_path, target):
    base = make_tiny_model(tmp_path / "base", num_hidden_layers=2, **TIED)
    expected = make_adapter(base, tmp_path / "adapter", saves_tables=False, target_modules=[target])
    torch.testing.assert_close(logits_of(tmp_path / "adapter"), expected, atol=2e-4, rtol=0)
    assert error(logits_of(tmp_path / "adapter", "int8"), expected) < 0.05


def test_an_adapter_brings_its_own_tokens_and_chat_template(base, tmp_path):
    folder = tmp_path / "adapter"
    expected = make_adapter(base, folder, vocab=270)
    (folder / "tokenizer_config.json").write_text('{"chat_template": "own"}')
    files = open_source(folder).model.controller_files()
    assert "own" in files["tokenizer_config.json"].read_text() and "tokenizer.json" in files
    torch.testing.assert_close(logits_of(folder), expected, atol=2e-4, rtol=0)
    assert error(logits_of(folder, "bf16"), expected) < 0.03


def test_a_quantised_base_is_not_rounded_again(base, tmp_path):
    make_quantized(base, tmp_path / "awq", "awq")
    twin = rewrite(base, tmp_path / "twin", values(loaded(opened(tmp_path / "awq").model)))
    expected = make_adapter(twin, tmp_path / "adapter", target_modules="all-linear")
    edit(tmp_path / "adapter", base_model_name_or_path="awq")
    model = open_source(tmp_path / "adapter").model
    assert model.is_quantized
    assert sum(one.nbytes for one in loaded(model).values()) <= weight_bytes(model.architecture, 0, 2, STORED)
    torch.testing.assert_close(logits_of(tmp_path / "adapter"), expected, atol=2e-4, rtol=0)
    assert error(logits_of(tmp_path / "adapter", "stored"), expected) < 0.005


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte"]}),  # its matrices are [inputs, outputs]
        ("gemma3", {"target_modules": ["q_proj", "up_proj"], "use_dora": True}),  # saved under other names
        ("gpt_oss", {"target_modules": ["v_proj", "o_proj"], "modules_to_save": ["norm"]}),
    ],
)
def test_an_adapter_is_served_in_transformers_own_layers(tmp_path, monkeypatch, kind, settings):
    def described(model, *_):  # without starting a program for it
        return replace(model, description=describe(model.config, model.logical))

    monkeypatch.setattr("flodl_deploy.supply.models.source.described", described)
    make_tiny_type(tmp_path / "base", kind)
    make_adapter(tmp_path / "base", tmp_path / "adapter", **settings)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    with torch.no_grad():
        expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(generic.TEXTS).logits
    source = open_source(tmp_path / "adapter")
    for precision, allowed in (("f32", 1e-4), ("stored", 0.02)):
        got = generic.ours(generic.stages_of(source, (0, 2, 4), precision))
        assert error(got, expected) < allowed


def test_the_base_models_files_alone_supply_no_adapted_layer(base, tmp_path):
    make_adapter(base, tmp_path / "adapter", layers_to_transform=[1], target_modules=["q_proj"])
    arch = open_source(tmp_path / "adapter").model.architecture
    assert readable_layers(arch, base.glob("*.safetensors"), F32) == {"embed", "layer-0", "norm", "head"}


def test_what_we_cannot_honour_is_refused_by_name(base, tmp_path):
    make_adapter(base, tmp_path / "saved")
    wider = make_tiny_model(tmp_path / "wider", num_hidden_layers=2, hidden_size=128)
    shorter = make_tiny_model(tmp_path / "shorter", num_hidden_layers=1)
    for index, (settings, named) in enumerate(
        [
            ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
            ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
            ({"init_lora_weights": "pissa"}, "pissa"),
            ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
            ({"layer_replication": [[0, 1]]}, "layer_replication"),
            ({"a_later_variant": True}, "a_later_variant"),
            ({"r": 8}, "the rank 8"),
            ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
            ({"base_model_name_or_path": None}, "names no base model"),
            ({"base_model_name_or_path": "/no/such/folder"}, "/no/such/folder"),
            ({"base_model_name_or_path": str(wider)}, "lora_A.weight is F32"),
            ({"base_model_name_or_path": str(shorter)}, "layers.1.self_attn.*has no tensor"),
        ]
    ):
        edit(folder := shutil.copytree(tmp_path / "saved", tmp_path / str(index)), **settings)
        with pytest.raises(Refusal, match=named):
            assert open_source(folder).model.architecture
