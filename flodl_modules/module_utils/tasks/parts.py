"""The modules that prepare a training host, as the survey runs them: their own work, in check mode."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Callable, Mapping

from ..base.isolate import as_refusal
from . import access, data, libtorch, packages, script, source

PARTS: dict[str, Any] = {
    "packages": packages,
    "access": access,
    "libtorch": libtorch,
    "data": data,
    "source": source,
    "script": script,
}


def answer(question: Mapping[str, Any], validate: Callable[[Any, Any], Mapping[str, Any]]) -> dict[str, Any]:
    """`validate` takes a module's argument spec and the arguments, and fills in the defaults."""
    try:
        part = PARTS[question["module"]]
        params = validate(part.ARGUMENTS, question["arguments"])
        return dict(part.act(SimpleNamespace(params=params, check_mode=True)))
    except Exception as error:
        return {"refusal": as_refusal(error).to_json()}
