"""Makes the plan, once, from every host's probe and survey."""

from __future__ import annotations

from typing import Any

from ansible.utils.display import Display

from flodl_deploy.config import unsupported
from flodl_deploy.planning.cohort import plan_cohort, require_whole
from flodl_deploy.planning.kept import retired_before, with_retired
from flodl_deploy.planning.plan import Planner
from flodl_deploy.planning.records import Plan
from flodl_deploy.planning.redeploy import fallback, forced, require_generated, require_same_token
from flodl_deploy.planning.training import plan_training
from flodl_modules.module_utils.base.findings import Finding, Refusal
from flodl_modules.module_utils.base.proof import api_key_check, client_key, fingerprint
from flodl_modules.module_utils.base.records import Surveys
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
            "units": [],
            "slots": 0,
            "witness": None,
            "last": None,
            "until": "ready",
        }
        if is_set(self.variables, "flodl_new_token"):
            require_generated(
                self.cluster, given=bool(given_token(self.cluster, self.variables, self._loader))
            )
        surveys = self._surveys()
        if self.cluster.workload == "pipeline":
            token = cluster_token(self.cluster, self.variables, self._loader)
            api_key = given_api_key(self.cluster, self.variables, self._loader)
            check = api_key and api_key_check(client_key(token), api_key)
            given_certificate(self.cluster, self._loader)  # refused now, before any host changes
            planner = self._planner()
            try:
                plan |= planner.plan(fingerprint(token), check)
                plan["until"] = self.cluster.until or "joined"
            except Refusal as refusal:
                if refusal.findings[0].code != "unreachable" or not self._has_dead_host():
                    raise
                plan.update(planner.environments())
            if self.fact(self.name, "flodl_drain") and "keeps_controller" in plan:
                plan["retired_before"] = retired_before(self.cluster, planner.surveys)
        elif self.cluster.workload == "torch":
            token = fingerprint(cluster_token(self.cluster, self.variables, self._loader))
            require_same_token(surveys, token, self.fact(self.name, "flodl_file")["outside"])
            plan |= plan_cohort(self.cluster, surveys, token)
            plan["until"] = self.cluster.until or "joined"
            require_whole(self.cluster, plan["hosts"], self._outsiders(), token)
        elif self.cluster.workload == "flodl":
            given = given_token(self.cluster, self.variables, self._loader)
            training = plan_training(self.cluster, surveys, given and fingerprint(given))
            plan |= training
            plan["until"] = self.cluster.until or "open window"
        plan["force"] = is_set(self.variables, "flodl_force")
        plan["fallback"] = fallback(self.cluster, plan, surveys)
        if plan["force"]:
            plan["switching"] = forced(plan, surveys)
        return {**plan, "workload": self.cluster.workload}

    def _has_dead_host(self) -> bool:
        return any(
            "dead" in self.fact(name, "flodl_survey") for name in self.variables["ansible_play_hosts_all"]
        )

    def _surveys(self) -> Surveys:
        return {str(name): self.fact(name, "flodl_survey") for name in self.variables["ansible_play_hosts"]}

    def _outsiders(self) -> Surveys:
        """The surveys of the hosts outside --limit that answered."""
        results = (self.fact(self.name, "flodl_outsiders") or {}).get("results", ())
        return {found["item"]: found for found in results if "report" in found}

    def _planner(self) -> Planner:
        playing = [str(name) for name in self.variables["ansible_play_hosts"]]
        reports = {name: self.fact(name, "flodl_report") for name in playing}
        surveys = {name: self.fact(name, "flodl_survey") for name in playing}
        for name, found in self._outsiders().items():
            reports[name], surveys[name] = found["report"], found
        ended = (str(name) for name in self.variables["ansible_play_hosts_all"] if name not in playing)
        reasons = {name: (self.fact(name, "flodl_survey") or {}).get("left_out") for name in ended}
        orders = self.fact(self.name, "flodl_drain") or {}
        return Planner(
            with_retired(self.cluster, surveys, orders),
            reports,
            surveys,
            playing,
            lambda text: self.say(text, host="control node"),
            left_out={name: Finding.from_json(reason) for name, reason in reasons.items() if reason},
            scratch=self.scratch,
        )
