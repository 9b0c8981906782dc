"""Tiny embedding models as sentence-transformers saves them, and their vectors from stages in-process."""

import asyncio
import collections
import json
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import torch
import transformers

from flodl_runtime.protocol import Step, decode, encode
from flodl_runtime.serving.openai.embeddings import EmbeddingsReply, EmbeddingsRequest
from flodl_runtime.serving.scheduling.batcher import Limits
from flodl_runtime.serving.scheduling.embedding import EmbeddingBatcher
from flodl_runtime.serving.text.codec import TextCodec
from flodl_runtime.stage.caches import BlockTables, passes
from flodl_runtime.stage.pooling import pooled

from .generic import opened, stages_of
from .tiny import write_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat.", "The Quick brown fox jumps over the lazy dog. " * 3, "x", " Zürich, [sic] "]
_SIZES = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 200}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_TOKENS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
TYPES = {
    **{
        kind: {}
        for kind in ("bert", "camembert", "distilbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta")
    },
    "albert": {"embedding_size": 16},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16},
    "modernbert": {"local_attention": 16, **_TOKENS},
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _GROUPED),
    "gemma3_text": {**_GROUPED, "sliding_window": 16, "use_bidirectional_attention": True},
}


def minilm():
    patterns = ["*.json", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(MINILM, allow_patterns=patterns))


def write_modules(
    folder, modules=("Transformer", "Pooling", "Normalize"), pooling=(), transformer=(), **settings
):
    listed = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{name}" * bool(at),
            "type": f"sentence_transformers.models.{name}",
        }
        for at, name in enumerate(modules)
    ]
    files = {
        "modules.json": listed,
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **dict(pooling)},
        "sentence_bert_config.json": dict(transformer),
        "config_sentence_transformers.json": settings,
    }
    (folder / "1_Pooling").mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    return folder


def make_embedder(folder, kind, config=(), **modules):
    """Its tokenizer has a token for each byte, and puts special ones around a text."""
    from tokenizers import Tokenizer, processors

    torch.manual_seed(0)
    values = {**_SIZES, **TYPES.get(kind, {}), **dict(config)}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **values))
    with torch.no_grad():  # transformers starts many weights at values that would hide mistakes
        for weight in model.parameters():
            weight += torch.randn(weight.shape) * (weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.1)
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    around = [("<|start|>", 1), ("<|end|>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A <|end|>", special_tokens=around)
    tokenizer.save(str(folder / "tokenizer.json"))
    return write_modules(folder, **modules)


class Embedder:
    """The API's own code and the batcher, on a stage between each two of the model's cuts."""

    def __init__(self, folder, precision="f32"):
        source = opened(folder)
        self.arch = arch = source.model.architecture
        self.stages = stages_of(source, [0, *arch.cuts], precision)
        self.codec = TextCodec(folder, arch.max_positions)
        self.codec.config["vocab_size"] = arch.vocab
        self.codec.embed_with(arch.embedding, arch.width)
        self._passes = passes(self.stages, "device", arch.max_positions, 1)

    @torch.inference_mode()
    def run(self, step):
        step = Step.from_json(decode(encode("step", step=step.to_json(first=True, last=True)))["step"])
        x, spans = (
            self.stages[0].embed(step.tokens),
            list(map(BlockTables(self.codec.context).span, step.runs)),
        )
        for one in self._passes:
            x = one(x, spans, [run.slot for run in step.runs])
        return pooled(self.arch, step, x)

    async def embed(self, request):
        width = self.arch.width * len(self.arch.embedding.poolings)
        batcher = EmbeddingBatcher(
            Limits(1, 1, 1, self.arch.chunk), collections.deque([request]), width, None
        )
        while step := batcher.next_step(0):
            batcher.take(self.run(step))

    def vectors(self, texts, **params):
        async def body():
            reply = EmbeddingsReply(EmbeddingsRequest(input=texts, **params), self.codec, "test")
            [response] = [one async for one in reply.events(self, SimpleNamespace(read=lambda count: None))]
            return b"".join([piece async for piece in response.body_iterator])

        return np.array([one["embedding"] for one in json.loads(asyncio.run(body()))["data"]])


@torch.no_grad()
def mean_vectors(folder, texts):
    """By transformers alone: each text's mean state, normalised."""
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    means = [model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0].mean(0) for text in texts]
    return torch.nn.functional.normalize(torch.stack(means)).numpy()
