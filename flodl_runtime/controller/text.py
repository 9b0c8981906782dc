"""Text to tokens and back, from the small files of a model's folder."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from flodl_modules.module_utils.findings import Refusal, refuse

from ..protocol import printable
from .chat import ChatTemplate

MAX_MESSAGES = 10_000
_PARTIAL = "\N{REPLACEMENT CHARACTER}"


def _unreadable(path: Path, why: object) -> Refusal:
    cause = f"The model's {path.name} in {path.parent} cannot be read: {printable(why, 200)}."
    return refuse(
        "model-file-unreadable", cause, "Replace the file, then run `fdl-deploy up`.", permanent=True
    )


def _read_object(path: Path, *, needed: bool = False) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes()) if needed or path.exists() else {}
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from None
    if not isinstance(value, dict):
        raise _unreadable(path, "it is not a JSON object")
    return value


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    texts = {
        key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()
    }
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def _template_source(folder: Path, settings: Mapping[str, Any]) -> str | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        return path.read_text(encoding="utf-8-sig", errors="replace")
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = next((one.get("template") for one in source if one.get("name") == "default"), None)
    return source if isinstance(source, str) else None


class Codec:
    def __init__(self, folder: Path, context: int) -> None:
        self.context = context
        try:
            self._tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8-sig"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise _unreadable(folder / "tokenizer.json", error) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        added = self._tokenizer.get_added_tokens_decoder()
        self._special: dict[str, int] = {one.content: token for token, one in added.items() if one.special}
        self.config = _read_object(folder / "config.json", needed=True)
        settings = _read_object(folder / "tokenizer_config.json")
        special = _special_tokens(settings)
        if "added_tokens_decoder" not in settings:  # the older layout, where this file wins
            special.update(_special_tokens(_read_object(folder / "special_tokens_map.json")))
        ends = _read_object(folder / "generation_config.json").get("eos_token_id")
        ends = self.config.get("eos_token_id") if ends is None else ends
        self._ends = frozenset(ends if isinstance(ends, list) else [ends])
        self._turn_end = self._tokenizer.token_to_id(special.get("eos_token", ""))
        source = _template_source(folder, settings)
        self._template, self._no_template = None, "The model has no chat template."
        try:
            self._template = ChatTemplate(source, special) if source else None
        except TemplateError as error:
            self._no_template = f"The model's chat template does not compile: {printable(error)}"

    def stop_tokens(self, *, chat: bool) -> frozenset[int]:
        """Many chat models name the token that ends a turn only in their tokenizer's settings."""
        ends = self._ends | {self._turn_end} if chat else self._ends
        return frozenset(token for token in ends if token is not None)

    def special_tokens(self, texts: Iterable[str]) -> frozenset[int]:
        """The tokens spelled so that never show in an answer's text, where no stop string could find them."""
        return frozenset(self._special[text] for text in texts if text in self._special)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        if self._template is None:
            fix = "Send plain text, with --raw or to /v1/completions."
            raise refuse("no-chat-template", self._no_template, fix, permanent=True)
        return self.encode(self._template.render(messages), add_special_tokens=False)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self.context * self._longest_token:
            raise self._too_long(f"{len(text)} characters")
        # Only the batch calls let other threads, and so the heartbeats, run.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
            0
        ].ids
        return self.checked(ids)

    def checked(self, ids: list[int]) -> list[int]:
        """The ids, if the model can take them as a prompt."""
        if len(ids) >= self.context:
            raise self._too_long(f"{len(ids)} tokens")
        if not ids:
            raise refuse("bad-request", "The prompt is empty.", "Send some text.", permanent=True)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.config.get("vocab_size", 0):
                name = self._tokenizer.id_to_token(token) if 0 <= token < 2**32 else None
                cause = f"The model has no embedding for the prompt's token {printable(name or token)}."
                raise refuse("bad-request", cause, "Remove it from the prompt.", permanent=True)
        return ids

    def decoder(self, after: Sequence[int] = ()) -> Decoder:
        return Decoder(self._tokenizer, after)

    def _too_long(self, size: str) -> Refusal:
        return refuse(
            "prompt-too-long",
            f"The prompt has {size}, and leaves no room in a context of {self.context} tokens.",
            "Shorten it, or raise the context in the cluster file.",
            permanent=True,
        )


class Decoder:
    """Text for one token at a time, holding back the bytes of an unfinished character.

    A token's text depends on what precedes it (a leading space is dropped at the start), so each is
    decoded together with the tokens of the piece before.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        tails = (list(after[-count:]) for count in range(1, 9))
        self._shown = next((tail for tail in tails if self._is_whole(self._decode(tail))), [])
        self._held: list[int] = []

    def push(self, token: int, *, last: bool = False) -> str:
        self._held.append(token)
        before, text = self._decode(self._shown), self._decode(self._shown + self._held)
        # Byte fallback blanks a whole run of bytes, shown ones too, if any part of it is invalid.
        piece = text[len(before) :] if text.startswith(before) else self._decode(self._held)
        if not last and (not piece or piece.endswith(_PARTIAL)):
            return ""
        self._shown, self._held = self._held, []
        return piece

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    @staticmethod
    def _is_whole(text: str) -> bool:
        return bool(text) and _PARTIAL not in text
