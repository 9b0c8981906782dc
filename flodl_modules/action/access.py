"""Has a host make its keys and lists its far ends; then has it trust them and try its access."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flodl_deploy.access.lines import fallback, left_behind, line_for
from flodl_modules.module_utils.access.needs import needs_of
from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.remote import Remote, parse_ssh
from flodl_modules.plugin_utils.action import ClusterAction, plain
from flodl_modules.plugin_utils.forecast import after_groundwork
from flodl_modules.plugin_utils.recipe import inventory_host, recipe_of, recipe_options

KEY_MAY_HELP = ("far-login-refused", "far-access-denied", "far-key-unknown")


def arguments(action: ClusterAction, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The module's arguments, from the file and a task's options. None where no other machine is named."""
    join, tunnel = recipe_of(action), None
    if join and (ssh := join.ssh):
        host = join_address(ssh.target, ssh.port) if ssh.port else ssh.target
        tunnel = f"{ssh.user}@{host}" if ssh.user else host
    options = recipe_options(
        action,
        given,
        tunnel=tunnel,
        controller=join and join.controller,
        data_source=join and join.data_source,
        source=join and join.source and join.source.from_,
    )
    if not needs_of(options):
        return None
    options.pop("farm_key", None)  # only the step that installs it sends it
    if secret := _farm_key(action, options, given):
        options["farm_key_sha256"] = hashlib.sha256(secret.encode()).hexdigest()
    return options


def _farm_key(action: ClusterAction, options: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    farm = action.cluster.farm if action.has_file else None
    key = farm and farm.key_for(options.get("identity_file"))
    return key.read_text() if key else plain(given.get("farm_key"))


def far_ends(action: ClusterAction, options: Mapping[str, Any], made: Mapping[str, Any]) -> list[Any]:
    """One entry for each login. The file alone says where and what: the host gives only its keys."""
    ends: dict[Remote, dict[str, Any]] = {}
    for need in needs_of(options):
        user = need.remote.user or options.get("user") or _checked(made["user"])
        far = replace(need.remote, user=user, path="")
        if far not in ends:
            login = {"host": far.host, "user": user, "port": far.port, "via": inventory_host(action, far)}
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


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        options = arguments(self, self._task.args)
        if options is None:
            return {"skipped": True, "msg": "No other machine is named.", "ends": []}
        grants = options.pop("grants", None)
        if grants is not None or options.get("step", "keys") != "keys":
            return self._finish(options, grants or [])
        secret = None if self._task.check_mode else _farm_key(self, options, self._task.args)
        result = self.call("access", **options, farm_key=secret)
        return {**result, "ends": far_ends(self, options, result)}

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
