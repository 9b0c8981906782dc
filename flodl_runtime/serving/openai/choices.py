"""One choice of a chat completion or of a text completion: its chunks, and the whole of it."""

from __future__ import annotations

import codecs
import secrets
from collections.abc import Iterable, Iterator

from ..chat.parsers import Delta
from ..completion import Completion
from ..scheduling.jobs import Logprob
from ..text.codec import TextCodec
from ..turn import TurnAnswer
from ..wire import Event

_NEVER = -9999.0  # JSON has no infinity


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def _token_text(spelling: bytes) -> str:
    """A part of a character is written as OpenAI does, so that two such tokens differ."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChatChoice:
    def __init__(self, answer: TurnAnswer, codec: TextCodec) -> None:
        self.completion = answer.completion
        self.answer, self._codec = answer, codec
        self._has_logprobs = self.completion.job.top_logprobs is not None
        self._calls = 0

    def chunks(self, piece: str) -> Iterator[Event]:
        """Those of the newest token. Its logprob is in the first after the role's."""
        completion = self.completion
        if len(completion.token_ids) == 1:
            yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        deltas = [self._delta(delta) for delta in self.answer.read(piece)]
        logprobs = self._logprobs(completion.logprobs[-1:])
        if logprobs and logprobs["content"] and not deltas:
            deltas = [{"content": ""}]
        for number, delta in enumerate(deltas):
            yield {"delta": delta, "logprobs": None if number else logprobs, "finish_reason": None}
        if completion.finish_reason:
            yield {"delta": {}, "logprobs": None, "finish_reason": self.answer.finish_reason}

    def _delta(self, delta: Delta) -> Event:
        if delta.kind == "content":
            return {"content": delta.text}
        if delta.kind == "reasoning":  # clients read one name or the other
            return {"reasoning": delta.text, "reasoning_content": delta.text}
        if delta.kind == "arguments":
            return {"tool_calls": [{"index": self._calls - 1, "function": {"arguments": delta.text}}]}
        self._calls += 1
        call = {"id": new_call_id(), "type": "function", "function": {"name": delta.text, "arguments": ""}}
        return {"tool_calls": [{"index": self._calls - 1, **call}]}

    def whole(self, chunks: list[Event]) -> Event:
        deltas, calls = [chunk["delta"] for chunk in chunks], list[Event]()
        for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
            if "id" in call:
                calls.append({key: value for key, value in call.items() if key != "index"})
            calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        content, reasoning = (
            "".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning")
        )
        message = {
            "role": "assistant",
            "content": content if content or not calls else None,
            "refusal": None,
            **({"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}),
            **({"tool_calls": calls} if calls else {}),
        }
        entries = [entry for chunk in chunks if chunk["logprobs"] for entry in chunk["logprobs"]["content"]]
        logprobs = {"content": entries, "refusal": None} if self._has_logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self.answer.finish_reason}

    def _logprobs(self, entries: Iterable[Logprob]) -> Event | None:
        """The token that ends the answer is no part of it."""
        if not self._has_logprobs:
            return None
        content = [
            {**self._scored(token, logprob), "top_logprobs": [self._scored(*one) for one in top]}
            for token, logprob, top in entries
            if token not in self.completion.job.stop_tokens
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token: int, logprob: float | None) -> Event:
        spelling = self._codec.token_bytes(token)
        return {
            "token": _token_text(spelling),
            "logprob": max(logprob or 0.0, _NEVER),
            "bytes": list(spelling),
        }


class TextChoice:
    def __init__(self, completion: Completion, codec: TextCodec, echo: str | None) -> None:
        self.completion, self._codec = completion, codec
        self.echo = echo  # the prompt's text, until it has been sent
        self._has_logprobs = completion.job.top_logprobs is not None
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def echoed(self) -> Event:
        """The chunk with the prompt, once the first piece has come. A long prompt's logprobs take a while."""
        text, self.echo = self.echo or "", None
        logprobs = self._logprobs(self.completion.prompt_logprobs, text)
        self._offset = len(text)
        return {"text": text, "logprobs": logprobs, "finish_reason": None}

    def chunks(self, piece: str) -> Iterator[Event]:
        completion = self.completion
        if piece or completion.logprobs:
            yield {"text": piece, "logprobs": self._logprobs(completion.logprobs[-1:]), "finish_reason": None}
        if completion.finish_reason:
            yield {"text": "", "logprobs": None, "finish_reason": completion.finish_reason}

    def whole(self, chunks: list[Event]) -> Event:
        if logprobs := self._logprobs([]):
            for chunk in chunks:
                for key, values in (chunk["logprobs"] or {}).items():
                    logprobs[key] += values
        text = "".join(chunk["text"] for chunk in chunks)
        return {"text": text, "logprobs": logprobs, "finish_reason": self.completion.finish_reason}

    def _logprobs(self, entries: Iterable[Logprob], prompt: str | None = None) -> Event | None:
        if not self._has_logprobs:
            return None
        columns: Event = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in entries:
            spelling = self._codec.token_bytes(token)
            columns["tokens"].append(_token_text(spelling))
            columns["token_logprobs"].append(logprob and max(logprob, _NEVER))
            columns["top_logprobs"].append(None if logprob is None else self._top([*top, (token, logprob)]))
            columns["text_offset"].append(self._offset)
            self._advance(self._characters.decode(spelling), prompt)
        return columns

    def _top(self, scored: Iterable[tuple[int, float]]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in scored:  # of two tokens with one spelling, the likelier is first
            top.setdefault(_token_text(self._codec.token_bytes(token)), max(logprob, _NEVER))
        return top

    def _advance(self, text: str, prompt: str | None) -> None:
        """A prompt lacks the token or space that its tokenizer adds, and an answer its special tokens."""
        if prompt is None:
            self._offset += 0 if text in self._codec.special else len(text)
        else:
            found = (one for one in (text, text.removeprefix(" ")) if prompt.startswith(one, self._offset))
            self._offset += len(next(found, ""))
