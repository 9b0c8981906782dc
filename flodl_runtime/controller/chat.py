"""Chat templates, rendered in a sandbox with the names and filters that transformers gives them."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from flodl_modules.module_utils.findings import refuse

from ..protocol import printable


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - jinja2 declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            special_tokens, raise_exception=_raise, strftime_now=lambda form: time.strftime(form)
        )
        self._template = sandbox.from_string(source)

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        try:
            return self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # a template is the model's code, and may raise anything
            raise refuse(
                "chat-template-failed",
                f"The model's chat template refused these messages: {printable(error, 300)}",
                "Change the messages to suit it, or send plain text, with --raw or to /v1/completions.",
                permanent=True,
            ) from None
