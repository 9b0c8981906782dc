"""What a model's chat template can render, found by trying it, and chats rewritten to suit it.

The model's name would not tell: fine-tunes change templates, and many drop calls or results with no error.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flodl_modules.module_utils.base.findings import Refusal

from .syntax import CALL_SYNTAXES, CHANNELS, HARMONY, HERMES, REASONINGS, CallSyntax, Reasoning

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json] | None], str]

_ASKED = {"role": "user", "content": "Question"}
_ANSWERED = {"role": "assistant", "content": "Answer"}
_RULES = {"role": "system", "content": "Rules"}
_PARAMETERS = {"type": "object", "properties": {"argument": {"type": "string", "description": "Text"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "Purpose", "parameters": _PARAMETERS}}
]


@dataclass(frozen=True)
class CallSupport:
    """What a template can render of earlier tool calls."""

    calls: bool = False
    parallel_calls: bool = False
    arguments_as_text: bool = False
    results: bool = False


@dataclass(frozen=True)
class ChatFormat:
    """What a model's chat template renders, and how the model writes calls and reasoning."""

    variables: frozenset[str]  # that the template reads
    syntax: CallSyntax | None  # None if it has none, or one that we do not know
    reasoning: Reasoning | None
    response_template: Json | None
    system: bool
    later_system: bool  # whether it renders a system message that is not the first
    tools: bool
    with_tools: CallSupport
    without_tools: CallSupport  # a model may have a template for each

    @classmethod
    def probe(
        cls,
        render: Render,
        source: str,
        variables: frozenset[str],
        added_tokens: Collection[str],
        response_template: Json | None,
    ) -> ChatFormat:
        def tried(messages: list[Json], tools: list[Json] | None) -> str:
            try:
                return render(messages, tools)
            except Refusal:
                return ""

        offered = tried([_ASKED], _TOOLS)
        with_tools, without_tools = _history(tried, _TOOLS), _history(tried, None)
        sample = "".join((offered + tried(_exchange(1, with_tools.arguments_as_text), _TOOLS)).split())
        syntax = next((syntax for sign, syntax in CALL_SYNTAXES.items() if sign in sample), None)
        marked = (one for one in REASONINGS if one.closing in source or one.closing in added_tokens)
        if "Purpose" not in offered and not with_tools.calls:
            with_tools = without_tools = CallSupport()  # it may print any role, and know none for results
        return cls(
            variables=variables,
            syntax=syntax,
            reasoning=CHANNELS if syntax is HARMONY else next(marked, None),
            response_template=response_template,
            system="Rules" in tried([_RULES, _ASKED], None),
            later_system=tried([_RULES, _RULES, _ASKED, _ANSWERED, _RULES, _ASKED], None).count("Rules") >= 3,
            tools="Purpose" in offered,
            with_tools=with_tools,
            without_tools=without_tools,
        )

    def with_prompted_tools(self) -> ChatFormat:
        """The same model, told of its tools in the system message, and to call them as Hermes does."""
        return replace(
            self, syntax=HERMES, tools=False, with_tools=CallSupport(), without_tools=CallSupport()
        )

    def adapt(self, messages: Sequence[Json], tools: Sequence[Json]) -> tuple[list[Json], list[Json] | None]:
        """The messages and tools to render. What the template would drop goes into the messages' text."""
        passed = list(tools) if tools and self.tools else None
        history, syntax = self.with_tools if passed else self.without_tools, self.syntax or HERMES
        adapted = list(_identified(messages, syntax))
        if not self.later_system:
            adapted = list(_without_later_system(adapted, keeps_first=self.system))
        if not history.calls:
            adapted = [_calls_as_content(message, syntax) for message in adapted]
        elif not history.parallel_calls:
            adapted = list(_one_call_each(adapted))
        if history.arguments_as_text:
            adapted = list(map(_arguments_as_text, adapted))
        if not history.results:
            adapted = list(_results_as_users(adapted))
        if tools and not passed:
            adapted = self._instructed(adapted, _instruction(tools, syntax))
        return adapted, passed

    def _instructed(self, messages: list[Json], instruction: str) -> list[Json]:
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{instruction}"}, *rest]
        if self.system:
            return [{"role": "system", "content": instruction}, *messages]
        return [{**first, "content": f"{instruction}\n\n{first['content']}"}, *rest]


