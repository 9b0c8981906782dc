"""The base of a bake's actions."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ansible.module_utils.parsing.convert_bool import boolean

from flodl_deploy.image.builders import check_sealable
from flodl_deploy.image.design import Design

from ..module_utils.base.findings import refuse
from .site_action import SiteAction
from .source_file import cluster_at


class ImageAction(SiteAction):
    @cached_property
    def design(self) -> Design:
        return Design(self.cluster, self.host, self.say, self.scratch)

    @cached_property
    def builder(self) -> dict[str, Any]:
        if "flodl_builder" not in self.variables:
            fix = "Run the role flodl.cluster.image."
            raise refuse("no-plan", "This task needs the result of the bake's first.", fix, permanent=True)
        return dict(self.fact(self.name, "flodl_builder"))

    def flag(self, name: str) -> bool:
        try:
            return bool(boolean(self._task.args.get(name, False)))
        except TypeError:
            cause = f"{name} is {self._task.args[name]!r}."
            raise refuse("bad-value", cause, "Use true or false.", permanent=True) from None

    def check_sealable(self) -> None:
        playing = [str(name) for name in self.variables["ansible_play_hosts_all"]]
        as_written = cluster_at(str(self.cluster.path))  # without the hosts that it takes from the inventory
        check_sealable(as_written, playing, limited="ansible_limit" in self.variables)

    def site(self) -> dict[str, Any]:
        return {"cluster": self.cluster.name, "home": self.host.home}
