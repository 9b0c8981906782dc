"""The tokenizer that a GGUF header describes, as the files that AutoTokenizer reads.

It splits text as llama.cpp does. transformers' own conversion takes a pre-tokenizer that it does not know
for GPT-2's, and so gives other ids with no warning.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gguf import TokenType

from flodl_modules.module_utils.model.keys import show

from ..model import damaged
from .header import Keys, unsupported


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before leaves
    keeps_words: bool = False  # whether a piece that is a token is never built from merges
    adds_bos: bool = False  # where the header does not say


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SIGNS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"


def _by_words(digits: int) -> tuple[str, ...]:
    return (rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}|{_SIGNS}[\r\n]*|{_SPACES}",)


def _by_case(digits: int, ending: str = "") -> tuple[str, ...]:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}|{_SIGNS}[\r\n/]*|{_SPACES}",)


_KINDS = {
    "gpt-2 phi-2 mpt olmo exaone4": _Splitting((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": _Splitting((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": _Splitting(_by_words(3), keeps_words=True, adds_bos=True),
    "glm4": _Splitting(_by_words(3), keeps_words=True),
    "dbrx smaug-bpe": _Splitting(_by_words(3)),
    "qwen2 deepseek-r1-qwen megrez": _Splitting(_by_words(1)),
    "tekken pixtral": _Splitting(_by_case(1), keeps_words=True, adds_bos=True),
    "gpt-4o": _Splitting(_by_case(3, f"{_ENDINGS}?")),
    "deepseek-coder": _Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
    ),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}
# A header names one token that ends an answer. llama.cpp also ends at these.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<eos>", "<EOT>", "<|return|>", "<|call|>"),
)
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LONGEST_PIECE = 256  # characters; SentencePiece makes none over 16 by default


class Vocabulary:
    """`keys` has those under `tokenizer.`. `name` is the model's, by which llama.cpp knows Phi-3."""

    def __init__(self, keys: Keys, name: str) -> None:
        self._keys, self._strips = keys, "phi3" in name.lower().replace("phi-3", "phi3")
        self._kind = keys.get("ggml.model", str, "none")
        if self._kind not in ("gpt2", "llama"):
            none = self._kind in ("none", "no_vocab")
            what = "has no tokenizer" if none else f"has the tokenizer {show(self._kind)}, not gpt2 or llama"
            raise unsupported(keys.file, what)
        for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
            keys.require(f"ggml.{key}", False)
        keys.require("ggml.metaspace.prepend_scheme", "never")
        self.tokens = [token or f"[EMPTY_{at}]" for at, token in enumerate(keys.array("ggml.tokens", str))]
        self._ids = {token: at for at, token in enumerate(self.tokens)}
        if len(self._ids) != len(self.tokens):
            raise damaged(keys.file, "its vocabulary has a token twice")
        self._types = keys.array("ggml.token_type", int, length=len(self.tokens))
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._kind == "llama" else {}
        self._roles: dict[str, int] = {}
        for role in (*_NAMED.values(), "eot", "eom"):
            if 0 <= (at := keys.get(f"ggml.{role}_token_id", int, usual.get(role, -1))) < len(self.tokens):
                self._roles[role] = at

    def generation(self) -> dict[str, Any]:
        ends = [self._roles[role] for role in ("eos", "eot", "eom") if role in self._roles]
        ends += [self._ids[token] for token in _ENDS if token in self._ids]
        return {"bos_token_id": self._roles.get("bos"), "eos_token_id": list(dict.fromkeys(ends)) or None}

    def settings(self) -> dict[str, Any]:
        """tokenizer_config.json."""
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings |= {f"{a}_token": self.tokens[self._roles[b]] for a, b in _NAMED.items() if b in self._roles}
        default, tools = (self._keys.get(f"chat_template{end}", str, None) for end in ("", ".tool_use"))
        if default and tools:
            named = {"default": default, "tool_use": tools}
            settings["chat_template"] = [{"name": name, "template": text} for name, text in named.items()]
        elif default:
            settings["chat_template"] = default
        return settings | {"clean_up_tokenization_spaces": False}

    def tokenizer(self) -> dict[str, Any]:
        """tokenizer.json."""
        parts, adds_bos = self._sentencepiece() if self._kind == "llama" else self._byte_level()
        parts["model"] |= {"type": "BPE", "vocab": self._ids}
        return {
            "version": "1.0",
            "added_tokens": self._added(),
            "post_processor": self._ends(adds_bos),
            **parts,
        }

    def _byte_level(self) -> tuple[dict[str, Any], bool]:
        keys = self._keys
        name = keys.get("ggml.pre", str, "default")
        if name == "default":
            what = "does not name its pre-tokenizer, so its text would be split wrongly"
            raise unsupported(keys.file, what, "Use a file that llama.cpp converted after April 2024.")
        if name not in PRE_TOKENIZERS:
            raise unsupported(keys.file, f"has the pre-tokenizer {show(name)}, which is not handled")
        keys.require("ggml.add_space_prefix", False)
        kind, merges = PRE_TOKENIZERS[name], [one.split(" ") for one in keys.array("ggml.merges", str)]
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in kind.patterns
        ]
        parts = {
            "normalizer": {"type": "NFC"} if keys.get("ggml.normalizer.nfc", bool, False) else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTES]},
            "decoder": _BYTES,
            "model": {"merges": list(filter(self._can_merge, merges)), "ignore_merges": kind.keeps_words},
        }
        return parts, kind.adds_bos

    def _sentencepiece(self) -> tuple[dict[str, Any], bool]:
        """Any two neighbours that make a token merge, the one with the best score first."""
        scores = self._keys.array("ggml.scores", float, int, length=len(self.tokens))
        merges = [
            pair
            for token in sorted(self.tokens, key=lambda token: (-scores[self._ids[token]], -len(token)))
            for cut in range(min(len(token), _LONGEST_PIECE) - 1, 0, -1)
            if self._can_merge(pair := [token[:cut], token[cut:]])
        ]
        prefixed = self._keys.get("ggml.add_space_prefix", bool, True)
        normalizers = [{"type": "Prepend", "prepend": _SPACE}] * prefixed + [_replace(" ", _SPACE)]
        decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed
        unknown = self.tokens[self._roles["unknown"]] if "unknown" in self._roles else None
        parts = {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"merges": merges, "byte_fallback": True, "unk_token": unknown, "fuse_unk": True},
        }
        return parts, True

    def _can_merge(self, pair: Sequence[str]) -> bool:
        return len(pair) == 2 and pair[0] in self._ids and pair[1] in self._ids and "".join(pair) in self._ids

    def _added(self) -> list[dict[str, Any]]:
        """The tokens that are found whole in a text, before it is split."""
        special = {
            at for at, kind in enumerate(self._types) if kind in (TokenType.CONTROL, TokenType.UNKNOWN)
        }
        special.update(self.generation()["eos_token_id"] or ())
        plain = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        unstripped = ("<unk>", "<s>", "<|endoftext|>")
        return [
            {"id": at, "content": token, "special": at in special, **plain}
            | {"rstrip": self._strips and token not in unstripped}
            for at, token in enumerate(self.tokens)
            if at in special or self._types[at] == TokenType.USER_DEFINED
        ]

    def _ends(self, adds_bos: bool) -> dict[str, Any]:
        """What is added before and after a text."""
        added = {
            role: {"id": role, "ids": [self._roles[role]], "tokens": [self.tokens[self._roles[role]]]}
            for role, usual in (("bos", adds_bos), ("eos", False))
            if self._keys.get(f"ggml.add_{role}_token", bool, usual) and role in self._roles
        }

        def around(text: str) -> list[dict[str, Any]]:
            return [
                {"Sequence" if name == text else "SpecialToken": {"id": name, "type_id": 0}}
                for name in ("bos", text, "eos")
                if name == text or name in added
            ]

        pair = around("A") + around("B")
        return {"type": "TemplateProcessing", "single": around("A"), "pair": pair, "special_tokens": added}


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
