"""A tree read by its schema: typed values, of which only the valid ones remain."""

from __future__ import annotations

import copy
import math
import re
import unicodedata
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.findings import ERROR, WARNING

from .layers import local_path
from .schema import Fault, Schema, child, faults, types_of
from .tree import MAX_ERRORS, Item, Keys, Place, Report, dotted
from .values import closest

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"([-+]?[0-9](?:_?[0-9]){0,24})(?:\.0+)?")
_NUMBER = re.compile(r"[-+]?(?:[0-9](?:_?[0-9])*+(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")


class Document:
    """Rules ask `get` for a valid value and `given` for a key's presence, so that they can all run
    on a file with faults and none repeats what the schema has said."""

    def __init__(self, tree: Item, schema: Schema, report: Report) -> None:
        self.report = report
        self.places: dict[Keys, Place] = {}
        self.deletions: list[Keys] = []  # nulls in a host's `join`, which delete from the recipe
        self.data: dict[str, Any] = self._typed(tree, schema, (), False)
        self.whole = copy.deepcopy(self.data)
        self._enforce(schema)

    def get(self, *keys: str | int, default: Any = None) -> Any:
        value: Any = self.data
        for key in keys:
            try:
                value = value[key]
            except (KeyError, IndexError, TypeError):
                return default
        return value

    def given(self, *keys: str | int) -> bool:
        return keys in self.places

    def broken(self, *keys: str | int) -> bool:
        return self.given(*keys) and self.get(*keys) is None

    def place(self, *keys: str | int) -> Place:
        return next(self.places[keys[:n]] for n in range(len(keys), -1, -1) if keys[:n] in self.places)

    def path(self, *keys: str | int) -> Path | None:
        text = self.get(*keys)
        return None if text is None else local_path(text, self.place(*keys).file)

    def flag(self, keys: Keys, code: str, cause: str, fix: str, severity: str = ERROR) -> None:
        self.report.add(self.place(*keys), code, cause, fix, severity, keys)

    def _typed(self, item: Item, schema: Schema, keys: Keys, patch: bool) -> Any:
        self.places[keys] = item.place
        if item.style == "vault" and schema and not schema.get("x-secret"):
            fix = "Give it as plain text, or as an inventory variable, which Ansible decrypts."
            self.flag(keys, "bad-value", f"{dotted(keys)} is a !vault value; only a token can be.", fix)
        if isinstance(item.value, list):
            return [
                self._typed(x, child(schema, i) or {}, (*keys, i), patch) for i, x in enumerate(item.value)
            ]
        if not isinstance(item.value, dict):
            return None if item.value is None else _scalar(item.value, item.style == "plain", schema)
        entries: dict[str, Any] = {}
        for key, entry in item.value.items():
            rules, below = child(schema, key), (*keys, key)
            if rules is None:  # the schema refuses it below
                self.places[below], entries[key] = entry.place, None
            elif entry.value is not None or not rules:
                entries[key] = self._typed(entry, rules, below, patch or rules.get("x-null") == "patch")
            elif rules.get("x-null") == "empty":
                self.places[below], entries[key] = entry.place, {}
            elif patch:
                self.deletions.append(below)
            elif rules.get("x-null") == "error":
                fix = "Give it a value, or remove the key. To delete one that a lower file sets, write ~."
                self.report.add(entry.place, "token-empty", f"{dotted(below)} is empty.", fix, keys=below)
                self.places[below] = entry.place
            elif types_of(rules) != ["object"]:
                cause = f"{dotted(below)} is blank or null, so it counts as unset."
                fix = 'Give it a value, or remove the key. Quote "", "~" or "null" to mean that text.'
                self.report.add(entry.place, "blank-value", cause, fix, WARNING)
        return entries

    def _enforce(self, schema: Schema) -> None:
        found: dict[Keys, Fault] = {}
        for fault in faults(self.whole, schema):
            found.setdefault(fault.keys, fault)
            if len(found) > MAX_ERRORS:
                break
        unknown = [keys for keys, fault in found.items() if fault.code == "unknown-key"]
        for keys, fault in found.items():
            typos = [str(other[-1]) for other in unknown if other[:-1] == keys[:-1]]
            misspelt = fault.code == "missing-key" and any(closest(typo, [str(keys[-1])]) for typo in typos)
            if not misspelt or len(found) > MAX_ERRORS:
                self.flag(keys, fault.code, fault.cause, fault.fix)
            self._drop(keys)
        if len(found) > MAX_ERRORS:  # what is left has not been checked, so no rule may read it
            self.report.raise_errors()
        for keys in self.deletions:
            block: Any = self.whole
            for key in keys[:-1]:
                block = block[key]
            block[keys[-1]] = None

    def _drop(self, keys: Keys) -> None:
        parent, key = self.get(*keys[:-1]), keys[-1]
        if isinstance(parent, dict):
            parent.pop(key, None)
        elif isinstance(parent, list) and keys[-2] in ("nodes", "workers"):
            parent[int(key)] = {}  # the entries after it keep their numbers
        elif isinstance(parent, list):
            self._drop(keys[:-1])


def _scalar(text: str, plain: bool, schema: Schema) -> Any:
    """The text as the type that its key takes; where it is none, the text, for the schema to refuse."""
    kinds, word = types_of(schema), text.strip().lower()
    if "enum" in schema:
        spelling = re.sub(r"[-\s]+", "_", unicodedata.normalize("NFKC", word))
        return spelling if spelling in schema["enum"] else text
    if "string" in kinds:
        return {"trim": text.strip(), "lower": word}.get(schema.get("x-tidy", ""), text)
    if "boolean" in kinds:
        return _BOOLEANS.get(word, text)
    if "integer" in kinds or "number" in kinds:
        if whole := _INTEGER.fullmatch(word):
            return int(whole[1])
        if re.fullmatch(r"0x[0-9a-f]{1,16}", word):
            return int(word, 16)
        if _NUMBER.fullmatch(word) and math.isfinite(number := float(word)):
            return int(number) if number.is_integer() and abs(number) < 2**53 else number
    if not kinds and plain:  # under `commands`, where only the spelling can tell
        if word in ("true", "false"):
            return word == "true"
        if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
            return int(text)
        if _NUMBER.fullmatch(text) and repr(float(text)) == text:
            return float(text)
    return text
