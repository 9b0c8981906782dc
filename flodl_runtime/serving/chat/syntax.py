"""How families of models write tool calls and reasoning."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

FUNCTION_NAME = r"[\w.:/-]{1,128}"
_NAME = f"(?P<name>{FUNCTION_NAME})"
_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_OBJECT_HEADER = (
    rf'\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"{_NAME}"\s*,\s*"(?:arguments|parameters)"\s*:'
)


@dataclass(frozen=True)
class CallSyntax:
    """Calls with JSON arguments: the marker, `opening`, each `call` with `separator` between, `closing`."""

    markers: tuple[str, ...]  # each begins the calls, and the first is the one to write
    call: str = _OBJECT
    opening: str = ""
    separator: str | None = None  # None where a turn has one call
    closing: str = ""
    end: str = ""  # after which text may go on
    header: str = _OBJECT_HEADER  # a pattern for what comes right before the arguments
    call_id: str = ""  # the form that the template demands of an id, if any
    # For a model whose own calls are not JSON, their field of a transformers response template. Such a model
    # writes the form above only under a grammar.
    own_field: Mapping[str, Any] | None = None

    @property
    def is_bare(self) -> bool:
        """Whether a call may begin with no marker, like any JSON object."""
        return not self.markers[0]

    def around_arguments(self, name: str) -> tuple[str, str]:
        before, _, after = self.call.partition("ARGUMENTS")
        return before.replace("NAME", name), after

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        written = (json.dumps(args, ensure_ascii=False).join(self.around_arguments(to)) for to, args in calls)
        return self.markers[0] + self.opening + (self.separator or "\n").join(written) + self.closing


@dataclass(frozen=True)
class Reasoning:
    """The markers around a model's thinking, and the one before its answer."""

    opening: str
    closing: str
    answer: str = ""


def _own_field(opening: str, closing: str, content: str, **content_args: object) -> dict[str, Any]:
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": content,
        "content_args": content_args,
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }


def _listed(*markers: str, end: str = "", closing: str = "]") -> CallSyntax:
    return CallSyntax(markers, opening="[", separator=", ", closing=closing, end=end)


def _sectioned(section: str, call: str, header: str, end: str, call_id: str = "") -> CallSyntax:
    return CallSyntax((section,), call, separator="", closing=end, end=end, header=header, call_id=call_id)


def _deepseek(text: str) -> str:
    """The names in angle brackets, spelled as DeepSeek's tokens are."""
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return text.replace("_", "\N{LOWER ONE EIGHTH BLOCK}").replace("<", f"<{bar}").replace(">", f"{bar}>")


_MISTRAL_ID = "call{number:05}"
_DEEPSEEK_CALLS, _DEEPSEEK_END, _DEEPSEEK_NAME = map(
    _deepseek, ("<tool_calls_begin>", "<tool_calls_end>", "<tool_sep>")
)
HERMES = CallSyntax(
    ("<tool_call>",), f"\n{_OBJECT}\n</tool_call>", separator="\n<tool_call>", end="</tool_call>"
)
HARMONY = CallSyntax(("<|channel|>commentary to=functions.",), "NAME <|constrain|>json<|message|>ARGUMENTS")
CHANNELS = Reasoning(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)

# By what shows it in a rendered chat, without white space, in which the function `probe` was called.
CALL_SYNTAXES = {
    "to=functions.probe<|channel|>": HARMONY,
    # Qwen3-Coder, Qwen3.5, Nemotron 3
    "<tool_call><function=": replace(
        HERMES,
        own_field=_own_field(
            rf"<tool_call>\s*<function={_NAME}>",
            r"</function>\s*</tool_call>",
            "xml-inline",
            tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    # GLM
    "<tool_call>probe<arg_key>": replace(
        HERMES,
        own_field=_own_field(
            rf"<tool_call>\s*{_NAME}",
            "</tool_call>",
            "xml-inline",
            tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ),
    # Hermes, Qwen2.5, Qwen3, Granite 4
    '<tool_call>{"name"': HERMES,
    # Granite 3
    "<|tool_call|>": _listed("<|tool_call|>", "<tool_call>", end="</tool_call>"),
    # Nemotron
    "<TOOLCALL>[": _listed("<TOOLCALL>", end="</TOOLCALL>", closing="]</TOOLCALL>"),
    "[TOOL_CALLS][{": replace(_listed("[TOOL_CALLS]"), call_id=_MISTRAL_ID),
    "[TOOL_CALLS]probe": CallSyntax(
        ("[TOOL_CALLS]",),
        "NAME[ARGS]ARGUMENTS",
        separator="[TOOL_CALLS]",
        header=rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
        call_id=_MISTRAL_ID,
    ),
    # Llama 3
    '{"name":"probe","parameters":{"argument"': CallSyntax(
        ("", "<|python_tag|>"), _OBJECT.replace("arguments", "parameters")
    ),
    # DeepSeek V3 and R1
    f"function{_DEEPSEEK_NAME}probe": _sectioned(
        _DEEPSEEK_CALLS,
        _deepseek("<tool_call_begin>function<tool_sep>NAME\n```json\nARGUMENTS\n```<tool_call_end>"),
        rf"{_DEEPSEEK_NAME}{_NAME}\s*```json",
        _DEEPSEEK_END,
    ),
    # DeepSeek V3.1
    f"probe{_DEEPSEEK_NAME}": _sectioned(
        _DEEPSEEK_CALLS,
        _deepseek("<tool_call_begin>NAME<tool_sep>ARGUMENTS<tool_call_end>"),
        _NAME + _DEEPSEEK_NAME,
        _DEEPSEEK_END,
    ),
    # Kimi K2
    "<|tool_call_argument_begin|>": _sectioned(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        rf"functions\.{_NAME}:\d+\s*<\|tool_call_argument_begin\|>",
        "<|tool_calls_section_end|>",
        "functions.{name}:{number}",
    ),
    # Gemma 4
    "<|tool_call>call:": CallSyntax(
        ("<|tool_call>",),
        "call:NAMEARGUMENTS<tool_call|>",
        separator="<|tool_call>",
        end="<tool_call|>",
        header=f"call:{_NAME}",
        own_field=_own_field(
            rf"<\|tool_call>call:{_NAME}",
            r"<tool_call\|>",
            "json",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        ),
    ),
    # LFM2.5
    "<|tool_call_start|>[probe(": replace(
        _listed("<|tool_call_start|>", end="<|tool_call_end|>", closing="]<|tool_call_end|>"),
        own_field={
            "open": "<|tool_call_start|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
            "transform_each": True,
            "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
        },
    ),
}
REASONINGS = (
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<seed:think>", "</seed:think>"),
    Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
    Reasoning("<think>", "</think>"),
)
