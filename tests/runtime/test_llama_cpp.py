"""GGUF files of llama.cpp's own making, and its token ids. The first run builds it, as the benchmarks do."""

import json
import random
import shutil
import sys

import huggingface_hub
import pytest
import tokenizers
import torch

from benchmarks import llama_peer
from flodl_deploy.supply.models.folder import read_part
from flodl_deploy.supply.models.gguf.config import ARCHITECTURES
from flodl_deploy.supply.models.gguf.header import Keys, read_header
from flodl_deploy.supply.models.gguf.tokenizer import PRE_TOKENIZERS, Vocabulary

from .ggufs import delivered, opened, served, write
from .test_gguf import MODELS, UNTUNED, checkpoint, judged, trained_sentencepiece

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]
VOCABULARIES = llama_peer.SOURCE / "models"
PIECES = [" ", "  ", "\n", "\r\n", "\t", "a", "The", "HELLO", "'s", "'LL", "1", "234", ".", ",", "/", "é"]
PIECES += ["中文", "한", "😀", "\N{ARABIC-INDIC DIGIT THREE}", "<|endoftext|>", "<|eot_id|>", "<|user|>"]
CONVERT = """
import runpy, sys
for folder in sys.argv[1:]:
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", folder + ".gguf"]
    sys.path.insert(0, {source!r})
    runpy.run_path({source!r} + "/convert_hf_to_gguf.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    llama_peer.build()
    return llama_peer.Peer(tmp_path_factory.mktemp("peer"), 0)


@pytest.fixture(scope="module")
def converted(peer, tmp_path_factory):
    """Each model with a tokenizer that the converter knows, and beside it the file that this makes."""
    root, pieces = tmp_path_factory.mktemp("converted"), trained_sentencepiece()
    for case in MODELS | UNTUNED:
        is_byte_level = case == "qwen3moe"
        folder = checkpoint(root / case, case, vocab_size=49152 if is_byte_level else 600)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (folder / name).unlink()
            if is_byte_level:
                shutil.copy(
                    huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), folder
                )
        if not is_byte_level:
            (folder / "tokenizer.model").write_bytes(pieces)
    program = CONVERT.format(source=str(llama_peer.SOURCE))
    llama_peer.run(sys.executable, "-c", program, *(root / case for case in MODELS | UNTUNED))
    return root


@pytest.mark.parametrize("case", MODELS | UNTUNED)
def test_the_converters_file_gives_the_logits_of_its_checkpoint(converted, case):
    source = opened(converted / f"{case}.gguf")
    got, _ = served(source.model.architecture, delivered(source, converted / f"{case}-units"), "f32")
    torch.testing.assert_close(got, judged(converted / case)[0], atol=2e-4, rtol=0)


def values_of(file):
    return read_header(file.name, file.stat().st_size, lambda *span: read_part(file, *span)).values


def test_every_architecture_is_among_them(converted):
    files = converted.glob("*.gguf")
    assert {values_of(file)["general.architecture"] for file in files} == set(ARCHITECTURES)


def differing(peer, file, values):
    """The texts for which llama.cpp's ids are not ours."""
    api, draw = peer.api, random.Random(0)
    texts = (VOCABULARIES / "ggml-vocab-qwen2.gguf.inp").read_text().split("\n__ggml_vocab_test__\n")
    texts += ["".join(draw.choices(PIECES, k=draw.randint(1, 12))) for _ in range(400)]
    vocabulary = Vocabulary(Keys(file.name, values, "tokenizer."), values.get("general.name", ""))
    ours = tokenizers.Tokenizer.from_str(json.dumps(vocabulary.tokenizer()))
    how = api.llama_model_default_params()
    how.vocab_only = True
    model = api.llama_model_load_from_file(bytes(file), how)

    assert model

    def theirs(text):
        ids = (api.llama_token * (len(text) + 9))()
        return ids[
            : api.llama_tokenize(api.llama_model_get_vocab(model), text, len(text), ids, len(ids), True, True)
        ]

    found = [text for text in texts if ours.encode(text).ids != theirs(text.encode())]
    api.llama_model_free(model)
    return found


@pytest.mark.parametrize(
    "name",
    ["llama-spm", "phi-3", "llama-bpe", "qwen2", "deepseek-coder", "refact", "gpt-2", "mpt", "command-r"],
)
def test_a_published_vocabulary_gives_llama_cpps_ids(peer, name):
    file = VOCABULARIES / f"ggml-vocab-{name}.gguf"
    assert differing(peer, file, values_of(file)) == []


@pytest.fixture(scope="module")
def llama3(peer):
    """Its tokens span digits, cases and signs, so that another split gives other ids."""
    values = values_of(VOCABULARIES / "ggml-vocab-llama-bpe.gguf")
    return {key: value for key, value in values.items() if not key.startswith("GGUF.")}


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_as_llama_cpps_does(peer, llama3, name, tmp_path):
    values = {**llama3, "tokenizer.ggml.pre": name}
    assert differing(peer, write(tmp_path / "vocabulary.gguf", values, {}), values) == []