def _exchange(count: int, as_text: bool) -> list[Json]:
    """A question, so many calls at once, and their results."""
    functions = {
        f"call0000{n}": {"name": "probe", "arguments": {"argument": f"Value{n}"}} for n in range(count)
    }
    calls = [{"id": key, "type": "function", "function": one} for key, one in functions.items()]
    calling = {"role": "assistant", "content": "", "tool_calls": calls}
    results = [
        {"role": "tool", "content": "Outcome", "name": "probe", "tool_call_id": key} for key in functions
    ]
    return [_ASKED, _arguments_as_text(calling) if as_text else calling, *results]


def _history(render: Render, tools: list[Json] | None) -> CallSupport:
    as_objects = render(_exchange(1, False), tools)
    # A template that wants text fails on an object, or prints it as Python does.
    as_text = "Value0" not in as_objects or "{'argument'" in as_objects
    one, two = (render(_exchange(count, as_text), tools) for count in (1, 2))
    calls = "Value0" in one
    return CallSupport(calls, "Value1" in two, as_text and calls, "Outcome" in (one if calls else as_objects))


def _identified(messages: Sequence[Json], syntax: CallSyntax) -> Iterator[Json]:
    """Each result with its function's name, and all with such ids as the template demands."""
    numbers, known = itertools.count(), dict[str, Json]()
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                name = call["function"]["name"]
                new_id = syntax.call_id.format(name=name, number=next(numbers)) or call["id"]
                known[call["id"]] = {"tool_call_id": new_id, "name": name}
                calls.append({**call, "id": new_id})
            message = {**message, "tool_calls": calls}
            if syntax is HARMONY and message["content"]:  # its template refuses both beside a call
                message.pop("reasoning_content", None)
        yield {**message, **known.get(message.get("tool_call_id", ""), {})}


def _without_later_system(messages: list[Json], *, keeps_first: bool) -> Iterator[Json]:
    """The system messages at the start become one. Any other makes one turn with the user's next to it."""

    def merged(role: str, run: list[Json]) -> Json:
        return {**run[0], "role": role, "content": "\n\n".join(one["content"] for one in run)}

    first = list(itertools.takewhile(lambda one: keeps_first and one["role"] == "system", messages))
    if first:
        yield merged("system", first)
    for _, group in itertools.groupby(messages[len(first) :], lambda one: one["role"] in ("system", "user")):
        run = list(group)
        yield from [merged("user", run)] if any(one["role"] == "system" for one in run) else run


def _calls_as_content(message: Json, syntax: CallSyntax) -> Json:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = syntax.write((one["name"], one["arguments"]) for one in functions)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, (message["content"], calls)))}


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Calls made at once become one turn each, before their own results."""
    waiting: dict[str, Json] = {}
    first: Json = {}  # the text and reasoning, which go with the call that is rendered first

    def turn(call: Json) -> Json:
        nonlocal first
        message, first = {"role": "assistant", "content": "", **first, "tool_calls": [call]}, {}
        return message

    for message in messages:
        if message["role"] != "tool":
            yield from map(turn, waiting.values())
            waiting = {}
        elif call := waiting.pop(message.get("tool_call_id", ""), None):
            yield turn(call)
        if len(message.get("tool_calls", ())) > 1:
            first, waiting = message, {call["id"]: call for call in message["tool_calls"]}
        else:
            yield message
    yield from map(turn, waiting.values())


def _arguments_as_text(message: Json) -> Json:
    def written(function: Json) -> Json:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [{**call, "function": written(call["function"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def _results_as_users(messages: list[Json]) -> Iterator[Json]:
    """Results make one turn with the user's text next to them: many templates want roles to alternate."""
    for _, group in itertools.groupby(messages, lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if any(message["role"] == "tool" for message in run):
            forms = {"tool": "<tool_response>\n{}\n</tool_response>", "user": "{}"}
            yield {
                "role": "user",
                "content": "\n".join(forms[one["role"]].format(one["content"]) for one in run),
            }
        else:
            yield from run


def _instruction(tools: Sequence[Json], syntax: CallSyntax) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = syntax.write([("function_name", {"parameter_name": "value"})])
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}\n\n"
        "You then get its result. When you need no function, reply in plain text."
    )
