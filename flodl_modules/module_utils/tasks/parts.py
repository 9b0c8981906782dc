"""The modules that prepare a training host, as the survey runs them: their own work, in check mode."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Callable, Iterable, Mapping

from ..base.isolate import as_refusal
from ..libtorch.judge import looking_once
from . import access, data, libtorch, packages, script, source

PARTS: dict[str, Any] = {
    "packages": packages,
    "access": access,
    "libtorch": libtorch,
    "data": data,
    "source": source,
    "script": script,
}
# Takes a module's argument spec and the arguments, and fills in the defaults.
Validate = Callable[[Any, Any], Mapping[str, Any]]


def answers(questions: Iterable[Mapping[str, Any]], validate: Validate) -> list[dict[str, Any]]:
    with looking_once():
        return [_answer(question, validate) for question in questions]


def _answer(question: Mapping[str, Any], validate: Validate) -> dict[str, Any]:
    try:
        part = PARTS[question["module"]]
        params = validate(part.ARGUMENTS, question["arguments"])
        return dict(part.act(SimpleNamespace(params=params, check_mode=True)))
    except Exception as error:
        return {"refusal": as_refusal(error).to_json()}
