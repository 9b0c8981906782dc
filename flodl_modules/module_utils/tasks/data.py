"""The work of the module `data`, which the survey does too, in check mode."""

from __future__ import annotations

import os
from typing import Any

from ..base.site import SITE_ARGUMENTS, Site
from ..data.keeper import Kept, ensure_kept, remove_kept

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "data_path": {"type": "str"},
    "data_source": {"type": "str"},
    "identity_file": {"type": "str"},
    "ssh_options": {"type": "list", "elements": "str", "default": []},
    "timeout": {"type": "float", "default": 10},
    "awaited": {"type": "bool", "default": False},
    "state": {"type": "str", "choices": ["present", "absent"], "default": "present"},
}


def act(module: Any) -> dict[str, Any]:
    site, given, check = Site.of(module), module.params, module.check_mode
    os.environ.pop("SSH_AUTH_SOCK", None)  # a service has no agent
    if given["state"] == "absent":
        kept = Kept(steps=remove_kept(site, check=check))
    else:
        key = given["identity_file"] and str(site.account.expand(given["identity_file"]))
        where = given["data_path"], given["data_source"]
        kept = ensure_kept(
            site,
            *where,
            key,
            given["ssh_options"],
            timeout=given["timeout"],
            awaited=given["awaited"],
            check=check,
        )
    return {
        "changed": bool(kept.steps),
        "path": kept.path,
        "steps": kept.steps,
        "findings": [finding.to_json() for finding in kept.findings],
        "diff": [*kept.diffs, {"prepared": "\n".join(kept.steps)}] if kept.steps else [],
    }
