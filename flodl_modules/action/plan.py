"""Makes the plan, once, from every host's probe and survey."""

from __future__ import annotations

from typing import Any

from ansible.utils.display import Display

from flodl_deploy.config import unsupported
from flodl_deploy.planning.records import Plan
from flodl_deploy.redeploy import fallback, forced, require_generated
from flodl_deploy.workloads import workload_of
from flodl_deploy.workloads.base import PlanInputs
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.plugin_utils.action import ClusterAction
from flodl_modules.plugin_utils.cluster_token import (
    cluster_token,
    given_api_key,
    given_certificate,
    given_token,
    is_set,
    token_warnings,
)


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        plan = self.make_plan()
        advice = map(Finding.from_json, plan["advice"])
        for finding in (*advice, *token_warnings(self.cluster, self.variables, self._loader)):
            Display().warning(str(finding))
        return dict(plan)

    def make_plan(self) -> Plan:
        if findings := unsupported(self.cluster):
            raise Refusal(findings, permanent=True)
        plan: Plan = {
            "stages": [],
            "unused": [],
            "left_out": [],
            "advice": [],
            "hosts": {},
            "switching": [],
            "pipelines": [],
            "witness": None,
            "last": None,
            "until": "ready",
        }
        if is_set(self.variables, "flodl_new_token"):
            require_generated(
                self.cluster, given=bool(given_token(self.cluster, self.variables, self._loader))
            )
        inputs = self._inputs()
        plan |= workload_of(self.cluster).plan(self.cluster, inputs)
        plan["force"] = is_set(self.variables, "flodl_force")
        plan["fallback"] = fallback(self.cluster, plan, inputs.surveys)
        if plan["force"]:
            plan["switching"] = forced(self.cluster, plan, inputs.surveys)
        return {**plan, "workload": self.cluster.workload}

    def _inputs(self) -> PlanInputs:
        cluster, traits = self.cluster, self.cluster.traits
        read_token = cluster_token if traits.has_controller else given_token
        token = read_token(cluster, self.variables, self._loader) if cluster.workload else None
        api_key = None
        if traits.serves:
            api_key = given_api_key(cluster, self.variables, self._loader)
            given_certificate(cluster, self._loader)  # refused now, before any host changes
        playing = [str(name) for name in self.variables["ansible_play_hosts"]]
        ended = (str(name) for name in self.variables["ansible_play_hosts_all"] if name not in playing)
        outsiders = (self.fact(self.name, "flodl_outsiders") or {}).get("results", ())
        return PlanInputs(
            surveys={name: self.fact(name, "flodl_survey") for name in playing},
            ended={name: survey for name in ended if (survey := self.fact(name, "flodl_survey"))},
            outside=(self.fact(self.name, "flodl_file") or {}).get("outside", []),
            outsiders={found["item"]: found for found in outsiders if "report" in found},
            report=lambda name: self.fact(name, "flodl_report"),
            token=token,
            api_key=api_key,
            drain=self.fact(self.name, "flodl_drain") or {},
            say=lambda text: self.say(text, host="control node"),
            scratch=self.scratch,
        )
