"""The module's work: from its options to `ensure_libtorch`, and from the outcome to its result."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

from ..base.account import Account
from ..base.diffs import diff_of
from ..base.entry import ACCOUNT_ARGUMENTS, account_of
from ..base.files import digest, remove
from ..base.findings import refuse
from ..base.installed import LIBTORCH, Record, begin
from ..base.isolate import on_behalf
from ..base.layout import Layout
from ..base.site import Site
from ..deploy.written import saved_files
from ..libtorch.archive import Archive, BadArchive
from ..libtorch.claims import Claims
from ..libtorch.ensure import download_named, ensure_libtorch
from ..libtorch.judge import find_gpus
from ..libtorch.origin import Origin, this_platform
from ..libtorch.store import Store
from ..system.variants import vendor_of

ARGUMENTS = {
    **ACCOUNT_ARGUMENTS,
    **{name: {"type": "str"} for name in ("variant", "home", "mirror", "wheel", "cluster", "cluster_home")},
    "sha256": {"type": "dict", "default": {}},
    "direct": {"type": "bool", "default": False},
    "devices": {"type": "list", "elements": "int"},
    "switch": {"type": "bool", "default": True},
    "env": {"type": "dict", "default": {}},
    "stall_timeout": {"type": "float", "default": 120},
    "archives": {"type": "list", "elements": "dict", "default": []},
    "host": {"type": "str", "default": ""},
}


def act(module: Any) -> dict[str, Any]:
    account = account_of(module)
    given, site = module.params, None
    if given["cluster"]:
        layout = Layout.of(account, given["cluster_home"], given["cluster"], given["host"])
        site = Site(given["cluster"], given["host"], account, layout)
        if not module.check_mode:
            begin(site)
    return on_behalf(account, lambda: run_task(account, given, site=site, check=module.check_mode))


def _claims(site: Site, root: Path, check: bool) -> Claims:
    record, folder = Record.of(site.layout), Path(os.path.realpath(root / "libtorch"))
    if not check:
        record.note_place(LIBTORCH, folder)
    return Claims(folder, record.site)


def run_task(
    account: Account, given: Mapping[str, Any], *, site: Site | None = None, check: bool
) -> dict[str, Any]:
    """Where an archive must be sent first, the result says under `wants` which, and how."""
    root, wanted, stall = account.flodl_home(given["home"]), given["variant"], given["stall_timeout"]
    if stall <= 0:
        raise refuse(
            "libtorch-bad-setting", f"stall_timeout is {stall:g}.", "Give more than 0.", permanent=True
        )
    env = {str(name): str(value) for name, value in given["env"].items()}
    named = download_named(wanted or "")
    needless = given["devices"] == [] or (named and vendor_of(named.folder) == "cpu")
    gpus = [] if needless else find_gpus(given["devices"], env, stall)
    incoming = root / "libtorch" / f".incoming-{digest(given['host'])}"
    sent = [
        Archive(incoming / one["sha256"], one["name"], one["sha256"], one["name"])
        for one in given["archives"]
    ]
    claims = site and _claims(site, root, check)
    claimed = claims and claims.claimed()
    try:
        outcome = ensure_libtorch(
            root,
            wanted,
            gpus,
            origin=Origin.from_json(given),
            env=env,
            stall=stall,
            delivered=None if given["direct"] else sent,
            switch=given["switch"],
            site=(given["cluster"], given["host"]) if given["cluster"] else None,
            claim=claims.claim if claims else None,
            check=check,
        )
    except BadArchive:
        remove(incoming)
        raise
    if claims and claims.is_kept() and outcome.active and outcome.active.name != claimed:
        # A change, or a deploy would pass over this host, and another cluster's purge take its libtorch.
        outcome = replace(outcome, changes=outcome.changes or (f"share libtorch {outcome.active.name}",))
    pointer = Store.under(root, {**os.environ, **env}).pointer
    sides = (f"{name}\n" if name else "" for name in (outcome.before, outcome.after))
    result = {
        "changed": outcome.changed,
        "steps": list(outcome.changes),
        "why": outcome.why,
        "libtorch": outcome.active and outcome.active.to_json(),
        "identity": outcome.identity,
        "diff": [*diff_of(str(pointer), *sides), {"prepared": "\n".join(outcome.changes)}],
    }
    if outcome.lacks:
        place = {"folder": str(incoming), "python": sys.executable, "user": account.name}
        result["wants"] = {"variant": outcome.lacks, "platform": this_platform(), **place}
    elif not check:
        remove(incoming)
        if site and claims and outcome.changed and not site.layout.manifest():
            claims.prune()  # a listed worker has no release, and so is never tidied
        result["saved"] = saved_files(site) if site and outcome.changed else []
    return result
