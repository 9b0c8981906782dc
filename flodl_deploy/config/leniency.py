"""Which faults leave no doubt about a file's cluster and hosts. `down` and `status` run despite those."""

from __future__ import annotations

from .schema import Document, Schema, child, cluster_schema
from .syntax import Item, Keys
from .values import closest

# The keys that decide which cluster is meant, on which hosts and as whom. `*` is any name or number.
_DECIDING = [
    tuple(keys.split("."))
    for keys in (
        "inherit-from",
        *(f"deploy.{key}" for key in ("name", "workload", "controller", "port", "ssh_config")),
        "deploy.standby_controller",
        *(f"deploy{host}.{key}" for host in ("", ".hosts.*") for key in ("home", "user", "become")),
        *(f"deploy.hosts.*.{key}" for key in ("ssh", "address")),
        *(
            f"cluster.{key}"
            for key in ("controller.host", "controller.port", "workers.*.host", "workers.*.ssh")
        ),
        *(
            f"{block}.{key}"
            for block in ("pipeline", "pipelines.*")
            for key in ("nodes.*.addr", "nodes.*.ssh", "discover.ssh_hosts", "discover.port")
        ),
    )
]
# The blocks around those keys, and the recipes: to have one decides the workload.
_BLOCKS = {("join",), ("deploy", "hosts", "*", "join")}
_BLOCKS |= {keys[:length] for keys in _DECIDING for length in range(1, len(keys))}
_NAMES = {keys[-1] for keys in (*_DECIDING, *_BLOCKS)} - {"*"}


def is_harmless(doc: Document, tree: Item, code: str, keys: Keys) -> bool:
    if code == "duplicate-key":
        return keys[-1] not in _NAMES
    if _decides(keys) or code == "outdated-key" or keys in (("pipeline",), ("pipelines",)):
        return False
    if keys[:2] == ("deploy", "hosts") and keys[2:3] and keys[2] in _keys_of(keys[:3]):
        return False  # a host's key, indented as if it were a host
    if doc.get(*keys):  # a rule objects to it, and it was read whole
        return True
    if _is_block(keys) or _holds_a_name(_item_at(tree, keys)):
        return False
    if code != "unknown-key":
        return True
    return not (_may_mean_one(doc, keys[:-1], str(keys[-1])) or _may_be_a_host(keys, _item_at(tree, keys)))


def _matches(keys: Keys, pattern: tuple[str, ...]) -> bool:
    return len(keys) == len(pattern) and all(
        part in ("*", key) for key, part in zip(keys, pattern, strict=True)
    )


def _decides(keys: Keys) -> bool:
    return any(_matches(keys[: len(pattern)], pattern) for pattern in _DECIDING)


def _is_block(keys: Keys) -> bool:
    return any(_matches(keys, pattern) for pattern in _BLOCKS)


def _keys_of(block: Keys) -> list[str]:
    schema: Schema = cluster_schema()
    for step in block:
        schema = child(schema, step) or {}
    return list(schema.get("properties", ()))


def _may_mean_one(doc: Document, parent: Keys, key: str) -> bool:
    """Whether an unknown key may be a deciding one: wrongly indented, misspelt, or under a longer name."""
    known = _keys_of(parent)
    deciding = [name for name in known if _decides((*parent, name)) or _is_block((*parent, name))]
    longer = any(name in key.lower() and not doc.given(*parent, name) for name in deciding)
    return key in _NAMES or closest(key, known) in deciding or longer


def _may_be_a_host(keys: Keys, item: Item | None) -> bool:
    """Whether an unknown key looks like an entry of deploy.hosts that lacks its indentation."""
    entry = (item and item.value) or {}
    fits = isinstance(entry, dict) and entry.keys() <= set(_keys_of(("deploy", "hosts", "any")))
    return fits and keys[:-1] in ((), ("deploy",))


def _item_at(item: Item, keys: Keys) -> Item | None:
    for key in keys:
        if isinstance(item.value, dict) and key in item.value:
            item = item.value[str(key)]
        elif isinstance(item.value, list) and isinstance(key, int):
            item = item.value[key]
        else:
            return None
    return item


def _holds_a_name(item: Item | None) -> bool:
    """A block that was not read may have swallowed a deciding key."""
    value = item.value if item else None
    if isinstance(value, dict):
        return not _NAMES.isdisjoint(value) or any(map(_holds_a_name, value.values()))
    return isinstance(value, list) and any(map(_holds_a_name, value))
