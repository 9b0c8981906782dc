"""The workloads that there are, and their traits: one for each `flodl_deploy/workloads/*/workload.yml`.

The traits are data, so that the loader and `status` can ask them without importing a planner.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

FOLDER = Path(__file__).parents[1] / "workloads"


@dataclass(frozen=True)
class Traits:
    """What a `workload.yml` may state. Other code asks these, and never compares a workload's name."""

    name: str | None  # its folder's
    has_controller: bool = False  # one of ours admits its hosts. It has a token, which all must agree on.
    has_launcher: bool = False  # floDl's launcher admits its hosts
    has_runs: bool = False  # our controller forms numbered runs of a script, which outlast an agent's restart
    trains: bool = False  # its hosts follow a `join` recipe, and a deploy lets their job finish
    serves: bool = False  # it serves the models of a `pipeline` block
    parts: Sequence[str] = ()  # the roles that prepare a host before its release, in order
    services: Sequence[str] = ()  # the packages with a `__main__.py` that its zipapp holds
    keys: Mapping[str, Any] = field(default_factory=dict)  # its own under `deploy`, each with a JSON Schema

    @property
    def asks_hosts(self) -> bool:
        """Whether each host is asked how it stands, as no controller of ours speaks for them."""
        return self.name is not None and not self.has_controller

    @property
    def is_standalone(self) -> bool:
        """Whether nothing admits its hosts. One has joined when its service passes its own check."""
        return self.asks_hosts and not self.has_launcher


def _read(file: Path) -> Traits:
    stated = yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return Traits(file.parent.name, **stated)


WORKLOADS = {file.parent.name: _read(file) for file in sorted(FOLDER.glob("*/workload.yml"))}
# The hosts of a file that names none are prepared as for floDl, and run nothing.
NO_WORKLOAD = Traits(None, parts=WORKLOADS["flodl"].parts)


def traits_of(workload: str | None) -> Traits:
    return WORKLOADS[workload] if workload else NO_WORKLOAD
