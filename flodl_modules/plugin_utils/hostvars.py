"""Ansible's `hostvars`, remembered for one task.

Ansible gathers all of a host's variables anew at each look, in about 5 ms, and then searches the value for
templates. A task that reads several variables of every host would take seconds in a large cluster.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

# Large results of our own tasks, which hold no template.
RESULTS = (
    "ansible_facts",
    "flodl_agenda",
    "flodl_libtorch_result",
    "flodl_outsiders",
    "flodl_plan",
    "flodl_probe_survey",
    "flodl_report",
    "flodl_survey",
)


class Hostvars(dict[str, "HostVariables"]):
    """Fills itself on demand, so ask it by name only."""

    def __init__(self, hostvars: Any) -> None:
        self._hostvars = hostvars

    def __contains__(self, host: object) -> bool:
        return host in self._hostvars

    def __missing__(self, host: str) -> HostVariables:
        return self.setdefault(host, HostVariables(self._hostvars, host))


class HostVariables(Mapping[str, Any]):
    def __init__(self, hostvars: Any, host: str) -> None:
        self._hostvars, self._host, self._raw = hostvars, host, hostvars.raw_get(host)

    @cached_property
    def _templated(self) -> Any:
        return self._hostvars[self._host]

    def __getitem__(self, name: str) -> Any:
        value = self._raw[name]
        literal = isinstance(value, int) or (isinstance(value, str) and "{" not in value)
        return value if literal or name in RESULTS else self._templated[name]

    def __contains__(self, name: object) -> bool:
        return name in self._raw

    def __iter__(self) -> Iterator[str]:
        yield from self._raw

    def __len__(self) -> int:
        return len(self._raw)
