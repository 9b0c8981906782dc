"""Text to tokens and back, by transformers' AutoTokenizer on the small files of a model's folder."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.embedding import Embedding
from flodl_modules.module_utils.model.ggml import GGUF

from ...process import log
from ...protocol import printable
from ..chat.template import ChatFormat
from .decoder import PARTIAL, TextDecoder

_DISCARDED = 100_000  # characters of a prompt that may give no token, such as spaces that a tokenizer strips
_TEKKEN_TOKENS = 131_072  # the size of Mistral's byte-level vocabulary
_BYTE_SPACE = "\u0120"  # how such a vocabulary spells a space
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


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
    import transformers  # it takes a second, which a wrong setting should not wait for

    # For some model types AutoTokenizer replaces the pre-tokenizer, where a GGUF file has named its own.
    is_gguf = _read_object(folder / "config.json").get("quantization_config") == {"quant_method": GGUF}
    try:
        loader: Any = transformers.PreTrainedTokenizerFast if is_gguf else transformers.AutoTokenizer
        load = functools.partial(
            loader.from_pretrained, folder, local_files_only=True, trust_remote_code=False
        )
        tokenizer = load()
        # Some of Mistral's repositories split words otherwise than in training. transformers mends that only
        # when asked, and then for any large vocabulary on a model of Mistral's types.
        if not is_gguf and tokenizer.vocab_size == _TEKKEN_TOKENS and _BYTE_SPACE in tokenizer.get_vocab():
            tokenizer = load(fix_mistral_regex=True)
        tokenizer("")  # the first call turns off the file's truncation and padding, which threads cannot
    except Exception as error:  # transformers raises many kinds, and names no file
        for path in sorted(folder.glob("*.json")):
            _read_object(path)
        raise _unreadable("tokenizer", folder, error) from None
    if not tokenizer.chat_template and (path := folder / "chat_template.json").exists():
        tokenizer.chat_template = _read_object(path).get("chat_template")
        if not isinstance(tokenizer.chat_template, str):
            raise _unreadable(path.name, folder, "it has no text under chat_template")
    return tokenizer


class TextCodec:
    """A model's tokenizer and chat template, with the checks that a prompt must pass."""

    def __init__(self, folder: Path, context: int) -> None:
        self.context = context
        self.config = _read_object(folder / "config.json")
        self.tokenizer = _load_tokenizer(folder)
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))
        added = self.tokenizer.added_tokens_decoder
        self.added_tokens: dict[str, int] = {one.content: token for token, one in added.items()}
        self.special: dict[str, int] = {one.content: token for token, one in added.items() if one.special}
        generation = folder / "generation_config.json"
        self.generation_config = _read_object(generation) if generation.exists() else {}
        ends = self.generation_config.get("eos_token_id")
        for config in (self.config, self.config.get("text_config") or {}):
            ends = config.get("eos_token_id") if ends is None else ends
        self._ends = frozenset(ends if isinstance(ends, list) else [ends])
        self._spellings: dict[int, bytes] = {}
        self._texts: dict[int, str] = {}
        self.chat_format = self._probe_template()
        self.embedding: Embedding | None = None
        self.dimensions = 0  # of an embedding model's vectors

    def embed_with(self, embedding: Embedding, width: int) -> None:
        """Make it an embedding model's, whose hidden states have this width."""
        from tokenizers import normalizers

        if any(self.tokenizer("a").get("token_type_ids", ())):
            cause = (
                "The model's tokenizer gives the tokens of one text several types, which is not supported."
            )
            raise refuse("unsupported-embedding", cause, "Choose another model.", permanent=True)
        if embedding.lowers_case:
            backend = self.tokenizer.backend_tokenizer
            steps = normalizers.Lowercase(), backend.normalizer
            backend.normalizer = normalizers.Sequence([one for one in steps if one is not None])
        width *= len(embedding.poolings)
        self.embedding, self.dimensions = embedding, min(width, embedding.max_dimensions or width)

    def _probe_template(self) -> ChatFormat:
        from transformers.utils.chat_parsing.response_templates import load_response_template
        from transformers.utils.chat_template_utils import _get_template_variables

        named = self.tokenizer.chat_template
        sources = list(named.values()) if isinstance(named, dict) else [named or ""]
        variables: frozenset[str] = frozenset()
        with contextlib.suppress(TemplateSyntaxError):  # a chat is refused for that, and plain text is served
            variables = variables.union(*map(_get_template_variables, sources))
        if response_template := getattr(self.tokenizer, "response_template", None):
            try:
                load_response_template(response_template)
            except ValueError as error:
                log.warning("Ignoring the model's response template: %s", printable(error, 300))
                response_template = None

        def render(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> str:
            return str(self._apply_template(messages, tokenize=False, tools=tools))

        return ChatFormat.probe(render, "".join(sources), variables, self.added_tokens, response_template)

    def stop_tokens(self, *, chat: bool) -> frozenset[int]:
        """Many chat models name the token that ends a turn only in their tokenizer's settings."""
        ends = self._ends | {self.tokenizer.eos_token_id} if chat else self._ends
        return frozenset(token for token in ends if token is not None)

    def special_tokens(self, texts: Iterable[str]) -> frozenset[int]:
        """The special tokens among these texts. No answer shows them, so no stop string finds them."""
        return frozenset(self.special[text] for text in texts if text in self.special)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        """`options` are those of transformers' apply_chat_template, and variables for the template."""
        self._check_length(self._apply_template(messages, tokenize=False, **options))
        # Not the ids of that text: a model may ask that special tokens in a message count as plain text.
        return self.checked(self._apply_template(messages, tokenize=True, **options))

    def _apply_template(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        try:
            self.tokenizer.get_chat_template(tools=options.get("tools"))
        except ValueError:
            raise _no_template("The model has no chat template.") from None
        try:
            return self.tokenizer.apply_chat_template(
                messages, **{"add_generation_prompt": True, **options}, return_dict=False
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

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """`special_tokens` are those that the tokenizer adds, such as one that begins every text."""
        self._check_length(text)
        return self.checked(self.tokenizer.encode(text, add_special_tokens=special_tokens))

    def spell(self, ids: Sequence[int]) -> str:
        """The text of some tokens, special ones included."""
        return str(self.tokenizer.decode(list(ids)))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be a part of a character."""
        if token not in self._spellings:
            before = self.tokenizer.encode("a", add_special_tokens=False)
            text = self.spell([*before, token]).removeprefix(self.spell(before))
            name = self.tokenizer.convert_ids_to_tokens(token)
            self._spellings[token] = (PARTIAL in text and _raw_bytes(name)) or text.encode()
        return self._spellings[token]

    def _check_length(self, text: str) -> None:
        """Refuse a text that is far too long, having tokenized only as much of its start as shows that."""
        if len(text) > self.context * self._longest_token + _DISCARDED:
            raise self._too_long(f"{len(text)} characters")
        # A cut changes the tokens next to it, and may leave a long one spelled out in bytes.
        size = too_many = self.context + 8 * self._longest_token
        while 2 * size <= len(text):
            count = len(self.tokenizer.encode(text[:size], add_special_tokens=False))
            if count >= too_many:
                raise self._too_long(f"{len(text)} characters")
            size = int(size * min(max(1.1 * too_many / (count + 1), 1.5), 8))

    def checked(self, ids: list[int]) -> list[int]:
        """The ids, if the model can take them as a prompt."""
        if len(ids) + (not self.embedding) > self.context:  # an answer needs room for a token
            raise self._too_long(f"{len(ids)} tokens")
        if not ids:
            raise refuse("bad-request", "The prompt is empty.", "Send some text.", permanent=True)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.config.get("vocab_size", 0):
                name = self.tokenizer.convert_ids_to_tokens(token) if 0 <= token < 2**32 else None
                cause = f"The model has no embedding for the prompt's token {printable(name or token)}."
                raise refuse("bad-request", cause, "Remove it from the prompt.", permanent=True)
        return ids

    def decoder(self, after: Sequence[int] = ()) -> TextDecoder:
        return TextDecoder(self.tokenizer, after, self._texts)

    def _too_long(self, size: str) -> Refusal:
        if self.embedding:
            cause = f"It has {size}, and the model takes {self.context} tokens, with those that it adds."
            return refuse("prompt-too-long", cause, "Split it. No input is cut short.", permanent=True)
        return refuse(
            "prompt-too-long",
            f"The prompt has {size}, and leaves no room in a context of {self.context} tokens.",
            "Shorten it, or raise the context in the cluster file.",
            permanent=True,
        )


def _raw_bytes(name: str) -> bytes | None:
    """The bytes that a token's name stands for: as SentencePiece names one, or in GPT-2's alphabet."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if byte := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(byte[1])
    alphabet = {char: byte for byte, char in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
    return bytes(alphabet[char] for char in name) if alphabet.keys() >= set(name) else None
