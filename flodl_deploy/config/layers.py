"""Finds the cluster file and the files that it builds on, and merges their trees."""

from __future__ import annotations

import os
import re
import stat
from pathlib import Path

from flodl_modules.module_utils.base.findings import WARNING

from .farm import HEADER, Farm
from .rlx import parse_toml
from .syntax import (
    MAX_BYTES,
    MAX_FILES,
    Item,
    Place,
    Report,
    Unreadable,
    decode,
    merge,
    parse_json,
    parse_yaml,
    quoted,
)
from .values import did_you_mean

SUFFIXES = (".yaml", ".yml", ".json")  # in floDl's order
SUBCOMMAND_KEYS = frozenset({"entry", "compile", "docker", "run", "append"})
_OVERLAY = re.compile(r"fdl\.(.+)\.(?:ya?ml|json)")
NAMES = ("fdl.cluster.yaml", "fdl.cluster.yml", "fdl.cluster.json", "cluster.toml")
_OUR_NAME = re.compile(r"fdl(\..+)?\.(ya?ml|json)|cluster\.toml")
_BLOCKS = (
    "cluster",
    "join",
    "pipeline",
    "pipelines",
    "deploy",
    "inherit-from",
    "publish",
    "commands",
    "description",
)
_TOML_SIGN = re.compile(r"^[ \t]*+(\[\[ *nodes? *\]\]|\[(placement|discover)[\].]|model\s*=)", re.MULTILINE)
_BLOCK_SIGN = re.compile(
    r"""(^|^[ \t{]*+")(inherit-from|cluster|join|pipelines?|deploy)"?\s*:[\s{]*+(#.*+\s*+)*+"""
    r"""(?!"?(hosts|children|vars)\b)""",
    re.MULTILINE,
)


def local_path(text: str, declared_in: Path) -> Path:
    """A path on the control node, as the file that declares it means it."""
    return Path(os.path.abspath(declared_in.parent / os.path.expanduser(text)))


def read_bytes(file: Path, limit: int) -> bytes:
    """Up to `limit` bytes of a regular file. A pipe that nobody writes to would block for ever."""
    handle = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(0, "It is not a regular file")
        with open(handle, "rb", closefd=False) as stream:
            return stream.read(limit)
    finally:
        os.close(handle)


def read_tree(file: Path, report: Report, named_at: Place | None = None) -> Item:
    try:
        data = read_bytes(file, MAX_BYTES + 1)
    except OSError as error:
        cause = f"Cannot read {file}: {error.strerror}."
        fix = (
            "Correct the path." if named_at else "Name the file with -f, or write one with `fdl-deploy init`."
        )
        raise Unreadable(named_at or Place(file), "file-unreadable", cause, fix) from None
    if len(data) > MAX_BYTES:
        cause = f"The file is larger than {MAX_BYTES >> 20} MiB."
        raise Unreadable(Place(file), "file-too-large", cause, "Check that this is the cluster file.")
    text = decode(data, file)
    if text.startswith("$ANSIBLE_VAULT;"):
        fix = "Decrypt it, and encrypt only the token: `ansible-vault encrypt_string`."
        raise Unreadable(
            Place(file), "file-unreadable", "The whole file is encrypted with Ansible Vault.", fix
        )
    parse = {".toml": parse_toml, ".json": parse_json}.get(file.suffix.lower(), parse_yaml)
    tree = parse(text, file, report)
    if not isinstance(tree.value, dict | None):
        fix = "Start it with a block such as `pipeline:`, `cluster:` or `join:`."
        raise Unreadable(tree.place, "wrong-type", "The file is not a map of keys.", fix)
    return tree


