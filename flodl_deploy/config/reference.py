"""Run this module to write what is generated: the workloads' lines of the schema, and docs/reference.md."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from .schema import FILE, GENERATED, Schema, cluster_schema, combine, expectation, walk, workload_keys

_INTRODUCTION = """\
# Cluster file reference

Every key of the cluster file. [The cluster file](cluster-file.md) explains merging, hosts, tokens and
errors. A note in bold marks what a deploy does not act on: `validate` and a deploy refuse a setting
that is not deployed yet.

This page is generated from [the schema](../schemas/cluster.schema.json):

    python -m flodl_deploy.config.reference
"""
_HEAD = "| Key | Value | Default | Meaning |\n|---|---|---|---|"
_RECIPE_COPY = "hosts.<name>.join."  # the same keys as the `join` block


def published_schema() -> str:
    """The schema's text, with its generated lines as the workloads' folders now have them."""
    text = FILE.read_text(encoding="utf-8")
    lines = [f'        "{key}": {json.dumps(rules)},\n' for key, rules in workload_keys().items()]
    return re.sub(rf'(?m)(^ +"\w+": {{"{GENERATED}".*\n)+', lambda _: "".join(lines), text)


def render() -> str:
    root = cluster_schema()
    entries = combine(root, root["else"])["properties"]
    blocks = {name: entry for name, entry in entries.items() if "properties" in entry}
    lines = [_INTRODUCTION, "## Top level\n", _HEAD]
    lines += [_row(name, entry, False) for name, entry in entries.items() if name not in blocks]
    for name, block in reversed(blocks.items()):  # ours first
        lines += [f"\n## `{name}`\n", _meaning(block) + "\n", _HEAD]
        lines += [_row(*entry) for entry in walk(block) if not entry[0].startswith(_RECIPE_COPY)]
    lines += ["\n## Outdated keys\n", "| Key | Use instead |\n|---|---|", *_outdated(root)]
    return "\n".join(lines) + "\n"


def _meaning(schema: Schema) -> str:
    status = f" **{schema['x-status']}**" if "x-status" in schema else ""
    return f"{schema['description']}{status}"


def _row(name: str, schema: Schema, required: bool) -> str:
    default = "required" if required else ""
    if "default" in schema:
        value = schema["default"]
        default = f"`{value if isinstance(value, str) else json.dumps(value)}`"
    value = "text" if schema.get("x-expect", "").startswith("one line") else expectation(schema)
    return f"| `{name}` | {value} | {default} | {_meaning(schema)} |"


def _outdated(root: Schema) -> Iterator[str]:
    maps = [("", root)]
    for name, entry, _ in walk(root):
        maps += [(f"{name}.", entry), (f"{name}[].", entry.get("items", {}))]
    for prefix, schema in maps:
        for old, new in schema.get("x-replaced", {}).items():
            yield f"| `{prefix}{old}` | `{new}` |"


if __name__ == "__main__":
    FILE.write_text(published_schema(), encoding="utf-8")
    (FILE.resolve().parents[1] / "docs/reference.md").write_text(render(), encoding="utf-8")
