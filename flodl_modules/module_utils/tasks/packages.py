"""The work of the module `packages`, which the survey does too, in check mode."""

from __future__ import annotations

import json
from typing import Any

from ..base.entry import ACCOUNT_ARGUMENTS, account_of
from ..base.isolate import on_behalf
from ..packages import Needs, ensure_packages, needs_of_build

ARGUMENTS = {
    **ACCOUNT_ARGUMENTS,
    "programs": {"type": "list", "elements": "str", "default": []},
    "headers": {"type": "bool", "default": False},
    "libtorch": {"type": "str"},
    "devices": {"type": "list", "elements": "int"},
    "home": {"type": "str"},
    "env": {"type": "json", "no_log": True},
    "stall_timeout": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    account, given = account_of(module), module.params
    env, stall, needs = json.loads(given["env"] or "{}"), given["stall_timeout"], Needs(given["programs"])
    if given["headers"]:
        wanted = (account.flodl_home(given["home"]), given["libtorch"], given["devices"])
        needs = Needs(
            **on_behalf(account, lambda: vars(needs_of_build(given["programs"], *wanted, env, stall)))
        )
    packages = ensure_packages(needs, account, env=env, stall=stall, check=module.check_mode)
    steps = [f"install {name}" for name in packages]
    return {"changed": bool(packages), "packages": packages, "steps": steps}
