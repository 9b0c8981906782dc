"""GGUF files against transformers and the gguf package, from the file to a stage's logits."""

import io
import json
import math

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

from flodl_modules.module_utils.model.ggml import BLOCKS
from flodl_modules.module_utils.model.memory import weight_bytes
from flodl_modules.module_utils.model.precision import STORED, parse_precision
from flodl_modules.module_utils.model.tensors import EMBED
from flodl_runtime.serving.text.codec import TextCodec
from flodl_runtime.stage.formats.quantized import widened
from flodl_runtime.stage.kernels.library import SWITCH, runnable
from flodl_runtime.stage.stored import index_tensors, readable_layers
from flodl_runtime.stage.weights import load_tensors

from .ggufs import (
    TOKENS,
    TYPES,
    delivered,
    header_of,
    opened,
    quantized,
    random_blocks,
    served,
    tensors_of,
    write,
)
from .tiny import make_tiny_model

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5}
GRANITE |= {"logits_scaling": 2.0}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 131072}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", {**EXPERTS, "moe_intermediate_size": 32, "norm_topk_prob": True}),
    "mixtral": ("mixtral", EXPERTS),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", {**GRANITE, **EXPERTS}),
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "tie_word_embeddings": True}
ROPES = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}}
ROPES |= {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONGROPE |= {"long_factor": [1.0, 2.0, 4.0, 8.0], "short_factor": [1.0, 1.5, 2.0, 2.5]}
LONGROPE |= {"original_max_position_embeddings": 256}
UNTUNED = {
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", {**GEMMA, "num_hidden_layers": 7, "rope_parameters": ROPES}),
    "phi3": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}),
}
WITHOUT_KERNEL = ("IQ1", "IQ2", "IQ3", "TQ", "NVFP4")
TEXTS = ["", " ", "Hello  world, it's 2024!\n\n\t x  12", " naïve 中文 😀", "I'LL  \r\n  pay $1,234.50"]


def checkpoint(folder, case, **more):
    family, settings = (MODELS | UNTUNED)[case]
    return make_tiny_model(folder, family, **{"num_hidden_layers": 2, **settings, **more})


@torch.inference_mode()
def judged(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return model(torch.tensor([TOKENS])).logits[0], model


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize("case", MODELS)
def test_a_file_gives_the_logits_of_the_checkpoint_that_it_was_made_from(case, tmp_path):
    folder = checkpoint(tmp_path / "model", case)
    (expected, model), tensors = judged(folder), tensors_of(folder)
    if case == "llama3":
        rates = model.model.rotary_emb.inv_freq
        tensors["rope_freqs.weight"] = (5e5 ** -(torch.arange(len(rates)) / len(rates)) / rates).numpy()
    source = opened(write(tmp_path / "f32.gguf", header_of(folder), tensors))
    got, _ = served(source.model.architecture, delivered(source, tmp_path / "f32"), "f32")
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)

    source = opened(write(tmp_path / "q8.gguf", header_of(folder), quantized(tensors, "Q8_0")))
    got, kernel = served(source.model.architecture, delivered(source, tmp_path / "q8"), "stored")
    # Rounding may give a token other experts, so most of them must agree.
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.08
    assert ("torch" in kernel) == (not runnable())


