"""Typed access to the JSON file that a runtime process is started with."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.model.architecture import Architecture, parse_architecture
from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.precision import Precision, parse_precision
from flodl_modules.module_utils.model.sizes import sizes_from_json

from .protocol import SILENCE_LIMIT

FORMAT = 1


def _wrong(path: Path, problem: str) -> Refusal:
    fix = "Run `fdl-deploy up` to write it again."
    return refuse("bad-runtime-config", f"{path} {problem}.", fix, permanent=True)


class Settings:
    """One JSON object. Each method reads a key, and refuses a value of another kind by its full name."""

    def __init__(self, values: dict[str, Any], source: Path, prefix: str = "") -> None:
        self.values = values
        self._source = source
        self._prefix = prefix

    @classmethod
    def read(cls, path: Path) -> Settings:
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise _wrong(path, f"cannot be read: {error}") from None
        if not isinstance(values, dict):
            raise _wrong(path, "is not a JSON object")
        return cls(values, path)

    def check_format(self) -> None:
        if self.values.get("format") != FORMAT:
            raise self.wrong("format", str(FORMAT))

    def wrong(self, key: str, wanted: str) -> Refusal:
        found = json.dumps(self.values.get(key))[:80]
        return _wrong(self._source, f"has {found} for {self._prefix}{key}, which must be {wanted}")

    def _typed(self, key: str, wanted: str, *kinds: type) -> Any:
        if type(self.values.get(key)) not in kinds:
            raise self.wrong(key, wanted)
        return self.values.get(key)

    def _list(self, key: str, wanted: str, kind: type) -> list[Any]:
        items = list(self._typed(key, wanted, list))
        if any(type(item) is not kind for item in items):
            raise self.wrong(key, wanted)
        return items

    def text(self, key: str) -> str:
        return str(self._typed(key, "text", str))

    def optional_text(self, key: str) -> str | None:
        return self.text(key) if self.has(key) else None

    def texts(self, key: str) -> list[str]:
        return self._list(key, "a list of texts", str)

    def path(self, key: str) -> Path:
        return Path(self.text(key))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def optional_path(self, key: str) -> Path | None:
        return self.path(key) if self.has(key) else None

    def paths(self, key: str) -> tuple[Path, ...]:
        return tuple(map(Path, self.texts(key))) if self.has(key) else ()

    def size(self, key: str) -> int | None:
        return int(self._typed(key, "a number of bytes", int, float)) if self.has(key) else None

    def heartbeat_timeout(self) -> float:
        return self.seconds("heartbeat_timeout") if self.has("heartbeat_timeout") else SILENCE_LIMIT

    def architecture(self, config: dict[str, Any]) -> Architecture:
        """Only the whole checkpoint tells its sizes and whether it is tied, so a deploy passes those on."""
        if self.has("description"):
            try:
                return Description.from_json(self.section("description").values, config)
            except (LookupError, TypeError, ValueError, AttributeError):
                raise self.wrong("description", "a model's description from this release") from None
        found = parse_architecture(config)
        if self.has("sizes"):
            found = dataclasses.replace(found, sizes=sizes_from_json(self.section("sizes").values))
        return dataclasses.replace(found, tied=self.flag("tied")) if self.has("tied") else found

    def precision(self) -> Precision:
        return parse_precision(self.text("precision"))

    def choice(self, key: str, choices: Collection[str]) -> str:
        if self.text(key) not in choices:
            raise self.wrong(key, f"one of {', '.join(choices)}")
        return self.text(key)

    def count(self, key: str, most: int = 1 << 31) -> int:
        value = int(self._typed(key, "a whole number", int))
        if not 1 <= value <= most:
            raise self.wrong(key, f"from 1 to {most}")
        return value

    def optional_count(self, key: str, most: int = 1 << 31) -> int | None:
        return self.count(key, most) if self.has(key) else None

    def counts(self, key: str) -> list[int]:
        values = self._list(key, "a list of whole numbers", int)
        if min(values, default=0) < 0:
            raise self.wrong(key, "a list of whole numbers")
        return values

    def seconds(self, key: str) -> float:
        value = float(self._typed(key, "a number of seconds", int, float))
        if not value > 0:
            raise self.wrong(key, "above 0")
        return min(value, 86400.0)

    def duration(self, key: str) -> float:
        """Like `seconds`, but 0 is allowed and there is no upper limit."""
        value = float(self._typed(key, "a number of seconds", int, float))
        if not value >= 0:
            raise self.wrong(key, "0 or more")
        return value

    def flag(self, key: str) -> bool:
        return bool(self._typed(key, "true or false", bool))

    def seed(self) -> int | None:
        return int(self._typed("seed", "a whole number", int)) if self.has("seed") else None

    def layers(self) -> tuple[int, int]:
        ends = self._list("layers", "[start, stop]", int)
        if len(ends) != 2 or not 0 <= ends[0] < ends[1]:
            raise self.wrong("layers", "[start, stop], with start below stop")
        return ends[0], ends[1]

    def section(self, key: str) -> Settings:
        return Settings(self._typed(key, "an object", dict), self._source, f"{self._prefix}{key}.")

    def sections(self, key: str) -> list[Settings]:
        items = self._list(key, "a list of objects", dict)
        return [Settings(item, self._source, f"{self._prefix}{key}[{at}].") for at, item in enumerate(items)]

    def over(self, lower: Settings) -> Settings:
        """These settings, with those of `lower` for the keys that they lack."""
        return Settings({**lower.values, **self.values}, self._source, self._prefix)

    def token(self) -> str:
        path = self.path("token_file")
        try:
            token = path.read_text(encoding="utf-8-sig").strip()
        except (OSError, ValueError) as error:
            raise _wrong(path, f"cannot be read: {getattr(error, 'strerror', 'not UTF-8')}") from None
        if not token:
            raise _wrong(path, "holds no token")
        return token
