"""Sends a host the files of its release, and has it write the release."""

from __future__ import annotations

from typing import Any

from ..module_utils.files import canonical
from ..module_utils.release import TOKEN
from ..plugin_utils.cluster_token import cluster_token
from ..plugin_utils.models.source import Source
from ..plugin_utils.parcel import Parcel, Span
from ..plugin_utils.planning.preview import settings_diff
from ..plugin_utils.site_action import SiteAction
from ..plugin_utils.supply.app import app_parcel


class ActionModule(SiteAction):
    MODULE = "release"

    def act(self) -> dict[str, Any]:
        if "manifest" in self._task.args:
            return self.on_site()
        if not self.work.get("stage"):
            return {}
        manifest = self.work["manifest"]
        diff = settings_diff(self.cluster, self.survey["manifest"], manifest) if self._task.diff else []
        due = {"changed": True, "steps": self.work["steps"]["release"], "diff": diff}
        if self._task.check_mode:
            return due
        parcels = [app_parcel()]
        if manifest["token"]:
            parcels.append(
                Parcel.of(TOKEN, [cluster_token(self.cluster, self.variables, self._loader).encode()])
            )
        if manifest["model_files"]:
            folder = Source.open(self.cluster, self.say, self.plan["model"]["commit"]).model.folder
            for name, sha256 in manifest["model_files"].items():
                parcels.append(Parcel.of(f"model/{name}", [Span.whole(folder / name)], sha256))
        self.courier(self.survey).send(self.survey["home"]["incoming"], parcels)
        return due | self.on_site(
            manifest=canonical(manifest), files={parcel.name: parcel.sha256 for parcel in parcels}
        )
