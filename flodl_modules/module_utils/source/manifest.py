"""floDl's run manifest, with which a published tree says how it is built and run."""

from __future__ import annotations

import importlib
import posixpath
import sys
import tempfile
from pathlib import Path
from typing import Any, Mapping

from ..base.findings import Refusal, refuse
from ..base.looks import quoted
from .order import Source

NAME = ".fdl-run.yml"
LARGEST = 256 << 10
_USED = ("bin", "cwd", "build", "args", "run")
_DESCRIPTIVE = ("origin", "rustc", "published_epoch", "built", "digest")
_NULLS = ("", "~", "null", "Null", "NULL")


def read_manifest(tree: Path, yaml_zip: bytes | None) -> dict[str, Any] | None:
    """The keys that bear on a build or a run. None where nothing is published."""
    if not (tree / NAME).is_file():
        return None
    with (tree / NAME).open("rb") as stream:
        return parse_manifest(stream.read(LARGEST + 1), _pyyaml(yaml_zip))


def _pyyaml(yaml_zip: bytes | None) -> Any:
    """The agent's zipapp carries PyYAML. An Ansible module is sent the same files as a zip."""
    with tempfile.NamedTemporaryFile(suffix=".zip") as archive:
        archive.write(yaml_zip or b"")
        archive.flush()
        sys.path.insert(0, archive.name)
        try:
            return importlib.import_module("yaml")
        except ImportError:
            fix = "Run the build through the role flodl.cluster.source, or install PyYAML."
            raise refuse("no-yaml", f"Reading {NAME} needs PyYAML.", fix, permanent=True) from None
        finally:
            sys.path.remove(archive.name)


def parse_manifest(data: bytes, yaml: Any) -> dict[str, Any]:
    """Every scalar stays text, so `run: 0123` and `args: [1e-3, no]` arrive as they were written."""
    if len(data) > LARGEST:
        raise _bad(f"it is larger than {LARGEST >> 10} KiB")
    try:
        top = yaml.compose(data, yaml.BaseLoader)
    except RecursionError:
        raise _bad("it is nested too deeply") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        raise _bad(f"line {mark.line + 1} is not valid YAML" if mark else "it is not YAML text") from None
    if top is None or top.id != "mapping":
        raise _bad("it is not a map")
    found: dict[str, Any] = {}
    for key_node, node in top.value:
        key = _text(key_node, "a key")
        if key not in (*_USED, *_DESCRIPTIVE) or key in found:
            raise _bad(f"the key {quoted(key)} is {'repeated' if key in found else 'unknown'}")
        if key in _DESCRIPTIVE or (node.id == "scalar" and not node.style and node.value in _NULLS):
            found[key] = None
        elif key != "args":
            found[key] = _text(node, key)
        elif node.id == "sequence":
            found[key] = [_text(item, "each of args") for item in node.value]
        else:
            raise _bad("args must be a list")
    if not found.get("bin"):
        raise _bad("it names no bin")
    if sum(map(len, found.get("args") or ())) > LARGEST:
        raise _bad(f"with their aliases expanded, args pass {LARGEST >> 10} KiB")
    return {"args": [], **{key: value for key, value in found.items() if value is not None}}


def _text(node: Any, what: str) -> str:
    if node.id != "scalar" or any(char == "\0" or "\ud800" <= char <= "\udfff" for char in node.value):
        raise _bad(f"{what} must be text")
    return str(node.value)


def _bad(why: str) -> Refusal:
    cause = f"The source's {NAME} is not a run manifest: {why}."
    return refuse("bad-manifest", cause, "Run `fdl publish` again, or remove the file.", permanent=True)


def recipe_of(source: Source, manifest: Mapping[str, Any] | None) -> dict[str, Any]:
    """cwd, build, bin, args and run. The manifest wins, since a whole cohort must agree on them."""
    local = {"cwd": source.cwd, "build": source.build, "bin": source.bin, "args": None, "run": None}
    recipe: dict[str, Any] = {**local, **(manifest or {})}
    if not recipe["bin"]:
        cause = f"The source has no {NAME}, and source.bin names no program."
        raise refuse("nothing-published", cause, "Run `fdl publish` at the origin, or set source.bin.")
    return {**recipe, "cwd": posixpath.normpath(recipe["cwd"] or ".")}
