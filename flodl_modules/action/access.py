"""Has a host make its keys and lists its far ends; then has it trust them and try its access."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flodl_deploy.access.lines import fallback, left_behind, line_for
from flodl_modules.module_utils.access.needs import Need, needs_of
from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.remote import Remote, parse_ssh
from flodl_modules.plugin_utils.forecast import after_groundwork
from flodl_modules.plugin_utils.recipe_action import RecipeAction

KEY_MAY_HELP = ("far-login-refused", "far-access-denied", "far-key-unknown")


class ActionModule(RecipeAction):
    def act(self) -> dict[str, Any]:
        join = self.join
        options = self.options(
            tunnel=self.tunnel,
            controller=join and join.controller,
            data_source=join and join.data_source,
            source=join and join.source and join.source.from_,
        )
        needs, grants = needs_of(options), options.pop("grants", None)
        if not needs:
            return {"skipped": True, "msg": "No other machine is named.", "ends": []}
        farm = self.cluster.farm if self.has_file else None
        key = farm and farm.key_for(options.get("identity_file"))
        secret = key.read_text() if key else options.pop("farm_key", None)
        if secret:
            options["farm_key_sha256"] = hashlib.sha256(secret.encode()).hexdigest()
        if grants is not None or options.get("step", "keys") != "keys":
            return self._finish(options, grants or [])
        result = self.call("access", **options, farm_key=None if self._task.check_mode else secret)
        return {**result, "ends": self._ends(needs, options, result)}

    def _ends(self, needs: Sequence[Need], options: Mapping[str, Any], made: Mapping[str, Any]) -> list[Any]:
        """One entry for each login. The file alone says where and what: the host gives only its keys."""
        ends: dict[Remote, dict[str, Any]] = {}
        for need in needs:
            user = need.remote.user or options.get("user") or _checked(made["user"])
            far = replace(need.remote, user=user, path="")
            if far not in ends:
                login = {"host": far.host, "user": user, "port": far.port, "via": self.inventory_host(far)}
                ends[far] = {**login, "lines": {}, "purposes": [], "trusted": made["trusted"], "folder": None}
            end = ends[far]
            end["purposes"].append(need.purpose)
            if need.purpose in made["unmade"]:
                end["unmade"] = [*end.get("unmade", ()), need.purpose]
            key = made["public_keys"].get(need.purpose)
            has_own_key = key or need.purpose in made["unmade"]
            if need.purpose == "data" and has_own_key and options.get("state") != "absent":
                end["folder"] = need.remote.path
            if key:
                line = line_for(need, key, options["cluster"], options["host"])
                if need.purpose == "tunnel" and made["forwards"]:
                    line = fallback(line)
                end["lines"][key] = "" if options.get("state") == "absent" else line
        return list(ends.values())

    def _finish(self, options: dict[str, Any], grants: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if refused := [Finding.from_json(grant["refusal"]) for grant in grants if grant["refusal"]]:
            raise Refusal(refused)
        by_purpose = {purpose: grant for grant in grants for purpose in grant["item"]["purposes"]}
        host_keys = {purpose: grant["host_keys"] for purpose, grant in by_purpose.items()}
        pending = self._task.check_mode and any(grant["changed"] for grant in grants)
        defaults = {"step": "trust" if pending else "try", "host_keys": host_keys}
        untried = {"changed": True, "steps": ["trust the far ends' host keys"]}  # there is no ssh yet
        result = after_groundwork(
            self._task, self.name, lambda: self.call("access", **{**defaults, **options}), untried
        )
        errors = []
        farm = self.cluster.farm if self.has_file and "farm_key_sha256" in options else None
        for purpose, found in result.pop("faults", {}).items():
            for finding in map(Finding.from_json, found):
                grant = by_purpose.get(purpose, {})
                if grant.get("failure") and grant["item"]["lines"] and finding.code in KEY_MAY_HELP:
                    finding = _for_its_admin(finding, grant, purpose)
                elif farm and finding.code == "far-login-refused":
                    fix = f"Authorize the farm's key there: `fdl join-config {farm.name} --install-key`."
                    finding = replace(finding, fix=fix)
                errors.append(finding)
        if errors:
            raise Refusal(errors)
        for grant in grants if options.get("state") == "absent" else ():
            if grant["failure"] and grant["item"]["lines"]:
                result["findings"].append(left_behind(grant).to_json())
        result["findings"] = [
            *result.get("findings", ()),
            *(one for grant in grants for one in grant["findings"]),
        ]
        return self.warn(result)


def _checked(user: str) -> str:
    try:
        return str(parse_ssh(f"{user}@host")["user"])
    except ValueError:
        cause = f"The service's user, {user!r}, cannot be an ssh login."
        raise refuse("bad-value", cause, "Name the user in the URL.", permanent=True) from None


def _for_its_admin(finding: Finding, grant: Mapping[str, Any], purpose: str) -> Finding:
    end = grant["item"]
    key, line = next((key, line) for key, line in end["lines"].items() if line.endswith(f":{purpose}"))
    cause = f"{finding.cause} The control node could not authorize the key: {grant['failure']}"
    fix = f"Have the admin of {end['host']} add this line to ~{end['user']}/.ssh/authorized_keys"
    if purpose == "data":
        fix += f", if that account holds only the data or has a ChrootDirectory:\n{fallback(line)}"
    elif purpose == "tunnel":
        fix += f", and set `AllowStreamLocalForwarding no` in sshd_config:\n{fallback(line)}"
    else:
        fix += f":\n{line}\nA git service takes it as a read-only deploy key:\n{key}"
    return replace(finding, cause=cause, fix=f"{finding.fix} {fix}" if "key-unknown" in finding.code else fix)
