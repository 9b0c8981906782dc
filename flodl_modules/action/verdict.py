"""Compares the hosts that finished with those that were asked for, and says where each stands."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ansible.utils.display import Display

from flodl_deploy.config import Cluster
from flodl_deploy.fleet.roster import with_departed
from flodl_deploy.planning.run_report import judge_run
from flodl_modules.module_utils.base.address import is_public, resolve
from flodl_modules.module_utils.base.findings import Finding, refuse
from flodl_modules.plugin_utils.action import plain
from flodl_modules.plugin_utils.forecast import foreseen, noted, restarts_note
from flodl_modules.plugin_utils.reach import keep_access
from flodl_modules.plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    def act(self) -> dict[str, Any]:
        dead = self.fact(self.name, "flodl_agenda")["dead"]  # they have failed the run already
        playing = [str(name) for name in self.variables["ansible_play_hosts_all"] if name not in dead]
        finished = {*self.variables["ansible_play_hosts"], *self.plan["left_out"]}
        if lost := [name for name in playing if name not in finished]:
            raise refuse("not-joined", f"{', '.join(lost)} did not finish.", "See the errors above.")
        rows = [self._on_network(self._row(name)) for name in playing]
        for row in rows:
            unused = (node for node in self.plan["unused"] if node["host"] == row["host"])
            row["notes"] += [f"{node['addr']} is unused: {node['reason']}" for node in unused]
            row["notes"] += [
                f"set aside until you delete it, as it was not what we wrote: {file}"
                for file in dict.fromkeys(noted(row["host"], "saved"))
            ]
        rows += [{"host": name, "state": "failed", "notes": []} for name in dead]
        rows = foreseen(rows) if self._task.check_mode else rows
        roster = [self.fact(self.name, task) for task in ("flodl_roster", "flodl_retired")]
        rows = with_departed(rows, roster, check=self._task.check_mode)
        result: dict[str, Any] = {
            "hosts": rows,
            "serving": False,
            "notes": restarts_note(rows) if self._task.check_mode else [],
            "pending": [name for name in playing if self._is_pending(name)],
            "advice": self.plan["advice"],
        }
        traits = self.cluster.traits
        if traits.serves and self.plan["hosts"] and not self._task.check_mode:
            self._check_pipeline(result)
        elif traits.has_runs and self.plan["until"] != "ready" and not self._task.check_mode:
            self._check_run(result, playing)
        if result["pending"]:
            hosts = ", ".join(result["pending"])
            result["notes"].append(
                f"pending on {hosts}, where a job runs; `fdl-deploy up --force` applies it now"
            )
        for addr in self.plan.get("retired", ()):
            result["notes"].append(f"{addr} is retired; `fdl-deploy drain --undo {addr}` takes it back")
        lines = ["; ".join([f"{row['host']}: {row['state']}", *row["notes"]]) for row in rows]
        Display().display("\n".join([*lines, *result["notes"]]))
        return result

    def _is_pending(self, name: str) -> bool:
        if self.cluster.traits.serves or self.plan["until"] == "ready":
            return False
        if name in self.plan["hosts"]:
            return bool((self._reached(name) or {}).get("pending"))
        return not self.plan["force"] and bool(self.fact(name, "flodl_survey").get("training"))

    def _row(self, name: str) -> dict[str, Any]:
        work = self.plan["hosts"].get(name)
        if work is None:
            return {
                "host": name,
                "state": "skipped" if name in self.plan["left_out"] else "ready",
                "notes": [],
            }
        findings = map(Finding.from_json, self.fact(name, "flodl_survey")["findings"])
        notes = [f"{finding.cause} {finding.fix}" for finding in findings]
        if self._task.check_mode:
            return {"host": name, "state": "unchanged", "notes": notes}
        reached = self._reached(name)
        if not reached and self.plan["until"] != "ready":
            raise refuse("not-joined", f"The controller was never asked about {name}.", "Run the whole play.")
        state = reached["state"] if reached else self.plan["until"]
        return {"host": name, "state": state, "notes": [*(reached or {}).get("notes", ()), *notes]}

    def _reached(self, name: str) -> Any:
        """What the wait for a host found, or else its survey."""
        seen = plain(self.variables["flodl_agenda"]["standing"].get(name))
        return seen or self.fact(name, "flodl_joined") or self.fact(name, "flodl_admitted")

    def _check_run(self, result: dict[str, Any], playing: list[str]) -> None:
        """Each host saw the run when it was listed. A failed one may since have made way for a new one."""
        keep_access(self)
        seen = [(self._reached(name) or {}).get("run") for name in playing]
        if latest := max(filter(None, seen), key=lambda state: state["age_secs"], default=None):
            if latest["phase"] == "failed" and "flodl_run" in self.variables:
                return  # `fdl-deploy run` begins the next, or shows how its own has failed
            result["notes"].append(judge_run(latest, discovery=self.cluster.admission.discovery))

    def _on_network(self, row: dict[str, Any]) -> dict[str, Any]:
        joined = self.fact(row["host"], "flodl_network_hub") or self.fact(row["host"], "flodl_network_spoke")
        if joined and not self._task.check_mode:
            return {**row, "notes": [f"private address {joined['status']['address']}", *row["notes"]]}
        return row

    def _check_pipeline(self, result: dict[str, Any]) -> None:
        if self.plan["until"] != "ready":
            keep_access(self)
        if self.plan["until"] != "joined":
            return
        witness = self.plan["witness"]
        assert witness
        answer = self.fact(witness, "flodl_answer")
        result["serving"] = bool(answer) and "awaits" not in answer
        absent = self.fact(witness, "flodl_joined")["absent"]
        outside = [name for name in absent if name not in self.plan["hosts"]]
        if result["serving"]:
            for one in answer["pipelines"]:
                result["notes"] += _serving_notes(one, answer["pipelines"])
            assert self.cluster.controller
            url = self.cluster.controller.url
            if any(map(is_public, resolve(self.cluster.controller.address))):
                url = url.replace("http", "https", 1)
            result["notes"].append(f"dashboard: {url}/  API: {url}/v1  key: `fdl-deploy key`")
            if self.cluster.controller.standby:
                result["notes"].append(standby_note(self.cluster, answer["cut_off"], self.plan["hosts"]))
            if self.cluster.network:
                result["notes"].append("that address is private: `fdl-deploy key` gives an ssh tunnel to it")
        elif answer:
            note = "not serving yet: it waits for nodes that dial in, and has {} of {}"
            result["notes"].append(note.format(*answer["awaits"]))
        elif outside:
            result["notes"].append(f"not serving yet: it waits for {', '.join(outside)}, outside --limit")
        else:
            raise refuse("not-serving", "No token has passed through the pipeline.", "Run the whole play.")


def standby_note(cluster: Cluster, cut_off: Sequence[str], deployed: Collection[str]) -> str:
    """Refuses where a controller does not reach the other, unless --limit has left one of them out."""
    first = cluster.controller
    assert first and first.standby
    if not cut_off:
        return f"the same at the standby controller, {first.standby.address}"
    if outside := [one.host for one in first.each if one.host not in deployed]:
        return f"the two controllers do not reach each other; {', '.join(outside)} is outside --limit"
    cause = (
        f"The model is served, but the controller at {' and '.join(cut_off)} does not answer or does not "
        "reach the other one, so only one address takes requests."
    )
    fix = f"Let {first.host} and {first.standby.host} through to each other's port {first.port}."
    raise refuse("controller-unreachable", cause, fix)


def _serving_notes(pipeline: Mapping[str, Any], pipelines: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    stages, name, names = pipeline["stages"], pipeline["model"]["name"], pipeline["names"]
    copies = sum(names[0] in one["names"] for one in pipelines)
    which = f" as {', '.join(names)}" * (names != [name]) + f" (copy {pipeline['copy']})" * (copies > 1)
    yield f"{name} answers{which} through {len(stages)} stage{'s' * (len(stages) > 1)}"
    if not pipeline["as_planned"]:
        now = ", ".join(f"{stage['addr']} has {stage['layers']}" for stage in stages)
        yield f"a failover is in force ({now}); `fdl-deploy failback` ends it"
