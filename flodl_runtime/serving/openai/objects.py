"""The base of every object in a request.

A field that we know is honoured, changes no answer, or is refused by name. Any other is ignored, and logged.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from ...process import log
from ...protocol import printable

MAX_LOGGED = 256
_LOGGED_AT_ONCE = 8  # so that one request cannot use them up
_logged: set[str] = set()


def log_ignored(what: str, names: Iterable[str]) -> None:
    """Log each name the first time that it comes, up to a number of names."""
    for name in itertools.islice(names, _LOGGED_AT_ONCE):
        line = f"{what} {printable(name, 64)!r}"
        if line not in _logged and len(_logged) < MAX_LOGGED:
            _logged.add(line)
            log.warning("Ignoring %s. This is logged only once.", line)


def refused(names: str) -> dict[str, tuple[Any, ...]]:
    """For `Object.neutral`: fields that ask for something at any value."""
    return dict.fromkeys(names.split(), ())


class Object(BaseModel):
    """A null is the same as no key."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    harmless: ClassVar[frozenset[str]] = frozenset()  # whatever their value, the answer is the same
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # not supported, but for the values that ask nothing
    instead: ClassVar[dict[str, str]] = {}  # for some of those, what to do

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise PydanticCustomError("not_object", "Input should be an object")
        fields = {field.alias or name for name, field in cls.model_fields.items()}
        others = [key for key in given if key not in fields and given[key] is not None]
        for key in others:
            allowed = cls.neutral.get(key)
            if allowed is not None and not any(_equal(given[key], one) for one in allowed):
                fix = f"Leave it out, or set it to {json.dumps(allowed[0])}." if allowed else "Leave it out."
                raise PydanticCustomError(
                    "unsupported", "{fix}", {"key": key, "fix": cls.instead.get(key, fix)}
                )
        if others:
            unknown = (key for key in others if key not in cls.neutral and key not in cls.harmless)
            log_ignored("the unknown field", unknown)
        return cls.completed({key: given[key] for key in fields if given.get(key) is not None})

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The fields, with those added whose default depends on another."""
        return given


def _equal(value: Any, other: Any) -> bool:
    """`prompt_logprobs: 0` asks for something, and `prompt_logprobs: false` does not."""
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)
