"""Surveys a host. Delegated, it looks at a host outside --limit, whose silence is no failure."""

from __future__ import annotations

from typing import Any

from ..module_utils.findings import Refusal
from ..module_utils.proof import fingerprint
from ..module_utils.release import TOKEN
from ..plugin_utils.cluster_token import given_token
from ..plugin_utils.control import Records
from ..plugin_utils.probe.deadline import deadline
from ..plugin_utils.probe.needs import Options, request_for
from ..plugin_utils.probe.skipping import reason_of, skipping
from ..plugin_utils.site_action import SiteAction

OUTSIDE_LIMIT = 90.0


class ActionModule(SiteAction):
    MODULE = "survey"

    def act(self) -> dict[str, Any]:
        if not self.has_file:
            return self.on_site()
        if self.cluster.workload is None or (self._task.delegate_to and not self.cluster.pipeline):
            return {}
        if not self._task.delegate_to:
            return self._survey_optional() if self.host.optional else self._survey()
        try:
            request = request_for(self.cluster, self.host, Options(), dialled=None)
            with deadline(OUTSIDE_LIMIT, self.name):
                return {"report": self.call("probe", request=request)["report"], **self._survey()}
        except Refusal as refusal:
            self.say(f"outside --limit and not surveyed: {refusal.findings[0].cause}")
            return {}

    def _survey_optional(self) -> dict[str, Any]:
        """A discovered host that has failed its probe, or fails now, answers with the reason."""
        if reason := reason_of(self.fact(self.name, "flodl_report")):
            return {"left_out": reason.to_json()}
        try:
            return self._survey()
        except Refusal as refusal:
            return {"left_out": skipping(self.name, refusal.findings[0]).to_json()}

    def _survey(self) -> dict[str, Any]:
        nodes = [{"port": node.port, "ckpt_dir": node.ckpt_dir} for node in self.cluster.nodes_on(self.name)]
        controller, pipeline = self.cluster.controller, self.cluster.pipeline
        if controller and controller.host == self.name and pipeline and pipeline.serve_weights:
            nodes.append({"port": controller.port, "ckpt_dir": ""})
        survey = self.on_site(nodes=nodes)
        has_token = survey["active"] in survey["releases"] and survey["manifest"]["token"]
        if (
            self.cluster.workload in ("pipeline", "torch")
            and has_token
            and not given_token(self.cluster, self.variables, self._loader)
        ):
            self._adopt_token(survey)
        return survey

    def _adopt_token(self, survey: dict[str, Any]) -> None:
        """A second control node takes over a running cluster's token, instead of changing it."""
        records = Records.of(self.cluster)
        kept = records.token()
        decides = self.cluster.controller is not None and self.cluster.controller.host == self.name
        if kept is None or (decides and fingerprint(kept) != survey["manifest"]["token"]):
            token = self.courier(survey).read(f"{survey['home']['path']}/current/{TOKEN}")
            records.keep_token(token.strip(), replace=decides)
