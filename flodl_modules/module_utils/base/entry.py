"""The one place where a module's function meets Ansible."""

from __future__ import annotations

import gc
import os
from typing import Any, Callable

from .account import Account, service_account
from .commands import SERVICE_PATH
from .isolate import as_refusal

# Who runs the services. Paths are `str` everywhere: Ansible's `path` would expand `$NAME` in them.
ACCOUNT_ARGUMENTS = {"user": {"type": "str"}, "become": {"type": "bool", "default": False}}


def account_of(module: Any) -> Account:
    return service_account(module.params["user"], become=module.params["become"])


def finish(module: Any, work: Callable[[], dict[str, Any]]) -> None:
    """End the module with the result of `work`, or with its refusal under `refusal`."""
    gc.freeze()  # no collection walks the imports again, in a forked child or at the exit
    gc.enable()
    # A login's PATH may lack the system's folders.
    folders = f"{os.environ.get('PATH', '')}:{SERVICE_PATH}".split(":")
    os.environ["PATH"] = ":".join(dict.fromkeys(filter(None, folders)))
    try:
        result = work()
    except Exception as error:
        refusal = as_refusal(error)
        module.fail_json(msg=str(refusal), refusal=refusal.to_json())
    else:
        module.exit_json(**result)
