"""The work of the module `access`, which the survey does too, in check mode."""

from __future__ import annotations

import contextlib
import os
import zipfile
from functools import partial
from typing import Any, Mapping

from ..access.keys import (
    ensure_farm_key,
    ensure_keys,
    ensure_known_hosts,
    making,
    public_keys,
    remove_keys,
    trusted_keys,
    try_access,
)
from ..access.needs import Need, needs_of
from ..base.files import canonical
from ..base.findings import ERROR
from ..base.installed import FAR_LINE, Record, begin
from ..base.layout import APP, Layout
from ..base.remote import key_file
from ..base.site import SITE_ARGUMENTS, Site

ARGUMENTS = {
    **SITE_ARGUMENTS,
    **{name: {"type": "str"} for name in ("tunnel", "controller", "data_source", "source", "identity_file")},
    "farm_key": {"type": "str", "no_log": True},
    "farm_key_sha256": {"type": "str", "no_log": False},
    "ssh_options": {"type": "list", "elements": "str", "default": []},
    "step": {"type": "str", "choices": ["keys", "trust", "try"], "default": "keys"},
    "host_keys": {"type": "dict", "default": {}, "no_log": False},
    "state": {"type": "str", "choices": ["present", "absent"], "default": "present"},
}


def work(site: Site, given: Mapping[str, Any], check: bool) -> dict[str, Any]:
    keys, needs, options = site.layout.root / "ssh", needs_of(given), given["ssh_options"]
    identity = given["identity_file"] and str(site.account.expand(given["identity_file"]))
    own, absent = [] if identity else needs, given["state"] == "absent"
    farm_key = partial(ensure_farm_key, keys, given["farm_key_sha256"], given["farm_key"])
    if given["step"] == "keys":
        steps = [] if absent else [*ensure_keys(keys, own, check=check), *farm_key(check=check)]
        made: dict[str, Any] = {"public_keys": public_keys(keys, own), "trusted": trusted_keys(keys)}
        made["forwards"] = any(need.purpose == "tunnel" for need in own) and _only_forwards(site.layout)
        for need in [] if check or absent else own:
            _note_line(site, need, made["public_keys"][need.purpose])
        unmade = [need.purpose for need in own if check and making(key_file(keys, need.purpose)) in steps]
        return {"steps": steps, "user": site.account.name, "unmade": unmade, **made}
    if absent:
        return {"steps": remove_keys(keys, check=check)}
    steps = ensure_known_hosts(keys, needs, given["host_keys"], options, check=check)
    unready = check and (steps or ensure_keys(keys, own, check=True) or farm_key(check=True))
    result: dict[str, Any] = {"steps": steps, "faults": {}, "findings": []}
    for need in needs if given["step"] == "try" and not unready else ():
        for finding in try_access(keys, need, identity, options):
            group = result["faults"].setdefault(need.purpose, []) if finding.severity == ERROR else None
            (result["findings"] if group is None else group).append(finding.to_json())
    return result


def _only_forwards(layout: Layout) -> bool:
    """Whether the active release, or one that still runs, knows no relay. Its key must go on forwarding."""
    running = [
        layout.releases / status["release"] for status in layout.running().values() if "release" in status
    ]
    for release in {folder.resolve() for folder in (layout.current, *running)}:
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(release / APP) as app:
            if "flodl_modules/module_utils/access/relay.py" not in app.namelist():
                return True
    return False


def _note_line(site: Site, need: Need, key: str) -> None:
    """The control node is about to authorize this key."""
    far = {"host": need.remote.host, "user": need.remote.user or site.account.name, "port": need.remote.port}
    Record.of(site.layout).note(FAR_LINE, canonical([far, key]), **far, key=key, purpose=need.purpose)


def act(module: Any) -> dict[str, Any]:
    site = Site.of(module)
    os.environ.pop("SSH_AUTH_SOCK", None)  # a service has no agent
    if not module.check_mode and (module.params["step"], module.params["state"]) == ("keys", "present"):
        begin(site)
    result = site.do(lambda: work(site, module.params, module.check_mode))
    return {"changed": bool(result["steps"]), "findings": [], **result}
