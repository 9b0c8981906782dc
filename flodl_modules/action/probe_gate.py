"""Fails a red host. A task that fails sets no fact, so this is apart from the one that sets the report."""

from __future__ import annotations

from typing import Any

from flodl_deploy.planning.skipping import is_dead
from flodl_deploy.probe.needs import without_mendable
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.records import Report
from flodl_modules.module_utils.probe.report import errors_of
from flodl_modules.plugin_utils.action import ClusterAction, plain


def errors_before_deploy(action: ClusterAction, report: Report) -> list[Finding]:
    """The errors at which a deploy stops, as it cannot mend them."""
    network = action.cluster.network is not None and "flodl_network_spoke" not in action.variables
    return errors_of(without_mendable(report, action.host, network=network))


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        report = plain(self.variables["ansible_facts"]["flodl_report"])
        if self._task.args.get("spare_dead") and is_dead(report) and self._another_answers():
            return {}
        before_deploy = self._task.args.get("before_deploy") and self.has_file
        errors = errors_before_deploy(self, report) if before_deploy else errors_of(report)
        if errors:
            raise Refusal(errors)
        return {}

    def _another_answers(self) -> bool:
        reports = (self.fact(name, "flodl_report") for name in self.variables["ansible_play_hosts"])
        return any(not (is_dead(report) or report["left_out"]) for report in reports)
