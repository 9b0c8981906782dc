"""The model's next turn in a chat: its prompt, its grammar, and the reading of its answer."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .chat.parsers import Delta, Harmony, JsonCalls, Parser, Plain, Thinking
from .chat.response_template import TemplateParser, template_for_calls
from .chat.syntax import CHANNELS, HERMES
from .chat.template import Json
from .completion import Completion, SamplingParams, choices
from .text.codec import TextCodec
from .text.decoder import StopStrings
from .text.grammar import Grammar
from .text.turn_grammar import TurnGrammar

THINKING_SWITCHES = ("enable_thinking", "thinking")  # as templates name it
_TAIL = 32  # tokens at a prompt's end, which show whether reasoning has begun


@dataclass(frozen=True)
class Chat:
    """A conversation as transformers takes it, and what the answer must be like."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    # The schemas that calls must fit, by function. None leaves the model free.
    enforced: Mapping[str, Any] | None = None
    must_call: bool = False
    several_calls: bool = True
    schema: Any = None  # of the content, if that must be JSON
    ending: Literal["new_turn", "continued", "none"] = "new_turn"
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    skips_reasoning: bool = False


class Turn:
    """Renders a chat into `prompt`, and makes the answers to it, each with a parser for its syntax."""

    def __init__(self, codec: TextCodec, chat: Chat) -> None:
        self._codec, self._chat = codec, chat
        self._continues = chat.ending == "continued"
        self._constrained = chat.enforced is not None or chat.schema is not None
        self._format = found = codec.chat_format
        # A response template says how to read an answer, and not how a grammar should spell one.
        self._own_template = None if self._constrained else found.response_template
        unknown = not found.syntax and not (self._own_template and found.tools)
        if chat.tools and (unknown or (found.syntax and found.syntax.is_bare and chat.schema is not None)):
            self._format, self._own_template = found.with_prompted_tools(), None
        self._syntax = self._format.syntax or HERMES
        messages, tools = self._format.adapt(chat.messages, chat.tools)
        self.prompt = codec.encode_chat(
            messages,
            tools=tools,
            add_generation_prompt=chat.ending == "new_turn",
            continue_final_message=self._continues,
            **chat.variables,
        )
        self._reasoning, self._inside = found.reasoning, False
        self._settle_reasoning()

    def _settle_reasoning(self) -> None:
        """Find whether the prompt has begun the reasoning or ended it, and end it if none is wanted."""
        if not (markers := self._reasoning) or markers is CHANNELS:
            return
        if self._continues:
            begun = self._chat.messages[-1]["content"]
            self._inside = begun.rfind(markers.opening) > begun.rfind(markers.closing)
            self._reasoning = markers if self._inside else None
            return
        tail = self._codec.spell(self.prompt[-_TAIL:]).rstrip()
        self._inside = tail.endswith(markers.opening)
        if tail.endswith(markers.closing):
            self._reasoning = None
        elif self._chat.skips_reasoning and self._format.variables.isdisjoint(THINKING_SWITCHES):
            nothing = ("" if self._inside else f"{markers.opening}\n") + f"\n{markers.closing}\n\n"
            self.prompt = self._codec.checked(self.prompt + self._codec.encode(nothing, special_tokens=False))
            self._reasoning, self._inside = None, False

    def grammar(self) -> Grammar | None:
        if not self._constrained:
            return None
        chat, grammar = self._chat, TurnGrammar(self._codec.added_tokens)
        reasoning = None if self._continues and not self._inside else self._reasoning
        header = reasoning.answer if reasoning else ""
        if chat.tools:
            free = {tool["function"]["name"]: {"type": "object"} for tool in chat.tools}
            grammar.allow_calls(self._syntax, chat.enforced or free, several=chat.several_calls)
        if chat.schema is not None and not chat.must_call:
            grammar.allow_json(chat.schema, header)
        elif not chat.must_call:
            grammar.allow_text(self._syntax, header)
        return Grammar(self._codec, grammar.lark(reasoning, inside=self._inside))

    def parser(self) -> Parser:
        chat, syntax = self._chat, self._syntax
        if self._own_template:
            prompt = self._codec.spell(self.prompt)
            return TemplateParser(self._own_template, prompt, chat.tools, continues=self._continues)
        if self._reasoning is CHANNELS:
            return Harmony(has_tools=bool(chat.tools), continues=self._continues)
        rest: Parser = Plain()
        if chat.tools and syntax.own_field and not self._constrained:
            rest = TemplateParser(
                template_for_calls(syntax.own_field), "", chat.tools, continues=self._continues
            )
        elif chat.tools:
            names = {tool["function"]["name"] for tool in chat.tools}
            rest = JsonCalls(syntax, names, only_first=chat.schema is not None)
        return Thinking(self._reasoning, rest, inside=self._inside) if self._reasoning else rest

    def answers(self, sampling: SamplingParams, n: int) -> list[TurnAnswer]:
        codec, markers = self._codec, self._markers()
        # Stop strings are for the content alone, so that none cuts a call or a thought short.
        ends = [stop for stop in sampling.stop if stop in codec.special]
        ends += ["<|call|>"] if self._reasoning is CHANNELS else []
        inner = replace(sampling, stop=ends, grammar=self.grammar())
        return [
            TurnAnswer(completion, self.parser(), markers, sampling.stop, several=self._chat.several_calls)
            for completion in choices(codec, self.prompt, inner, n, chat=True)
        ]

    def _markers(self) -> dict[int, str]:
        """The special tokens that the parser must see. A completion's text has none."""
        special = self._codec.special
        if self._own_template:
            return {token: text for text, token in special.items()}
        used = [one for one in (self._reasoning, self._syntax if self._chat.tools else None) if one]
        spelled = json.dumps([vars(one) for one in used], ensure_ascii=False).replace("\\", "")
        return {token: text for text, token in special.items() if text in spelled} if used else {}


