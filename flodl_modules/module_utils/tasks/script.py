"""The module's work: from its options to a step of the preparation, and on to its result."""

from __future__ import annotations

import base64
import json
import zipfile
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, Mapping

from ..agent.offer import offered_gpus
from ..base.files import remove
from ..base.remote import ssh_options
from ..base.site import SITE_ARGUMENTS, Site
from ..script.prepare import Preparation
from ..script.record import Record, Script, ScriptStore
from ..source.order import Folder, Order, Origin, Source
from ..system.python import describe_python, interpreter_at

ARGUMENTS = {
    **SITE_ARGUMENTS,
    **{name: {"type": "str"} for name in ("bin", "identity_file", "pyyaml", "sent", "archive")},
    **{name: {"type": "str"} for name in ("python", "launcher")},
    **{name: {"type": "dict"} for name in ("source", "script", "environments")},
    "builds": {"type": "list", "elements": "str"},
    "key": {"type": "str", "required": True, "no_log": False},
    "ssh_options": {"type": "list", "elements": "str", "default": []},
    "gpus": {"type": "bool", "default": False},
    "devices": {"type": "list", "elements": "int"},
    "env": {"type": "json"},
    "args": {"type": "json"},
    "stall_timeout": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    site = Site.of(module)
    return site.do(lambda: run_task(site, module.params, check=module.check_mode))


def run_task(site: Site, given: Mapping[str, Any], *, check: bool) -> dict[str, Any]:
    shelf, env, stall = ScriptStore(site.layout), json.loads(given["env"] or "{}"), given["stall_timeout"]
    origin = _order(site, shelf, given, env) if given["source"] else Path(site.account.expand(given["bin"]))
    args = json.loads(given["args"] or "null")
    preparation = Preparation(shelf, given["key"], origin, env, stall, args, given["sent"], given["launcher"])
    if given["archive"] and not check:
        with zipfile.ZipFile(site.layout.incoming / given["archive"]) as archive:
            preparation.receive(archive)
        remove(site.layout.incoming / given["archive"])
    if given["script"]:
        record = Record(Script(**given["script"]), given["environments"])
        changed = not preparation.is_in_place(record)
        if changed and not check:
            preparation.install(record)
        return {"changed": changed}
    script, kept = preparation.look(check=check), shelf.read(given["key"])
    in_place = kept and kept.script == script and preparation.is_in_place(kept)
    gpus = [gpu.to_json() for gpu in offered_gpus(given["devices"], env)] if given["gpus"] else []
    python = given["python"] and interpreter_at(site.account.expand(given["python"]))
    return {
        "changed": False,
        "script": script and asdict(script),
        "requirements": script.requirements if script else preparation.preview(),
        "environments": kept.environments if kept and in_place else {},
        "gpus": gpus,
        "project": _packed(script and preparation.project(script)),
        "python": python and {"path": str(python), **describe_python(python, gpus, env, stall)},
    }


def _packed(project: object) -> str | None:
    """A lock is long, and Ansible would search it for templates."""
    return base64.b64encode(zlib.compress(json.dumps(project).encode())).decode() if project else None


def _order(site: Site, shelf: ScriptStore, given: Mapping[str, Any], env: Mapping[str, str]) -> Order:
    source = Source(**given["source"])
    key = given["identity_file"] and str(site.account.expand(given["identity_file"]))
    options = ssh_options(site.layout.root / "ssh", "source", key, given["ssh_options"])
    yaml_zip = base64.b64decode(given["pyyaml"]) if given["pyyaml"] else None
    origin = Origin(source.from_) if given["sent"] else Origin.parse(source.from_)
    stall = given["stall_timeout"]
    return Order(Folder(shelf.root), source, origin, {}, "", options, env, stall, yaml_zip)
