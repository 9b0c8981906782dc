"""`fdl-deploy probe`: whether this machine, or every host, is ready."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.files import write_atomically
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.owned import matches_digest, name_beside
from flodl_modules.module_utils.base.records import Report
from flodl_modules.module_utils.base.request import TIMEOUT
from flodl_modules.module_utils.probe.report import blank_report, conclude
from flodl_modules.module_utils.probe.survey import survey

from ...config import Cluster, find_cluster_file
from ...probe.needs import Options, request_for, require_torch
from ...ssh import is_local
from ..common import EnvOption, FileOption, JsonOption, load, note, print_json
from ..passthrough import with_flags
from ..probe_view import junit_xml, render
from ..runner import Flags, run_playbook

TimeoutOption = Annotated[float, typer.Option(help="Seconds that each look at a host may take.", metavar="S")]


def _switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


@with_flags()
def probe(
    flags: Flags,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    local: Annotated[bool, _switch("--local", "Probe this machine alone, by floDl's rules.")] = False,
    cpu: Annotated[bool, _switch("--cpu", "Waive the GPU that floDl's rules require.")] = False,
    strict: Annotated[bool, _switch("--strict", "Count warnings as errors.")] = False,
    skip_mount: Annotated[bool, _switch("--skip-mount", "Do not look at the data path.")] = False,
    skip_libtorch: Annotated[bool, _switch("--skip-libtorch", "Do not look for libtorch or NCCL.")] = False,
    skip_plan: Annotated[bool, _switch("--skip-plan", "Check the hosts alone, without planning.")] = False,
    data_path: Annotated[str | None, typer.Option(help="The data path.", metavar="PATH")] = None,
    libtorch_path: Annotated[
        str | None, typer.Option(help="A variant, an .active file or its folder.", metavar="PATH")
    ] = None,
    docker: Annotated[
        str | None, typer.Option(help="NCCL comes with this service.", metavar="SERVICE")
    ] = None,
    timeout: TimeoutOption = TIMEOUT,
    bandwidth: Annotated[bool, _switch("--bandwidth", "Measure the bandwidth between hosts.")] = False,
    deep: Annotated[bool, _switch("--deep", "Run work on the hosts, and name any that is slow.")] = False,
    junit: Annotated[
        Path | None, typer.Option(help="Also write JUnit XML.", metavar="FILE", dir_okay=False)
    ] = None,
) -> None:
    """Check that the file's hosts, or with no file this machine, can run the job. Changes no host."""
    if junit and junit.is_file():
        _empty_report(junit)
    options = Options(
        cpu,
        skip_mount,
        data_path,
        libtorch_path,
        docker,
        strict,
        timeout,
        bandwidth,
        skip_plan=skip_plan,
        skip_libtorch=skip_libtorch,
        deep=deep,
    )
    has_file = file or env or (not local and not flags.inventories and find_cluster_file(Path.cwd()))
    cluster = load(file, env) if has_file else None
    if local or not (flags.inventories or (cluster and cluster.hosts)):
        if flags.inventories or flags.limit or bandwidth or deep or flags.ask_become_pass:
            flags_for_hosts = "--inventory, --limit, --bandwidth, --deep and -K"
            cause = f"{flags_for_hosts} concern hosts, and this probes only this machine."
            raise refuse("bad-request", cause, "Leave them out, or name a cluster file.", permanent=True)
        if cluster is None and not (local or json_output):
            note("There is no cluster file here, so this machine is probed by floDl's rules.")
        reports = [_probe_here(cluster, options)]
        result: Mapping[str, Any] = reports[0]
    else:
        if deep:
            require_torch(cluster)
        try:
            reports = probe_hosts(cluster, options, flags)
        except Refusal as refusal:
            _write_junit(
                junit, [conclude(blank_report("control node"), {"probe": refusal.findings}, strict=False)]
            )
            raise
        red = sum(not report["ready"] for report in reports)
        result = {"hosts": reports, "hosts_total": len(reports), "hosts_red": red, "ready": not red}
    if json_output:
        print_json(result)
    else:
        print(render(reports))
    _write_junit(junit, reports)
    raise typer.Exit(0 if result["ready"] else 1)


def _write_junit(file: Path | None, reports: list[Report]) -> None:
    if file and file.exists():  # perhaps a link or a pipe
        file.write_text(junit_xml(reports), encoding="utf-8")
    elif file:
        write_atomically(file, junit_xml(reports))


def _empty_report(file: Path) -> None:
    """A run that ends early must not leave an earlier run's green. The path may be a link, so it is kept."""
    content = file.read_bytes()
    if content and not matches_digest(content.decode(errors="surrogateescape")):
        note(f"{file} is not a report as we wrote it, and is now {shutil.copy2(file, name_beside(file))}")
    file.write_bytes(b"")


def _absolute(paths: Mapping[str, str | None]) -> dict[str, str]:
    return {name: os.path.abspath(os.path.expanduser(path)) for name, path in paths.items() if path}


def _probe_here(cluster: Cluster | None, options: Options) -> Report:
    paths = _absolute({"data_path": options.data_path, "libtorch_path": options.libtorch_path})
    if cluster is None:
        return survey({**options.for_host(), **paths, "cwd": os.getcwd()})
    for notice in cluster.notices:
        note(f"{notice.severity}: {notice}")
    host = next(filter(is_local, cluster.hosts), None)
    if host is None and cluster.hosts and not cluster.join:
        cause = f"This machine is not a host of {cluster.path}."
        raise refuse("not-in-cluster", cause, "Leave out --local, or the file.", permanent=True)
    host = host or replace(
        cluster.host_defaults, name=os.environ.get("FLODL_HOST_NAME") or os.uname().nodename
    )
    request = request_for(cluster, host, options)
    if not cluster.host(host.name):  # it joins by hand, so its paths start here, and not at a home
        paths = _absolute({name: request.get(name) for name in ("data_path", "binary")}) | paths
    return survey({**request, **paths, "user": host.user, "cwd": os.getcwd()})


def probe_hosts(cluster: Cluster | None, options: Options, flags: Flags) -> list[Report]:
    """A report for every host of the run, also where Ansible itself gave up on one."""
    settings = asdict(replace(options, show_warnings=False))
    variables = {f"flodl_probe_{name}": value for name, value in settings.items() if value is not None}
    outcome = run_playbook("probe", cluster, flags, variables)
    reports: dict[str, Report] = {
        host: result["ansible_facts"]["flodl_report"]
        for host, result in outcome.results["flodl.cluster.probe_step"].items()
        if "flodl_report" in result.get("ansible_facts", {})
    }
    if not reports or (outcome.rc and not outcome.refusals):
        outcome.explain()
        cause, fix = (
            "Ansible ended before any host was probed.",
            "Mend what it has said, or run again with -v.",
        )
        raise refuse("not-probed", cause, fix, permanent=outcome.exit_code != 1)
    listed = [host.name for host in cluster.hosts] if cluster else []
    lost = refuse("not-probed", "Ansible ended without a report on this host.", "Run again with -v.")
    for name in {*outcome.refusals, *(() if flags.limit else listed)} - set(reports):
        refusal: Refusal = outcome.refusals.get(name, lost)
        reports[name] = conclude(blank_report(name), {"connection": refusal.findings}, strict=False)
    return [reports[name] for name in dict.fromkeys([*listed, *sorted(reports)]) if name in reports]