class TurnAnswer:
    """One completion of a turn, read as reasoning, content and calls."""

    def __init__(
        self,
        completion: Completion,
        parser: Parser,
        markers: Mapping[int, str],
        stops: Iterable[str],
        *,
        several: bool,
    ) -> None:
        self.completion = completion
        self.calls = self.reasoning_tokens = 0
        self._parser, self._markers, self._several = parser, markers, several
        self._stops = StopStrings(stops)

    @property
    def finish_reason(self) -> str | None:
        reason = self.completion.finish_reason
        return "tool_calls" if reason == "stop" and self.calls else reason

    def read(self, piece: str) -> list[Delta]:
        """What the newest piece adds. A stop string or an unwanted call ends the completion."""
        completion = self.completion
        if (token := completion.token_ids[-1]) not in completion.job.stop_tokens:
            piece += self._markers.get(token, "")
        deltas = self._parser.push(piece)
        if completion.finish_reason:
            deltas = itertools.chain(deltas, self._parser.finish(cut=completion.finish_reason == "length"))
        found = [delta for delta in self._limited(deltas) if delta.text]
        if any(delta.kind == "reasoning" for delta in found):
            self.reasoning_tokens = len(completion.token_ids)
        return found

    def _limited(self, deltas: Iterable[Delta]) -> Iterator[Delta]:
        for kind, text in deltas:
            if kind == "call":
                if self.calls and not self._several:
                    self.completion.finish_reason = "stop"
                    break
                self.calls += 1
                yield Delta("content", self._stops.push("", last=True))
            may_stop = kind == "content" and self.completion.may_stop
            yield Delta(kind, self._stops.push(text) if may_stop else text)
            if self._stops.found:
                self.completion.finish_reason = "stop"
                break
        if self.completion.finish_reason:
            yield Delta("content", self._stops.push("", last=True))
