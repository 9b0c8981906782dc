"""The cluster file's JSON Schema: reads a tree by it, and words its errors for people."""

from __future__ import annotations

import copy
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flodl_modules.module_utils.base.findings import ERROR, WARNING

from .layers import SUBCOMMAND_KEYS, local_path
from .syntax import MAX_ERRORS, Item, Keys, Place, Report, dotted, quoted
from .values import FORMATS, closest, did_you_mean
from .workloads import WORKLOADS

if TYPE_CHECKING:
    from jsonschema import ValidationError

Schema = dict[str, Any]
FILE = Path(__file__).parents[1] / "schemas" / "cluster.schema.json"
GENERATED = "x-generated-from"
TYPE_NAMES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a map",
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"([-+]?[0-9](?:_?[0-9]){0,24})(?:\.0+)?")
_NUMBER = re.compile(r"[-+]?(?:[0-9](?:_?[0-9])*+(?:\.[0-9]*+)?|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")


@dataclass(frozen=True)
class Fault:
    keys: Keys
    code: str
    cause: str
    fix: str


def workload_keys() -> dict[str, Schema]:
    """The keys of `deploy` that follow from the workloads' folders. The published schema has a copy."""
    source = "flodl_deploy/workloads/{}/workload.yml".format
    meaning = "What the hosts run. Unset: `pipeline` with a `pipeline` block, `flodl` with a `join` block, "
    meaning += "else none."
    choice = {GENERATED: source("*"), "type": "string", "description": meaning, "enum": list(WORKLOADS)}
    return {"workload": choice} | {
        key: {GENERATED: source(name), **rules}
        for name, traits in WORKLOADS.items()
        for key, rules in traits.keys.items()
    }