class Layers:
    """The files of one load, lowest first."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.trees: dict[str, tuple[Path, Item]] = {}  # by real path: a repeated file keeps its first place
        self.complete = True
        self.farm: Farm | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(Path(os.path.abspath(file)) for file, _ in self.trees.values())

    def gather(self, path: Path, env: str | None) -> Item:
        overlay = _OVERLAY.fullmatch(path.name)
        if overlay and (base := self.sibling(path, "fdl")) and not is_subcommand(base):
            self.add(base)
        if overlay and overlay[1] == "deploy" and (cluster := self.sibling(path, "fdl.cluster")):
            self.add(cluster)
        if overlay and (farm := Farm(Path(os.path.abspath(path.parent)), overlay[1])).exists():
            for _, tree in self.trees.values():  # a farm's hosts do not get the project's own recipe
                if isinstance(tree.value, dict):
                    tree.value.pop("join", None)
            self.farm = farm
            self.add(farm.recipe)
        self.add(path)
        if self.complete and (ours := self.sibling(path, "fdl.deploy")):
            self.add(ours)
        if env and (chosen := self.overlay(path, env)):
            self.add(chosen)
        if not self.complete:  # checking half a file would only bury the cause
            self.report.raise_errors()
        return self.merged(path)

    def sibling(self, path: Path, stem: str) -> Path | None:
        found = [file for suffix in SUFFIXES if os.path.lexists(file := path.parent / (stem + suffix))]
        if path in found:
            return path
        for other in found[1:]:
            cause = f"This file is not read, because {found[0].name} lies beside it."
            self.report.add(Place(other), "file-shadowed", cause, "Keep one of the two.", WARNING)
        return found[0] if found else None

    def overlay(self, path: Path, env: str) -> Path | None:
        if "/" not in env and (found := self.sibling(path, f"fdl.{env}")):
            return found
        known = sorted({m[1] for file in path.parent.glob("fdl.*") if (m := _OVERLAY.fullmatch(file.name))})
        cause = f"The environment {quoted(env)} needs fdl.{env}.yml beside this file, and there is none."
        fix = did_you_mean(env, known) + "Write that file, or change --env or FDL_ENV."
        self.report.add(Place(path), "overlay-missing", cause, fix)
        self.complete = False
        return None

    def add(self, file: Path) -> None:
        try:
            self.inherit(file, (), None)
        except Unreadable as error:
            self.report.add(*error.finding)
            self.complete = False

    def inherit(self, file: Path, children: tuple[str, ...], named_at: Place | None) -> None:
        real = os.path.realpath(file)
        if named_at and real in children:
            chain = " -> ".join(os.path.basename(name) for name in (*children, real))
            raise Unreadable(
                named_at, "bad-inherit", f"inherit-from makes a cycle: {chain}.", "Remove one link."
            )
        if named_at and len(children) >= MAX_FILES:
            cause = f"inherit-from chains more than {MAX_FILES} files."
            raise Unreadable(named_at, "bad-inherit", cause, "Join some of them.")
        if real in self.trees:
            return
        tree = read_tree(file, self.report, named_at)
        if isinstance(tree.value, dict) and (parent := tree.value.pop("inherit-from", None)):
            name = parent.value
            if not isinstance(name, str) or not name.strip() or "://" in name or "\0" in name:
                fix = "Give one local path: relative to this file, absolute, or under ~/."
                raise Unreadable(parent.place, "bad-inherit", "inherit-from is not the path of a file.", fix)
            self.inherit(file.parent / os.path.expanduser(name), (*children, real), parent.place)
        self.trees[real] = (file, tree)

    def merged(self, path: Path) -> Item:
        result = Item({}, Place(path))
        if all(tree.value is None for _, tree in self.trees.values()):
            fix = "Write a starter file with `fdl-deploy init`."
            self.report.add(Place(path), "empty-file", "The file is empty.", fix, WARNING)
        for file, tree in self.trees.values():
            if tree.value is not None:
                result = merge(result, tree)
            elif result.value and not file.name.startswith("fdl.deploy."):
                cause = "This file is empty, which erases all that lies under it, as in floDl."
                self.report.add(Place(file), "empty-file", cause, "Write {} to change nothing.", WARNING)
                result = Item({}, Place(file))
        return result


def is_subcommand(file: Path) -> bool:
    try:
        tree = read_tree(file, Report())
    except Unreadable:
        return False
    return isinstance(tree.value, dict) and not SUBCOMMAND_KEYS.isdisjoint(tree.value)


def farm_without_recipe(path: Path) -> Farm | None:
    """The wizard keeps a farm's folder out of git, so a clone of the project has only the overlay."""
    overlay = _OVERLAY.fullmatch(path.name)
    if overlay and HEADER in read_bytes(path, 200) and not (farm := Farm(path.parent, overlay[1])).exists():
        return farm
    return None


def chosen_overlay(env: str | None) -> str:
    """The name that --env or else FDL_ENV gives. Empty for none."""
    return (env or os.environ.get("FDL_ENV", "")).strip()


def _files(folder: Path, stem: str) -> list[Path]:
    return [file for suffix in SUFFIXES if os.path.isfile(file := folder / (stem + suffix))]


def _overlays(folder: Path, env: str) -> list[Path]:
    return _files(folder, f"fdl.{env}") if env and "/" not in env else []


def find_cluster_file(start: Path, env: str | None = None) -> Path | None:
    """The nearest cluster file in `start` or above it; in a clone, the one in inventory/.

    The chosen overlay is itself the file if it is a farm's, or if its folder has no other.
    """
    start, env = Path(os.path.abspath(start)), chosen_overlay(env)
    for folder in (start, *start.parents):
        overlays = _overlays(folder, env)
        if overlays and Farm(folder, env).exists():
            return overlays[0]
        for place in (folder, folder / "inventory"):
            for name in NAMES:
                if os.path.isfile(place / name):
                    return place / name
        if overlays and not any(map(is_subcommand, _files(folder, "fdl"))):
            return overlays[0]
    return None


def file_for_farm(path: Path, env: str | None) -> Path:
    """The farm's overlay in place of an fdl.deploy.yml that only lists its hosts. Else `path` itself."""
    overlay, env = _OVERLAY.fullmatch(path.name), chosen_overlay(env)
    alone = overlay and overlay[1] == "deploy" and not _files(path.parent, "fdl.cluster")
    overlays = _overlays(path.parent, env)
    return overlays[0] if alone and overlays and Farm(path.parent, env).exists() else path


def find_join_file(start: Path, env: str | None) -> Path | None:
    """As floDl's `join` does, the nearest fdl.yml that is no sub-command's.

    To floDl, fdl.cluster.yml is the overlay named `cluster`. It wins here unless another is chosen.
    """
    start = Path(os.path.abspath(start))
    stems = ("fdl.cluster", "fdl") if chosen_overlay(env) in ("", "cluster") else ("fdl", "fdl.cluster")
    for folder in (start, *start.parents):
        for file in (file for stem in stems for file in _files(folder, stem)):
            if not is_subcommand(file):
                return file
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
