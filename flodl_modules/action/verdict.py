"""Compares the hosts that finished with those that were asked for, and says where each stands."""

from __future__ import annotations

import shlex
from typing import Any

from ansible import context
from ansible.utils.display import Display

from ..module_utils.findings import Finding, refuse
from ..module_utils.proof import client_key
from ..plugin_utils.cluster_token import cluster_token
from ..plugin_utils.control import Records
from ..plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    def act(self) -> dict[str, Any]:
        playing = [str(name) for name in self.variables["ansible_play_hosts_all"]]
        if lost := [name for name in playing if name not in self.variables["ansible_play_hosts"]]:
            raise refuse("not-joined", f"{', '.join(lost)} did not finish.", "See the errors above.")
        rows = [self._row(name) for name in playing]
        result: dict[str, Any] = {"hosts": rows, "serving": False, "notes": []}
        if self.plan["workload"] == "pipeline" and self.plan["hosts"] and not self._task.check_mode:
            self._check_pipeline(result)
        lines = ["; ".join([f"{row['host']}: {row['state']}", *row["notes"]]) for row in rows]
        Display().display("\n".join([*lines, *result["notes"]]))
        return result

    def _row(self, name: str) -> dict[str, Any]:
        work = self.plan["hosts"].get(name)
        if work is None:
            return {"host": name, "state": "ready", "notes": []}
        findings = map(Finding.from_json, self.fact(name, "flodl_survey")["findings"])
        notes = [f"{finding.cause} {finding.fix}" for finding in findings]
        if self._task.check_mode:
            steps = work["prepare"] + (work["activate"] if self.plan["until"] != "ready" else [])
            return {"host": name, "state": "differs" if steps else "unchanged", "notes": [*steps, *notes]}
        reached = self.fact(name, "flodl_joined") or self.fact(name, "flodl_admitted")
        unasked = ("ready", "dialing") if self.plan["workload"] == "pipeline" else ("ready",)
        if not reached and self.plan["until"] not in unasked:
            raise refuse("not-joined", f"The controller was never asked about {name}.", "Run the whole play.")
        state = reached["state"] if reached else self.plan["until"]
        return {"host": name, "state": state, "notes": [*(reached or {}).get("notes", ()), *notes]}

    def _check_pipeline(self, result: dict[str, Any]) -> None:
        if self.plan["until"] != "ready":
            self._keep_access()
        if self.plan["until"] != "joined":
            return
        result["serving"] = any(self.fact(name, "flodl_answer") for name in self.plan["hosts"])
        absent = self.fact(self.plan["witness"], "flodl_joined")["absent"]
        outside = [name for name in absent if name not in self.plan["hosts"]]
        if result["serving"]:
            result["notes"].append(
                f"{self.plan['model']['name']} answers through {len(self.plan['stages'])} stage(s)"
            )
        elif outside:
            result["notes"].append(f"not serving yet: it waits for {', '.join(outside)}, outside --limit")
        else:
            raise refuse("not-serving", "No token has passed through the pipeline.", "Run the whole play.")

    def _keep_access(self) -> None:
        """So that `status` and `generate` reach the controller as this run did, without Ansible or Vault."""
        assert self.cluster.controller
        name = self.cluster.controller.host
        key = client_key(cluster_token(self.cluster, self.variables, self._loader))
        survey = self.fact(name, "flodl_survey")
        local = self.fact(name, "ansible_connection") == "local"
        Records.of(self.cluster).keep_access(
            None if local else self._ssh(name), survey["python"] if survey else "python3", key
        )

    def _ssh(self, name: str) -> list[str]:
        def setting(*names: str, flag: str = "") -> Any:
            values = (self.fact(name, f"ansible_{spelling}") for spelling in names)
            return next(filter(None, values), context.CLIARGS.get(flag))

        arguments = shlex.split(
            f"{setting('ssh_common_args') or ''} {setting('ssh_extra_args', flag='ssh_extra_args') or ''}"
        )
        for option, value in (
            ("-l", setting("ssh_user", "user", flag="remote_user")),
            ("-p", setting("ssh_port", "port")),
            ("-i", setting("ssh_private_key_file", "private_key_file", flag="private_key_file")),
        ):
            arguments += [option, str(value)] if value else []
        return [*arguments, "--", setting("ssh_host", "host") or name]
