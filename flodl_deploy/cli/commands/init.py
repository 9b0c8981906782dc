"""`init`: a first cluster file, from what the probe sees of a list of SSH hosts."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.files import write_atomically
from flodl_modules.module_utils.base.findings import Finding, Refusal, refuse
from flodl_modules.module_utils.base.owned import name_beside
from flodl_modules.module_utils.base.records import Report
from flodl_modules.module_utils.base.remote import parse_ssh
from flodl_modules.module_utils.base.request import TIMEOUT

from ...config import Cluster, load_cluster
from ...probe.needs import Options
from ..common import VerboseOption, note
from ..probe_view import render
from ..runner import Flags
from ..settings import ansible_cfg
from ..starters import locate_script, starter_file, training_file
from .probe import TimeoutOption, probe_hosts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THIS_MACHINE = "localhost"


def init(
    hosts: Annotated[
        list[str],
        typer.Argument(help="[user@]host[:port] or an ssh alias; localhost needs no ssh.", metavar="HOST"),
    ],
    file: Annotated[Path, typer.Option("--file", "-f", help="The file to write.")] = Path("fdl.cluster.yml"),
    model: Annotated[
        str | None, typer.Option(help=f"A Hugging Face name, or a folder. Default: {MODEL}.", metavar="NAME")
    ] = None,
    train: Annotated[
        str | None,
        typer.Option(
            help="Write a file that trains this PyTorch script or module instead.", metavar="SCRIPT"
        ),
    ] = None,
    ssh_config: Annotated[
        Path | None, typer.Option(help="An OpenSSH config file.", exists=True, dir_okay=False)
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the file and ansible.cfg, keeping copies.")
    ] = False,
    timeout: TimeoutOption = TIMEOUT,
    verbose: VerboseOption = 0,
) -> None:
    """Probe the hosts, and write a commented cluster file and an ansible.cfg beside it."""
    file, flags = Path(os.path.abspath(file)), Flags(verbose=verbose)
    _check_target(file, force)
    os.environ.pop("FDL_ENV", None)  # a new file has no overlay
    ssh_config = Path(os.path.abspath(ssh_config)) if ssh_config else None
    if model and train:
        raise typer.BadParameter("--model is for serving and --train for training. Give one of them.")
    model = os.path.abspath(model) if model and os.path.isdir(model) else model or MODEL
    source = None if train is None else locate_script(train, file.parent)
    hosts = list(dict.fromkeys(hosts))
    with tempfile.TemporaryDirectory(prefix="fdl-deploy-") as folder:
        draft = Path(folder, "fdl.cluster.yml")
        listed = _loaded(draft, json.dumps(_hosts_only(hosts, ssh_config)), "the hosts given")
        note(f"Looking at {', '.join(hosts)}")
        reports = probe_hosts(
            listed, Options(cpu=True, skip_mount=True, timeout=timeout, skip_plan=True), flags
        )
        _require_answers(reports)
        logins = [None if host == THIS_MACHINE else host for host in hosts]
        probed = list(zip(logins, reports, strict=True))
        text = (
            training_file(source, probed, ssh_config) if source else starter_file(model, probed, ssh_config)
        )
        _loaded(draft, text, "the new file")
    _check_target(file, force)
    _write(file, text)
    settings = file.with_name("ansible.cfg")
    if force or not os.path.lexists(settings):
        _write(settings, ansible_cfg(file.name))
        note(f"Wrote {file} and {settings}")
    else:
        note(f"Wrote {file}. Kept {settings}; ansible-playbook needs these settings in it:\n")
        note(ansible_cfg(file.name))
    reports = probe_hosts(load_cluster(file), Options(timeout=timeout, skip_plan=True), flags)
    print(render(reports))
    ready = all(report["ready"] for report in reports)
    print(
        f"Next: `fdl-deploy {'run' if source else 'up'}`."
        if ready
        else "Fix that, then run `fdl-deploy probe`."
    )
    raise typer.Exit(0 if ready else 1)


def _check_target(file: Path, force: bool) -> None:
    if file.suffix not in (".yml", ".yaml") or file.is_dir():
        raise refuse(
            "bad-request", f"init writes YAML, and cannot to {file}.", "Name a .yml file.", permanent=True
        )
    if os.path.lexists(file) and not force:
        fix = "Pass --force to replace it, or name another with -f."
        raise refuse("file-exists", f"{file} exists already.", fix, permanent=True)


def _hosts_only(hosts: Sequence[str], ssh_config: Path | None) -> dict[str, Any]:
    """A file that only names the hosts, in order. Their addresses are yet to be learnt."""
    entries: dict[str, Any] = {}
    for host in hosts:
        try:
            ssh = parse_ssh(host)
        except ValueError as hint:
            fix = f"{hint}Write it as [user@]host[:port]."
            raise refuse("bad-request", f"{host!r} is not a host.", fix, permanent=True) from None
        name = ssh["target"].lower()
        if host != THIS_MACHINE and (name in entries or name == THIS_MACHINE):
            name = f"{name.replace(':', '-').strip('-')}-{len(entries) + 1}"
        entries[name] = {"address": ssh["target"]} | ({} if host == THIS_MACHINE else {"ssh": ssh})
    return {"deploy": {"hosts": entries} | ({"ssh_config": str(ssh_config)} if ssh_config else {})}


def _loaded(draft: Path, text: str, what: str) -> Cluster:
    draft.write_text(text, encoding="utf-8")
    try:
        return load_cluster(draft)
    except Refusal as refusal:
        findings = [
            Finding(one.code, one.cause.replace(str(draft), what), one.fix) for one in refusal.findings
        ]
        raise Refusal(findings, permanent=True) from None


def _require_answers(reports: Sequence[Report]) -> None:
    """A node cannot be written for a host that did not tell its address and size."""
    findings = [
        Finding.from_json(report["findings"][position])
        for report in reports
        if not (report["network"] and report["memory"])
        for check in ("connection", "host", "network")
        for position in report["checks"].get(check, ())
    ]
    if findings:
        note("Nothing was written.")
        raise Refusal(findings)


def _write(file: Path, text: str) -> None:
    if os.path.lexists(file) and not (file.is_file() and file.read_bytes() == text.encode()):
        note(f"The old {file.name} is now {file.rename(name_beside(file))}")
    write_atomically(file, text)
