"""The base of the actions that only read a host: they also look where it was last deployed."""

from __future__ import annotations

from typing import Any

from flodl_deploy.fleet.roster import LocalRoster

from ..action import plain
from ..site_action import SiteAction
from .entries import asked_of, is_at


class DeployedAction(SiteAction):
    def has_found(self, result: dict[str, Any]) -> bool:
        raise NotImplementedError

    def act(self) -> dict[str, Any]:
        """The file's own place comes first, as another control node may have deployed the edit."""
        result = self.on_site()
        if self.has_found(result) or not self.has_file or not (earlier := self._earlier_site()):
            return result
        self.say("as last deployed: the cluster {cluster}, for {user} in {home}".format(**earlier))
        return {**self.on_site(**earlier), "cluster": earlier["cluster"]}

    def _earlier_site(self) -> dict[str, Any]:
        local = LocalRoster(self.cluster, plain(self.variables.get("ansible_inventory_sources") or []))
        local.follow_rename()
        variables = self.variables["hostvars"][self.name]
        entries = [
            entry for entry in local.roster.present_as(self.name) if is_at(entry, self.host, variables)
        ]
        if not entries or any(
            not one.former and one.asked == asked_of(self.host, variables) for one in entries
        ):
            return {}
        old = entries[0]
        return {"cluster": old.former or self.cluster.name, "home": old.home, "user": old.user}