@pytest.mark.parametrize("case", UNTUNED)
def test_transformers_layers_take_a_file_with_its_blocks(case, tmp_path, monkeypatch):
    folder = checkpoint(tmp_path / "model", case)
    tensors = quantized(tensors_of(folder), "Q5_0")
    for reach in ("long", "short") if case == "phi3" else ():
        tensors[f"rope_factors_{reach}.weight"] = np.float32(LONGROPE[f"{reach}_factor"])
    source = opened(write(tmp_path / "model.gguf", header_of(folder), tensors))
    arch, units = source.model.architecture, delivered(source, tmp_path / "units")
    weights = load_file(folder / "model.safetensors")
    for one in weights.values():
        if one.ndim == 2:
            one.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(one.numpy(), TYPES.Q5_0), TYPES.Q5_0)))
    save_file(weights, tmp_path / "rounded")
    (tmp_path / "rounded").replace(folder / "model.safetensors")
    expected = judged(folder)[0]

    fast, kernel = served(arch, units, "stored")

    assert kernel.startswith("transformers") and error(fast, expected) < 0.1
    monkeypatch.setenv(SWITCH, "torch")
    torch.testing.assert_close(served(arch, units, "f32")[0], expected, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows hold whole blocks of every type."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "attention_bias": False, "mlp_bias": False}
    return checkpoint(tmp_path_factory.mktemp("wide"), "llama", **sizes)


def test_every_type_that_gguf_can_dequantise_is_known():
    def can_dequantise(kind):
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            return kind == TYPES.F64
        return True

    assert {kind.name: gguf.GGML_QUANT_SIZES[kind] for kind in filter(can_dequantise, TYPES)} == BLOCKS


@pytest.mark.parametrize("kind", [kind for kind in BLOCKS if kind not in ("F32", "F64")])
def test_each_type_keeps_its_values_and_its_size_and_runs(kind, wide, tmp_path, monkeypatch):
    tensors = tensors_of(wide)
    if BLOCKS[kind][0] == 1:
        tensors = quantized(tensors, kind)
    else:
        tensors |= {name: random_blocks(kind, one.shape) for name, one in tensors.items() if one.ndim == 2}
    source = opened(write(tmp_path / "model.gguf", header_of(wide), tensors))
    model, arch, folder = source.model, source.model.architecture, delivered(source, tmp_path / "units")
    files = sorted(folder.glob("*.safetensors"))
    found = index_tensors(files, STORED, storage=arch.storage)
    shapes = {name: one.shape for name, one in found.items()}

    weights = load_tensors(found, shapes, STORED, torch.device("cpu"), lambda done, total: None)

    table, keys = (
        torch.from_numpy(gguf.dequantize(*tensors[name]))
        for name in ("token_embd.weight", "blk.1.attn_k.weight")
    )
    keys = keys.unflatten(0, (2, -1, 2)).transpose(1, 2).flatten(0, 2)
    assert torch.equal(widened(weights[EMBED]), table)
    assert torch.equal(widened(weights["model.layers.1.self_attn.k_proj.weight"]), keys)
    stored = sum(one.stop - one.start for one in model.tensors.values())
    assert (
        sum(one.nbytes for one in weights.values())
        == stored
        <= weight_bytes(arch, 0, 2, STORED)
        < 1.05 * stored
    )
    assert model.is_quantized and readable_layers(arch, files, STORED) == set(model.units)
    fast, kernel = served(arch, folder, "stored")
    assert kernel.startswith("torch") == (kind.startswith(WITHOUT_KERNEL) or not runnable())
    monkeypatch.setenv(SWITCH, "torch")
    assert error(fast, served(arch, folder, "f32")[0]) < 0.1


@pytest.mark.parametrize(("kind", "precision"), [("BF16", "int8"), ("Q8_0", "int4"), ("F16", "bf16")])
def test_a_precision_with_fewer_bits_rounds_the_files_values(kind, precision, wide, tmp_path):
    source = opened(write(tmp_path / "model.gguf", header_of(wide), quantized(tensors_of(wide), kind)))
    arch, held = source.model.architecture, parse_precision(precision)
    got, _ = served(arch, delivered(source, tmp_path / "units"), precision)
    assert error(got, judged(wide)[0]) < (0.5 if precision == "int4" else 0.08)
    assert weight_bytes(arch, 0, 2, held) <= weight_bytes(arch, 0, 2, STORED) * (1 if kind == "F16" else 0.7)


def codec_of(folder, tmp_path, keys):
    header = {**header_of(folder), **{f"tokenizer.ggml.{key}": value for key, value in keys.items()}}
    tensors = tensors_of(folder)
    tensors["token_embd.weight"] = np.ones((len(keys.get("tokens", [0] * 259)), 64), np.float16)
    return TextCodec(opened(write(tmp_path / "model.gguf", header, tensors)).model.folder, 1000)


def test_a_chat_has_the_ids_that_the_checkpoint_gives_and_ends_where_it_does(tmp_path):
    folder = checkpoint(tmp_path / "model", "llama")
    ours, theirs = codec_of(folder, tmp_path, {}), TextCodec(folder, 1000)
    for text in TEXTS:
        messages = [{"role": "user", "content": text}]
        assert ours.encode_chat(messages) == theirs.encode_chat(messages)
    assert ours.stop_tokens(chat=True) == {2}


@pytest.mark.parametrize(
    ("kind", "pieces"), [("smollm", "Ġ|1|2|3|4"), ("llama-bpe", "Ġ|123|4"), ("gpt-2", "Ġ1234")]
)
def test_text_is_split_as_the_file_says_whatever_its_architecture(kind, pieces, tmp_path):
    folder = checkpoint(tmp_path / "model", "qwen2", tie_word_embeddings=True)
    merges = ["Ġ 1", "Ġ1 2", "Ġ12 3", "Ġ123 4", "1 2", "12 3"]
    tokens = header_of(folder)["tokenizer.ggml.tokens"] + [merge.replace(" ", "") for merge in merges]
    keys = {
        "pre": kind,
        "tokens": tokens,
        "merges": merges,
        "token_type": [1] * len(tokens),
        "bos_token_id": 1,
    }
    ids = codec_of(folder, tmp_path, keys).encode(" 1234")
    assert [tokens[at] for at in ids] == ["<|start|>"] * (kind == "llama-bpe") + pieces.split("|")


def trained_sentencepiece(**settings):
    """The bytes of a model like Llama 2's, trained on this file."""
    written = io.BytesIO()
    settings |= {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(input=__file__, model_writer=written, **settings)
    return written.getvalue()


@pytest.mark.parametrize("prefixed", [True, False])
def test_a_sentencepiece_vocabulary_gives_that_librarys_ids(prefixed, tmp_path):
    theirs = sentencepiece.SentencePieceProcessor(
        model_proto=trained_sentencepiece(add_dummy_prefix=prefixed)
    )
    ids = range(len(theirs))
    keys = {
        "model": "llama",
        "merges": None,
        "add_space_prefix": prefixed,
        "tokens": theirs.id_to_piece([*ids]),
    }
    keys["scores"] = [theirs.get_score(at) for at in ids]
    keys["token_type"] = [3 if at < 3 else 6 if theirs.is_byte(at) else 1 for at in ids]
    ours = codec_of(checkpoint(tmp_path / "model", "llama"), tmp_path, keys)
    for text in [*TEXTS, json.dumps(MODELS)[:600], f"assert {math.pi} == tensors_of(folder)"]:
        assert ours.encode(text) == [1, *theirs.encode(text)]