@functools.cache
def cluster_schema() -> Schema:
    """The schema with each $ref written out in place, so that one walk finds all that holds for a key."""
    root: Schema = json.loads(FILE.read_text(encoding="utf-8"))
    root["properties"]["deploy"]["properties"] |= workload_keys()
    definitions = {"$defs": root.pop("$defs"), "properties": root["properties"]}

    def expand(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        own = {key: expand(value) for key, value in node.items() if key != "$ref"}
        if "$ref" not in node:
            return own
        _, section, name = node["$ref"].split("/")
        return combine(expand(definitions[section][name]), own)

    return dict(expand(root))


def combine(lower: Schema, upper: Schema) -> Schema:
    both = {key for key in upper if isinstance(upper[key], dict) and isinstance(lower.get(key), dict)}
    return lower | upper | {key: combine(lower[key], upper[key]) for key in both}


def child(schema: Schema, key: str | int) -> Schema | None:
    """What holds for one entry: {} where anything goes, None for a key that may not be there."""
    if isinstance(key, int):
        return dict(schema.get("items", {}))
    found = schema.get("properties", {}).get(key, schema.get("additionalProperties", {}))
    return found if isinstance(found, dict) else None


def types_of(schema: Schema) -> list[str]:
    kinds = schema.get("type", [])
    return [kinds] if isinstance(kinds, str) else list(kinds)


def expectation(schema: Schema) -> str:
    if "x-expect" in schema:
        return str(schema["x-expect"])
    if "enum" in schema:
        return "one of " + ", ".join(schema["enum"])
    text = " or ".join(TYPE_NAMES[kind] for kind in types_of(schema))
    if "minimum" in schema and "maximum" in schema:
        return f"{text} from {schema['minimum']} to {schema['maximum']}"
    text += f", {schema['minimum']} or more" if "minimum" in schema else ""
    text += f" above {schema['exclusiveMinimum']}" if "exclusiveMinimum" in schema else ""
    return text + (f", up to {schema['maximum']}" if "maximum" in schema else "")


def faults(data: Any, schema: Schema) -> Iterator[Fault]:
    import jsonschema  # a tenth of a second, which commands that load no file should not pay

    checker = jsonschema.FormatChecker(())
    for name, parse in FORMATS.items():
        checker.checks(name, ValueError)(functools.partial(_conforms, parse))
    for error in jsonschema.Draft202012Validator(schema, format_checker=checker).iter_errors(data):
        yield from _explain(error)


def _conforms(parse: Any, value: object) -> bool:
    if isinstance(value, str):
        parse(value)
    return True


def _explain(error: ValidationError) -> Iterator[Fault]:
    """jsonschema's own messages are never shown: they quote whole values, the token among them."""
    keys: Keys = tuple(error.absolute_path)
    schema: Any = error.schema
    value: Any = error.instance
    rule: Any = error.validator_value
    is_name = "propertyNames" in error.absolute_schema_path
    name = f"The name {quoted(value)} in {dotted(keys)}" if is_name else dotted(keys)
    keys = (*keys, value) if is_name else keys
    if error.validator == "additionalProperties":
        yield from (_unknown(keys, key, schema) for key in value if key not in schema["properties"])
    elif error.validator == "required":
        for key in (key for key in rule if key not in value):
            yield Fault((*keys, key), "missing-key", f"{name} has no {key}.", _how_to_add(key, schema))
    elif error.validator == "not":
        yield Fault(keys, "bad-value", f"{name} {rule['x-why']}.", rule["x-fix"])
    elif schema.get("x-secret"):
        empty = isinstance(value, str) and not value
        code, what = ("token-empty", "is empty") if empty else ("token-invalid", "is not a token")
        yield Fault(keys, code, f"{name} {what}.", f"Give {expectation(schema)}.")
    elif error.validator in ("maxItems", "maxProperties") and rule:
        yield Fault(keys, "bad-value", f"{name} has {len(value)} entries.", f"List at most {rule}.")
    elif error.validator == "uniqueItems":
        yield Fault(keys, "bad-value", f"{name} repeats an entry.", "List each once.")
    else:
        hint = str(error.cause or "")
        if isinstance(value, str) and not hint and error.validator != "type":
            hint = did_you_mean(value, schema.get("enum") or schema.get("examples", ()))
        code = "wrong-type" if error.validator == "type" else "bad-value"
        if is_name:
            cause = f"{name} is not allowed."
        elif "x-noun" in schema and isinstance(value, str):
            cause = f"{name} is {quoted(value)}, an unknown {schema['x-noun']}."
        else:
            cause = f"{name} cannot be {_shown(value, keys)}."
        yield Fault(keys, code, cause, f"{hint}Give {expectation(schema)}.")


def _how_to_add(key: str, schema: Schema) -> str:
    return f"Add {key}. {schema.get('properties', {}).get(key, {}).get('description', '')}".strip()


def _shown(value: Any, keys: Keys) -> str:
    if isinstance(value, dict | list):
        return "a map" if isinstance(value, dict) else "a list" if value else "an empty list"
    if value is None or value == "":
        return "empty"
    if "env" in keys or "token_env" in keys:
        return "this text"
    return quoted(value) if isinstance(value, str) else json.dumps(value)


def _unknown(keys: Keys, key: str, schema: Schema) -> Fault:
    place = f"in {dotted(keys)}" if keys else "at the top level"
    if new := schema.get("x-replaced", {}).get(key):
        return Fault((*keys, key), "outdated-key", f"The key {key} {place} is outdated.", f"Use {new}.")
    known = schema["properties"]
    homes = _homes().get(key, [])
    if keys[:1] == ("pipelines",):
        homes = [re.sub(r"^pipeline\.", "pipelines[].", home) for home in homes]
    near = [home for home in homes if keys and home.startswith(str(keys[0]))] or homes
    if not keys and key in SUBCOMMAND_KEYS:
        fix = "This is a key of a floDl sub-command file. Name the project's own file instead."
    elif (meant := closest(key, known)) and not (near and not meant.startswith(key)):
        fix = f"Did you mean {meant}?"
    elif near:
        fix = f"Did you mean {' or '.join(near[:3])}? Check the indentation."
    else:
        fix = f"Remove it. The keys here are {', '.join(known)}."
    return Fault((*keys, key), "unknown-key", f"Unknown key {quoted(key)} {place}.", fix)


def walk(schema: Schema, prefix: str = "") -> Iterator[tuple[str, Schema, bool]]:
    """Every key beneath a schema: its dotted name, its own schema, and whether it is required."""
    for key, entry in schema.get("properties", {}).items():
        yield prefix + key, entry, key in schema.get("required", ())
        yield from walk(entry, f"{prefix}{key}.")
        yield from walk(entry.get("items", {}), f"{prefix}{key}[].")
        yield from walk(entry.get("additionalProperties") or {}, f"{prefix}{key}.<name>.")


@functools.cache
def _homes() -> dict[str, list[str]]:
    homes: dict[str, list[str]] = {}
    for name, _, _ in walk(cluster_schema()):
        if not name.startswith("pipelines[]"):  # the same keys as those of `pipeline`
            homes.setdefault(name.rpartition(".")[2], []).append(name)
    return homes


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
        elif isinstance(parent, list) and keys[-2] in ("nodes", "workers", "pipelines"):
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
