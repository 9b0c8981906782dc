"""After a failed switch: restores the old version, shows that it works, and fails the run, saying so."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from flodl_deploy.records import Records
from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.install.release import TOKEN
from flodl_modules.plugin_utils.cluster_token import given_token, is_set
from flodl_modules.plugin_utils.site_action import SiteAction

from .network import network_options

NAME_TAKEN = "already-joined"


class ActionModule(SiteAction):
    MODULE = "rollback"

    def act(self) -> dict[str, Any]:
        if not self.has_file:
            return self.warn(self.on_site())
        step = self._task.args.get("step", "switch")
        if step == "report":
            return self._report()
        if self._failures and all(one.code == NAME_TAKEN for one in self._failures):
            return {}  # the new version works, and the old one would be refused too
        try:
            return {"switch": self._switch, "join": self._join, "serve": self._serve}[step]()
        except Refusal as refusal:  # the other hosts must still get their turn
            return {"trouble": refusal.to_json()}

    @cached_property
    def _failures(self) -> list[Finding]:
        names = map(str, self.variables["ansible_play_hosts_all"])
        return [one for name in names for one in _findings(name, self.fact(name, "ansible_failed_result"))]

    def _call(self, module: str, **arguments: Any) -> dict[str, Any]:
        return self.call(module, **self.site_options, **arguments)

    def _switch(self) -> dict[str, Any]:
        if self.plan["fallback"]["hosts"][self.name] is None:
            return self.warn(self._call("services", state="absent"))
        result = self._call("rollback", force=self.plan["force"], stall=self.cluster.stall_timeout)
        if self.warn(result)["steps"]:
            self.say("restored the old version")
        if self.cluster.controller and self.cluster.controller.host == self.name and self._has_token:
            token = self._token()
            generated = not given_token(self.cluster, self.variables, self._loader)
            self._restore_network(token)
            Records.of(self.cluster).roll_back(token, generated=generated)
        return result

    @property
    def _has_token(self) -> bool:
        return self.cluster.traits.has_controller

    def _token(self) -> str:
        return self.uploader(self.survey).read(f"{self.survey['home']['path']}/current/{TOKEN}").strip()

    def _restore_network(self, token: str) -> None:
        if self.cluster.network:
            self._call("network", **network_options(self, token))

    def _join(self) -> dict[str, Any]:
        if self.cluster.network and self.cluster.controller and self.cluster.controller.host != self.name:
            self._restore_network(self._token())
        stall = self.cluster.stall_timeout
        if self.cluster.traits.serves:
            self._call("wait", until=self.plan["until"], stall=stall)
        elif self._switched(self.name).get("steps"):
            self._call("admission", until=self.cluster.until, stall=stall)
        return {}

    def _serve(self) -> dict[str, Any]:
        until = "serving" if self.plan["until"] == "joined" else "released"
        found = self._call("wait", until=until, stall=self.cluster.stall_timeout)["found"]
        return {"serving": "token_ids" in (found or {})}

    def _switched(self, name: str) -> dict[str, Any]:
        results = (self.fact(name, f"flodl_rollback_{turn}") for turn in ("first", "others", "last"))
        return next(filter(None, results), {})

    def _report(self) -> dict[str, Any]:
        names = [str(name) for name in self.variables["ansible_play_hosts_all"]]
        why = self._failures
        restored = [name for name in names if self._switched(name).get("steps")]
        results = [
            (name, result or {})
            for name in names
            for result in (self._switched(name), *(self.fact(name, f"flodl_rollback_{s}") for s in _CHECKS))
        ]
        troubles = [one for name, result in results for one in _findings(name, result.get("trouble"))]
        waits = [one for one in troubles if one.code == NAME_TAKEN]  # restored, for the next window
        troubles = [one for one in troubles if one not in waits]
        serving = any(result.get("serving") for _, result in results)
        if troubles:
            cause = "The new version did not come up, and the old one could not be brought back either."
            outcome = [
                Finding("rollback-failed", cause, "Mend the faults below, and deploy again."),
                *troubles,
            ]
        elif restored:
            cause = f"The new version did not come up. The old one was restored on {', '.join(restored)}"
            fix = "Mend the fault, or undo the change, and deploy again."
            if is_set(self.variables, "flodl_new_token"):
                fix += " The old token still holds: pass --new-token again."
            outcome = [Finding("rolled-back", cause + (", and it answers." if serving else "."), fix), *waits]
        else:
            outcome = []
        refusal = Refusal([*why, *outcome]) if why or outcome else refuse("task-failed", "See above.", "")
        rollback = {
            "restored": [] if troubles else restored,
            "serving": serving,
            "findings": [finding.to_json() for finding in outcome],
        }
        return {"failed": True, "msg": str(refusal), "rollback": rollback}


_CHECKS = ("join", "serve")


def _findings(host: str, result: Any) -> list[Finding]:
    """Those of a failed task's result, or of a refusal, with their host."""
    if not result:
        return []
    unforeseen = [{"code": "task-failed", "cause": result.get("msg"), "fix": "Run again with -v."}]
    found = result.get("refusal", result).get("findings", unforeseen)
    return [Finding(one["code"], f"On {host}: {one['cause']}", one["fix"]) for one in found]
