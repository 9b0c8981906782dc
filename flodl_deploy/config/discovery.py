"""Finding the cluster file, and telling one from an Ansible inventory."""

from __future__ import annotations

import os
import re
from pathlib import Path

from .layers import is_subcommand, read_bytes, read_tree
from .syntax import decode
from .tree import MAX_BYTES, Item, Report, Unreadable

NAMES = ("fdl.cluster.yaml", "fdl.cluster.yml", "fdl.cluster.json", "cluster.toml")
_OUR_NAME = re.compile(r"fdl(\..+)?\.(ya?ml|json)|cluster\.toml")
_BLOCKS = ("cluster", "join", "pipeline", "deploy", "inherit-from", "publish", "commands", "description")
_TOML_SIGN = re.compile(r"^[ \t]*+(\[\[ *nodes? *\]\]|\[(placement|discover)[\].]|model\s*=)", re.MULTILINE)
_BLOCK_SIGN = re.compile(
    r"""(^|^[ \t{]*+")(inherit-from|cluster|join|pipeline|deploy)"?\s*:[\s{]*+(#.*+\s*+)*+"""
    r"""(?!"?(hosts|children|vars)\b)""",
    re.MULTILINE,
)


def find_cluster_file(start: Path) -> Path | None:
    """The nearest cluster file in `start` or above it; in a clone, the one in inventory/."""
    start = Path(os.path.abspath(start))
    for folder in (start, *start.parents):
        for place in (folder, folder / "inventory"):
            for name in NAMES:
                if os.path.isfile(place / name):
                    return place / name
    return None


def find_join_file(start: Path) -> Path | None:
    """As floDl's `join` does, the nearest fdl.yml that is no sub-command's; a cluster file beside it wins."""
    start = Path(os.path.abspath(start))
    for folder in (start, *start.parents):
        for name in (*NAMES[:-1], "fdl.yaml", "fdl.yml", "fdl.json"):
            if os.path.isfile(folder / name) and not is_subcommand(folder / name):
                return folder / name
    return None


def looks_like_cluster_file(path: Path) -> bool:
    """Whether the file is ours to load or to refuse. An Ansible inventory is not."""
    try:
        if not os.path.isfile(path):
            return False
        if _OUR_NAME.fullmatch(path.name):
            return True
        if path.suffix.lower() not in (".yml", ".yaml", ".json", ".toml", ".example", ""):
            return False
        text = decode(read_bytes(path, MAX_BYTES), path, "replace")
        if path.suffix.lower() == ".toml":
            return _is_rlx(text)
        if not any(block in text for block in _BLOCKS):
            return False
        try:
            top = read_tree(path, Report()).value
        except Unreadable:
            return bool(_BLOCK_SIGN.search(text))
    except (OSError, ValueError):
        return False
    if not isinstance(top, dict) or "plugin" in top or "all" in top:
        return False
    return any(key in _BLOCKS and not _is_group(key, item) for key, item in top.items())


def _is_rlx(text: str) -> bool:
    """In Ansible's TOML inventories, `model =` can only be a variable inside a table."""
    before_tables = re.split(r"(?m)^[ \t]*\[", text, maxsplit=1)[0]
    return any(
        not found[1].startswith("model") or found.start(1) < len(before_tables)
        for found in _TOML_SIGN.finditer(text)
    )


def _is_group(key: str, item: Item) -> bool:
    """Whether a top-level entry reads as an inventory group that shares a block's name."""
    if not isinstance(item.value, dict):
        return item.value is None
    if not set(item.value) <= {"hosts", "children", "vars"}:
        return False
    hosts = item.value.get("hosts")
    if hosts is None:
        return True
    if isinstance(hosts.value, list):  # floDl's outdated cluster.hosts
        return False
    if key != "deploy" or len(item.value) > 1 or not isinstance(hosts.value, dict):
        return True
    names = {name for host in hosts.value.values() if isinstance(host.value, dict) for name in host.value}
    return not names & {"ssh", "address", "user", "become", "home", "env", "join"}
