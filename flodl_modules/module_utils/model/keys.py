"""Typed access to the keys of a model's config.json, and the refusals that name them."""

from __future__ import annotations

import json
from typing import Any, Mapping

from ..base.findings import Refusal, refuse

MAX_SIZE = 1 << 31


def show(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 80 else text[:77] + "..."


def unsupported(cause: str, fix: str = "Choose a model without that setting.") -> Refusal:
    return refuse("unsupported-config", f"The model's config.json {cause}.", fix, permanent=True)


def invalid(cause: str) -> Refusal:
    fix = "Correct config.json, or download the model again."
    return refuse("invalid-config", f"The model's config.json {cause}.", fix, permanent=True)


class ConfigKeys:
    """Typed access to an object of config.json, which records the keys that were read."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = values
        self._prefix = prefix
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        """The value as written: the default stands in for a missing key, but not for null."""
        self._read.add(key)
        return self._values.get(key, default)

    def unread(self) -> list[str]:
        return sorted(
            str(key) for key, value in self._values.items() if key not in self._read and value is not None
        )

    def wrong(self, key: str, wanted: str) -> Refusal:
        found = f"has {show(self._values[key])} for" if key in self._values else "lacks"
        return invalid(f"{found} {self._prefix}{key}, which must be {wanted}")

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = default if self.get(key) is None else self.get(key)
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most}")
        return value

    def count_or_null(self, key: str, default: int | None = None) -> int | None:
        return None if self.get(key, default) is None else self.count(key, default)

    def number(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        value = default if self.get(key) is None else self.get(key)
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not above < value < 1e30:
            raise self.wrong(key, f"a number above {above:g}")
        return float(value)

    def number_or_unset(self, key: str) -> float | None:
        """For the keys where transformers takes zero to mean unset."""
        return self.number(key) if self.get(key) else None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value is not None and not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return bool(value)

    def require(self, key: str, *handled: Any) -> None:
        value = self.get(key)
        if value is not None and value not in handled:
            raise unsupported(
                f"sets {self._prefix}{key} to {show(value)}; only {show(handled[0])} is supported"
            )
