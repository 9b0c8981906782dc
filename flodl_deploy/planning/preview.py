"""What `--diff` shows of a plan: a release's settings without their secrets, and the files to send."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import yaml

from flodl_modules.module_utils.base.diffs import MASK, Diff, diff_of
from flodl_modules.module_utils.base.records import Manifest, Survey

from ..config import Cluster
from ..config.tokens import SECRET_NAME, masked

HIDDEN = ("token", "api_key_check")  # as are all variables, whatever their names
DERIVED = ("format", "key", "placement", "config")  # long, and they follow from the rest


def settings_diff(cluster: Cluster, before: Manifest | None, after: Manifest) -> list[Diff]:
    texts = (
        yaml.safe_dump(masked(_shown(new, old), cluster.tokens), default_flow_style=False, allow_unicode=True)
        if new
        else ""
        for new, old in ((before, before), (after, before))
    )
    return diff_of("the release's settings", *texts)


def _shown(value: Any, old: Any, secret: bool = False) -> Any:
    """A secret that differs from the one at its place in `old` says so."""
    if isinstance(value, Mapping):
        olds = old if isinstance(old, Mapping) else {}
        return {
            # Under another name, or `masked` would blank the word "new".
            "cluster token" if key == "token" else "variables" if key == "env" else key: _shown(
                item, olds.get(key), secret or key == "env" or key in HIDDEN
            )
            for key, item in value.items()
            if secret or key not in DERIVED
        }
    if secret and value is not None:
        return MASK if value == old else f"{MASK} (new)"
    if isinstance(value, list):
        return [_argument(item, previous) for previous, item in zip(["", *value], value, strict=False)]
    return value


def _argument(item: Any, previous: Any) -> Any:
    """Hides the value in `--api-key X` and in `--password=X`."""
    if not isinstance(item, str):
        return _shown(item, None)
    name, equals, _ = item.partition("=")
    if equals and SECRET_NAME.search(name.replace("-", "_")):
        return f"{name}={MASK}"
    flag = isinstance(previous, str) and previous.startswith("-") and "=" not in previous
    return MASK if flag and SECRET_NAME.search(previous.replace("-", "_")) else item


def files_diff(place: str, names: list[str]) -> list[Diff]:
    return diff_of(place, "", "".join(f"{name}\n" for name in names))


def remaking(verb: str, name: str, what: str, survey: Survey) -> str:
    """The step that gives a host the release or the environment of that name."""
    damage = survey["damage"].get(name)
    return f"restore {what}: {damage}" if damage else f"{verb} {what}"
