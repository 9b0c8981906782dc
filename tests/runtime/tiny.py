"""Tiny random checkpoints, saved by transformers, with a tokenizer that can spell any text."""

import json
from pathlib import Path

SPECIAL = ["<|pad|>", "<|start|>", "<|end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
DEFAULTS = {
    "vocab_size": 256 + len(SPECIAL),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_tiny_model(folder, family="llama", *, max_shard_size=None, seed=0, **config_overrides) -> Path:
    """The same arguments give the same weights. Overrides reach config.json as they are spelled."""
    import torch
    import transformers

    folder = Path(folder)
    values = {**DEFAULTS, **({"head_dim": 32} if family == "qwen3" else {}), **config_overrides}
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(values)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # transformers starts biases at 0, norms at 1 and attention flat, which would hide mistakes.
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.dim() >= 2:
                weight.copy_(noise * 1.5 / weight.shape[-1] ** 0.5)
            else:
                weight.copy_(noise * 0.2 + ("norm" in name))
    transformers.utils.logging.disable_progress_bar()
    model.save_pretrained(folder, **({"max_shard_size": max_shard_size} if max_shard_size else {}))
    saved = json.loads((folder / "config.json").read_text())
    if {"rope_scaling", "rope_theta"} & set(config_overrides):
        del saved["rope_parameters"]
    (folder / "config.json").write_text(json.dumps({**saved, **config_overrides}, indent=1))
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    """One token per byte, so most characters outside ASCII span several tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    names = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=True)),
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
