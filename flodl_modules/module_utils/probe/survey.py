"""One host's report."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Mapping, TypeVar, cast

from ..base.account import Account, service_account
from ..base.bounded import is_as_here, with_threads
from ..base.findings import ERROR, WARNING, Finding
from ..base.looks import Look, Seen, look_at, service_env, side_by_side, take
from ..base.mounts import hung, look_at_checkpoints, look_at_disk
from ..base.records import Report
from ..base.request import DEFAULT_DATA_PATH, Request
from ..libtorch.checks import has_ldd, look_at_its_nccl, look_at_libtorch
from ..system.gpus.detection import look_at_gpus, needed_vendors
from ..system.gpus.gpu import Gpu
from ..system.hardware import look_at_machine
from ..system.programs import HEADERS, look_at_headers, look_at_programs
from ..system.variants import judge_libtorch
from .data import look_at_data
from .health import gpus_and_health
from .listener import is_needed, start_listener
from .network import displace_listener, look_at_network, look_at_private_network, port_held
from .report import blank_report, conclude

T = TypeVar("T")


def survey(settings: Mapping[str, Any]) -> Report:
    """The report for a JSON request."""
    return with_listener(settings, examine(settings))


def with_listener(settings: Mapping[str, Any], report: Report) -> Report:
    """If the request has `listen`, the report also says under `listener` where peers may call.

    Never from `sparing_forks`, where the listener would inherit the open files of a check that hangs.
    """
    request, listening = Request.from_json(settings), Seen({"listener": {}})
    if not request.listen:
        return report
    if is_needed(report):
        look = Look(partial(start_listener, report, request), _late("The listener", request))
        listening = take(look, request, service_account(request.user, become=request.become))
    report = cast(Report, {**report, **listening.facts})
    return conclude(report, {"network": listening.findings}, strict=request.strict)


def examine(settings: Mapping[str, Any]) -> Report:
    request = Request.from_json(settings)
    account = service_account(request.user, become=request.become)
    home = account.flodl_home(request.home)
    findings: dict[str, list[Finding]] = {}
    if request.network:
        login = service_account(None)
        look = Look(partial(look_at_private_network, request, login), _late("The private network", request))
        private = take(look, request, login)
        findings["network"] = list(private.findings)
        if not private.facts.get("up"):
            request = replace(request, address=None, ports=())
    for port in request.ports:
        if port["use"] == "controller" and not request.address:
            _displace(port["port"], request)
    looks = _looks(request, account, home)
    detection = looks.pop("gpus")
    of_gpus, others = side_by_side(
        [partial(gpus_and_health, detection, request, account), partial(look_at, looks, request, account)]
    )
    seen = {"host": others["host"], **of_gpus, **others}
    ports = seen["network"].facts.get("ports", ()) if "network" in seen else ()
    if held := [port["port"] for port in ports if (port["use"], port["state"]) == ("node", "held")]:
        for number in held:
            _displace(number, request)
        seen["network"] = take(looks["network"], request, account)
    report = blank_report(request.host or os.environ.get("FLODL_HOST_NAME") or os.uname().nodename)
    for name, one in seen.items():
        check, _, path = name.partition(" ")
        if not path:
            report.update(cast(Report, one.facts))
        elif one.facts:
            report["disks"][path] = one.facts
        findings.setdefault(check, []).extend(one.findings)
    if "libtorch" in seen:
        _judge_build(report, findings, request, account)
    if "data" in seen and report["data_path"] is None:  # it hangs
        report["data_path"] = {"path": str(_data_path(request, account)), "exists": True, "readable": False}
    for port in report["ports"]:
        if port["state"] == "held":  # as the login, since root can name any holder
            unnamed = Finding("port-in-use", f"Port {port['port']} is in use.", "Stop what holds it.")
            look = Look(partial(_name_holder, port, report["host"]), unnamed)
            findings["network"] += take(look, request, service_account(None)).findings
    return conclude(report, findings, strict=request.strict)


def sparing_forks(settings: Mapping[str, Any], work: Callable[[], T]) -> T:
    """The result of `work`, whose checks run in threads if none of them needs a process of its own.

    It is all or none, since a fork amid busy threads inherits their locks and pipes. A node's checks load
    drivers and time the memory.
    """
    request = Request.from_json(settings)
    loads = request.node_devices or request.any_device or request.measure_copy or not has_ldd()
    account = service_account(request.user, become=request.become)
    return with_threads(work) if is_as_here(account, service_env(request)) and not loads else work()


def _displace(port: int, request: Request) -> None:
    look = Look(partial(displace_listener, port), _late("An earlier probe", request))
    take(look, request, service_account(None))


def _name_holder(port: Mapping[str, Any], host: str) -> Seen:
    return Seen(findings=[port_held(port, host)])


def _hub_look(url: str, timeout: float) -> Look:
    """Its finding only warns. A plan for which the host must download fails with it."""
    from ..base.download import hub_out_of_reach, why_silent  # other probes do not wait for urllib

    def work() -> Seen:
        why = why_silent(url, timeout)
        return Seen(findings=[hub_out_of_reach(f"{url} gives no answer: {why}.", WARNING)] if why else [])

    return Look(work, hub_out_of_reach(f"{url} gave no answer in {timeout:g} s.", WARNING))


def _data_path(request: Request, account: Account) -> Path:
    return account.expand(request.data_path or DEFAULT_DATA_PATH)


def _late(what: str, request: Request) -> Finding:
    fix = "Look for a hung mount or name server on this host. If it is only slow, raise --timeout."
    return Finding("check-timeout", f"{what} gave no answer in {request.timeout:g} s.", fix)


def _looks(request: Request, account: Account, home: Path) -> dict[str, Look]:
    """By the name of their check, followed for a disk by its path."""
    root, user, timeout = Path(request.root), account.name, request.timeout
    driver_hangs = Finding(
        "gpu-driver-hung",
        f"The GPU driver hangs: nvidia-smi or KFD gave no answer in {timeout:g} s.",
        "Read `dmesg` for NVIDIA driver faults (Xid), and reboot. If it is only slow, raise --timeout.",
        ERROR if needed_vendors(request) else WARNING,
    )
    looks = {
        "host": Look(
            partial(look_at_machine, request, account, home), _late("The look at CPU and RAM", request)
        ),
        "gpus": Look(partial(look_at_gpus, request, user), driver_hangs),
    }
    for name in dict.fromkeys([str(home), *request.disks]):
        path = account.expand(name)
        looks[f"disks {name}"] = Look(partial(look_at_disk, path, root), hung(path, "The folder", timeout))
    checkpoints = account.expand(request.checkpoint_path) if request.checkpoint_path else None
    if checkpoints:
        is_made = request.script and str(request.checkpoint_path).startswith("~")
        work = partial(look_at_checkpoints, checkpoints, user, root, is_made=is_made)
        looks["checkpoints"] = Look(work, hung(checkpoints, "The checkpoint path", timeout))
    if request.address or request.ports:
        work = partial(look_at_network, request, account, str(home))
        looks["network"] = Look(work, _late("The look at addresses and ports", request))
    if request.hub:
        looks["network hub"] = _hub_look(request.hub, timeout)
    if not request.skip_mount and (request.data_path or (request.training and request.data_default)):
        data = _data_path(request, account)
        work = partial(look_at_data, data, checkpoints, user, request)
        looks["data"] = Look(work, hung(data, "The data path", timeout))
    if not request.skip_libtorch and (request.training or request.libtorch_path):
        looks["libtorch"] = Look(
            partial(look_at_libtorch, request, account, home), _late("libtorch", request)
        )
    if request.training or request.script:
        looks["programs"] = Look(partial(look_at_programs, request, account), _late("The PATH", request))
        if request.training and not (request.docker or request.skip_libtorch):
            looks["nccl"] = Look(partial(look_at_its_nccl, request, account, home), _late("NCCL", request))
    return looks


def _judge_build(
    report: Report, findings: dict[str, list[Finding]], request: Request, account: Account
) -> None:
    """What follows from the looks at GPUs, libtorch and NCCL together."""
    gpus = [Gpu.from_json(gpu) for gpu in report["gpus"]]
    findings["libtorch"] += judge_libtorch(report["libtorch"], gpus, report["system"] or {}, request)
    if not request.training:
        return
    if request.docker:
        report["nccl"] = {"via_docker": request.docker}
    elif request.cpu or not any(gpu.offered and gpu.vendor == "nvidia" for gpu in gpus):
        del findings["nccl"]
    vendor = (report["libtorch"] or {}).get("vendor")
    if request.headers and vendor in HEADERS:
        work = partial(look_at_headers, vendor, request.headers, Path(request.root))
        look = Look(work, _late("The search for headers", request))
        findings["programs"] += take(look, request, account).findings
