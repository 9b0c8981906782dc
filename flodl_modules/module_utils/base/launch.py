"""A program that runs one of our modules from its standard input, without Ansible's wrapper and libraries.

Its input is a line of JSON with the call, a line of JSON with the payload's index, and the payload's files.
Nothing is written to disk. It takes only arguments that are right as they stand. For any others it answers
`{"declined": OPTION}` before the module has changed anything, and Ansible then converts or refuses them.
"""

from __future__ import annotations

import gc
import importlib
import json
import marshal
import os
import sys
import zlib
from importlib.machinery import ModuleSpec
from importlib.util import MAGIC_NUMBER
from types import ModuleType, SimpleNamespace
from typing import Any, Mapping, NoReturn, Sequence

TYPES = {"str": str, "json": str, "bool": bool, "int": int, "float": float, "list": list, "dict": dict}
RULES = {"type", "elements", "choices", "default", "required", "no_log"}
MASK = "********"
_call: dict[str, Any] = {}


class Payload:
    """Imports from memory. The index has each file's path, and the spans of its source and its bytecode."""

    def __init__(self, index: Mapping[str, Any], data: bytes) -> None:
        self._index, self._data = index["files"], data
        self._is_compiled = index["magic"] == MAGIC_NUMBER.hex()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._index:
            return None
        loader: Any = self
        file = self._index[name]["path"]
        return ModuleSpec(name, loader, origin=file, is_package=file.endswith("/__init__.py"))

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__file__ = file = f"<payload>/{self._index[name]['path']}"
        if self._is_compiled:
            code = marshal.loads(self._read(name, "code"))
        else:
            code = compile(self._read(name, "source"), file, "exec", dont_inherit=True)
        exec(code, vars(module))

    def get_source(self, name: str) -> str:
        return self._read(name, "source").decode()

    def _read(self, name: str, part: str) -> bytes:
        start, end = self._index[name][part]
        return zlib.decompress(self._data[start:end])


class AnsibleModule:
    """The part of Ansible's class that our modules use."""

    def __init__(
        self,
        spec: Mapping[str, Any],
        supports_check_mode: bool = False,
        required_if: Sequence[tuple[str, Any, Sequence[str]]] = (),
        required_one_of: Sequence[Sequence[str]] = (),
        required_by: Mapping[str, str] | None = None,
    ) -> None:
        self.check_mode, self._diff = _call["check_mode"], _call["diff"]
        self.params = params = _parameters(spec, _call["arguments"])
        groups = [
            *required_one_of,
            *([name] for key, value, names in required_if if params[key] == value for name in names),
            *([name] for key, name in (required_by or {}).items() if params[key] is not None),
        ]
        for group in groups:
            if all(params[name] is None for name in group):
                _end({"declined": group[0]})
        if self.check_mode and not supports_check_mode:
            _end({"declined": "check_mode"})
        hidden = (params[name] for name in spec if spec[name].get("no_log") and params[name])
        self._secrets = [one for value in hidden for one in (value if isinstance(value, list) else [value])]

    def exit_json(self, **result: Any) -> NoReturn:
        secrets = sorted(filter(None, self._secrets), key=len, reverse=True)
        _end({"result": _masked(result, secrets) if secrets else result})

    def fail_json(self, **result: Any) -> NoReturn:
        self.exit_json(**result, failed=True)


class ArgumentSpecValidator:
    """The same for Ansible's validator."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self._spec = spec

    def validate(self, given: Mapping[str, Any]) -> SimpleNamespace:
        return SimpleNamespace(error_messages=[], validated_parameters=_parameters(self._spec, given))


def _parameters(spec: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with their defaults. Ends the program if one is not right as it stands."""
    params = {}
    for name, rules in spec.items():
        value, kind = given.get(name, rules.get("default")), rules["type"]
        if kind == "float" and _is_of("int", value):
            value = float(value)
        elif kind == "json" and isinstance(value, (str, list, dict)):
            value = value.strip() if isinstance(value, str) else json.dumps(value)
        params[name] = value
        is_unset = value is None and name not in given and not rules.get("required")
        if not (is_unset or _fits(value, rules)):
            _end({"declined": name})
    for name in given.keys() - spec.keys():
        _end({"declined": name})
    return params


def _fits(value: Any, rules: Mapping[str, Any]) -> bool:
    if rules.keys() - RULES or not _is_of(rules["type"], value):
        return False
    if "elements" in rules and not all(_is_of(rules["elements"], one) for one in value):
        return False
    return "choices" not in rules or value in rules["choices"]


def _is_of(kind: str, value: object) -> bool:
    """Exactly, as a bool is no int here."""
    return value.__class__ is TYPES.get(kind)


def _masked(value: Any, secrets: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, secrets) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_masked(item, secrets) for item in value]
    for secret in secrets if isinstance(value, str) else ():
        value = value.replace(secret, MASK)
    return value


def _end(reply: Mapping[str, Any]) -> NoReturn:
    sys.stdout.write(f"\n{json.dumps(reply)}\n")
    sys.stdout.flush()
    os._exit(0)  # to take the interpreter down in order would cost more than most modules' work


def main() -> None:
    gc.disable()  # collections take a fifth of the time of the imports; `finish` turns them on again
    if not os.access(".", os.R_OK | os.X_OK):  # the login's home, after sudo to another user
        os.chdir("/")
    stream = sys.stdin.buffer
    _call.update(json.loads(stream.readline()))
    sys.meta_path.insert(0, Payload(json.loads(stream.readline()), stream.read()))
    for name in ("basic", "common.arg_spec"):
        sys.modules[f"ansible.module_utils.{name}"] = sys.modules[__name__]
    importlib.import_module(_call["module"]).main()


if __name__ == "__main__":
    main()
