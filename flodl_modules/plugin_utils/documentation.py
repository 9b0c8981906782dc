"""Reads a module's documentation, which is the one list of its options on the control node."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

PLUGINS = Path(__file__).parents[1]
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def section(file: Path, name: str) -> dict[str, Any]:
    """The YAML that a file assigns to `name`. To import a module for it would load all of its host code."""
    text = file.read_text(encoding="utf-8").partition(f'{name} = r"""')[2].partition('"""')[0]
    return yaml.load(text, _LOADER) or {}


def documented_options(module: str) -> set[str]:
    """The names of a module's options, with those of the fragments that it extends."""
    documentation = section(PLUGINS / f"modules/{module}.py", "DOCUMENTATION")
    names = set(documentation.get("options", ()))
    fragments = documentation.get("extends_documentation_fragment", [])
    for fragment in [fragments] if isinstance(fragments, str) else fragments:
        file = PLUGINS / f"doc_fragments/{fragment.removeprefix('flodl.cluster.')}.py"
        names.update(section(file, "DOCUMENTATION")["options"])
    return names
