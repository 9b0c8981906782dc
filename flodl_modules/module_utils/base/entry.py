"""The one place where a module's function meets Ansible."""

from __future__ import annotations

import gc
import os
from typing import Any, Callable

from .account import Account, service_account
from .commands import SERVICE_PATH
from .findings import damaged_records
from .isolate import as_refusal

# Who runs the services. Paths are `str` everywhere: Ansible's `path` would expand `$NAME` in them.
ACCOUNT_ARGUMENTS = {"user": {"type": "str"}, "become": {"type": "bool", "default": False}}


def account_of(module: Any) -> Account:
    return service_account(module.params["user"], become=module.params["become"])


def finish(module: Any, work: Callable[[], dict[str, Any]]) -> None:
    """End the module with the result of `work`, or with its refusal under `refusal`."""
    gc.freeze()  # no collection walks the imports again, in a forked child or at the exit
    gc.enable()
    damaged_records.is_collected = True
    # A login's PATH may lack the system's folders.
    folders = f"{os.environ.get('PATH', '')}:{SERVICE_PATH}".split(":")
    os.environ["PATH"] = ":".join(dict.fromkeys(filter(None, folders)))
    try:
        result = work()
    except Exception as error:
        refusal = as_refusal(error)
        module.fail_json(msg=str(refusal), refusal=refusal.to_json(), **_damage())
    else:
        module.exit_json(**result, **_damage())


def _damage() -> dict[str, list[str]]:
    """For the module's action, which warns of each."""
    return {"damaged_records": sorted(set(damaged_records))} if damaged_records else {}
