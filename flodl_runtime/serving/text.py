"""Text to tokens and back, by transformers' AutoTokenizer on the small files of a model's folder."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from flodl_modules.module_utils.base.findings import Refusal, refuse

from ..protocol import printable

_DISCARDED = 100_000  # characters of a prompt that may give no token, such as spaces that a tokenizer strips
_PARTIAL = "\N{REPLACEMENT CHARACTER}"


def _no_template(cause: str) -> Refusal:
    fix = "Send plain text, with --raw or to /v1/completions."
    return refuse("no-chat-template", cause, fix, permanent=True)


def _unreadable(name: str, folder: Path, why: object) -> Refusal:
    cause = f"The model's {name} in {folder} cannot be read: {printable(why, 200)}."
    return refuse(
        "model-file-unreadable", cause, "Replace the file, then run `fdl-deploy up`.", permanent=True
    )


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise _unreadable(path.name, path.parent, error) from None
    if not isinstance(value, dict):
        raise _unreadable(path.name, path.parent, "it is not a JSON object")
    return value


def _load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer  # it takes a second, which a wrong setting should not wait for

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        tokenizer("")  # the first call turns off the file's truncation and padding, which threads cannot
    except Exception as error:  # transformers raises many kinds, and names no file
        for path in sorted(folder.glob("*.json")):
            _read_object(path)
        raise _unreadable("tokenizer", folder, error) from None
    return tokenizer


class TextCodec:
    """A model's tokenizer and chat template, with the checks that a prompt must pass."""

    def __init__(self, folder: Path, context: int) -> None:
        self.context = context
        self.config = _read_object(folder / "config.json")
        self._tokenizer = _load_tokenizer(folder)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        added = self._tokenizer.added_tokens_decoder
        self._special: dict[str, int] = {one.content: token for token, one in added.items() if one.special}
        generation = folder / "generation_config.json"
        ends = _read_object(generation).get("eos_token_id") if generation.exists() else None
        ends = self.config.get("eos_token_id") if ends is None else ends
        self._ends = frozenset(ends if isinstance(ends, list) else [ends])

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    def stop_tokens(self, *, chat: bool) -> frozenset[int]:
        """Many chat models name the token that ends a turn only in their tokenizer's settings."""
        ends = self._ends | {self._tokenizer.eos_token_id} if chat else self._ends
        return frozenset(token for token in ends if token is not None)

    def special_tokens(self, texts: Iterable[str]) -> frozenset[int]:
        """The tokens spelled so that never show in an answer's text, where no stop string could find them."""
        return frozenset(self._special[text] for text in texts if text in self._special)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        self._check_length(self._apply_template(messages, tokenize=False))
        # Not the ids of that text: a model may ask that special tokens in a message count as plain text.
        return self.checked(self._apply_template(messages, tokenize=True))

    def _apply_template(self, messages: Sequence[Mapping[str, str]], *, tokenize: bool) -> Any:
        try:
            self._tokenizer.get_chat_template()
        except ValueError:
            raise _no_template("The model has no chat template.") from None
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=tokenize, return_dict=False
            )
        except TemplateSyntaxError as error:
            raise _no_template(f"The model's chat template does not compile: {printable(error)}") from None
        except Exception as error:  # a template is the model's code, and may raise anything
            raise refuse(
                "chat-template-failed",
                f"The model's chat template refused these messages: {printable(error, 300)}",
                "Change the messages to suit it, or send plain text, with --raw or to /v1/completions.",
                permanent=True,
            ) from None

    def encode(self, text: str) -> list[int]:
        self._check_length(text)
        return self.checked(self._tokenizer.encode(text))

    def _check_length(self, text: str) -> None:
        """Refuse a text that is far too long, having tokenized only as much of its start as shows that."""
        if len(text) > self.context * self._longest_token + _DISCARDED:
            raise self._too_long(f"{len(text)} characters")
        # A cut changes the tokens next to it, and may leave a long one spelled out in bytes.
        size = too_many = self.context + 8 * self._longest_token
        while 2 * size <= len(text):
            count = len(self._tokenizer.encode(text[:size], add_special_tokens=False))
            if count >= too_many:
                raise self._too_long(f"{len(text)} characters")
            size = int(size * min(max(1.1 * too_many / (count + 1), 1.5), 8))

    def checked(self, ids: list[int]) -> list[int]:
        """The ids, if the model can take them as a prompt."""
        if len(ids) >= self.context:
            raise self._too_long(f"{len(ids)} tokens")
        if not ids:
            raise refuse("bad-request", "The prompt is empty.", "Send some text.", permanent=True)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.config.get("vocab_size", 0):
                name = self._tokenizer.convert_ids_to_tokens(token) if 0 <= token < 2**32 else None
                cause = f"The model has no embedding for the prompt's token {printable(name or token)}."
                raise refuse("bad-request", cause, "Remove it from the prompt.", permanent=True)
        return ids

    def decoder(self, after: Sequence[int] = ()) -> TextDecoder:
        return TextDecoder(self._tokenizer, after)

    def _too_long(self, size: str) -> Refusal:
        return refuse(
            "prompt-too-long",
            f"The prompt has {size}, and leaves no room in a context of {self.context} tokens.",
            "Shorten it, or raise the context in the cluster file.",
            permanent=True,
        )


@functools.lru_cache(maxsize=8192)
def _repeated(tokenizer: Any, token: int, times: int) -> str:
    return str(tokenizer.decode([token] * times, skip_special_tokens=True))


class TextDecoder:
    """Text for one token at a time, holding back the bytes of an unfinished character.

    A token's text depends on what precedes it (a leading space is dropped at the start), so each is
    decoded together with the tokens of the piece before.
    """

    def __init__(self, tokenizer: Any, after: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        tails = (list(after[-count:]) for count in range(1, 9))
        self._shown = next((tail for tail in tails if self._is_whole(self._decode(tail))), [])
        self._held: list[int] = []

    def push(self, token: int, *, last: bool = False) -> str:
        self._held.append(token)
        shown, tokenizer = self._shown, self._tokenizer
        before = _repeated(tokenizer, shown[0], 1) if len(shown) == 1 else self._decode(shown)
        text = self._decode(shown + self._held)
        # Byte fallback blanks a whole run of bytes, shown ones too, if any part of it is invalid.
        piece = text[len(before) :] if text.startswith(before) else self._decode(self._held)
        if not last and (not piece or piece.endswith(_PARTIAL)):
            if not _repeated(tokenizer, token, 2):  # it never shows, so a run of them must not pile up
                self._held.pop()
            return ""
        self._shown, self._held = self._held, []
        return piece

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    @staticmethod
    def _is_whole(text: str) -> bool:
        return bool(text) and _PARTIAL not in text
