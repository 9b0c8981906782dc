"""A host's side of the deep probe: a process that keeps one torch worker for each device of the job.

It takes orders on loopback from whoever has its key, and kills its workers as soon as a job begins here.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import resource
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Callable, Mapping, NoReturn, Sequence

from ..agent.activity import gpu_program, running_job
from ..agent.offer import offered_gpus
from ..agent.recipe import Recipe
from ..agent.route import Route, advertised
from ..base.address import listen, own_address, resolve
from ..base.findings import WARNING, Finding, Refusal, refuse
from ..base.layout import Layout
from ..base.looks import LOGIN_ONLY
from ..base.records import Manifest
from ..install.release import CONTROLLER, JOIN
from ..script.record import ScriptStore
from . import deep_worker
from .dial import Line

WATCH = 0.25  # seconds between looks for a job, whose ranks need longer than that to import torch
TORCH_DEVICES = {"cuda": "cuda:0", "rocm": "cuda:0", "metal": "mps", "oneapi": "xpu:0"}
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Device:
    """One worker's device as torch names it, with the Python and the variables that the job has there."""

    name: str
    python: str
    env: Mapping[str, str]


def lift_memlock() -> None:
    """As far as this login may. The job's unit has no limit, and NCCL over InfiniBand needs that."""
    for limit in (resource.getrlimit(resource.RLIMIT_MEMLOCK)[1], resource.RLIM_INFINITY):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))


def begin(layout: Layout, peers: Sequence[str], *, patience: float, lifetime: float) -> dict[str, Any]:
    """Start the process for what is deployed here. Call it as the service's user, in a session of its own."""
    if job := running_job(layout) or gpu_program():
        return {"findings": [_skipped(job).to_json()]}
    manifest = layout.manifest()
    if manifest is None:
        raise _not_deployed()
    devices, recipe = (_of_script if JOIN in manifest["services"] else _of_stages)(layout, manifest)
    if not devices:
        return {}  # so its report has no such check, rather than one that passed
    route, findings = None, []
    try:
        route = advertised(recipe(), [ip for peer in peers for ip in resolve(peer)], devices[0].env)
    except Refusal as refusal:
        fault = refusal.findings[0]
        findings.append(Finding("deep-skipped", f"No all-reduce ran here. {fault.cause}", fault.fix, WARNING))
    started = start(devices, route, partial(running_job, layout), patience=patience, lifetime=lifetime)
    return {**started, "findings": [finding.to_json() for finding in findings]}


def _skipped(job: str) -> Finding:
    """An error, since a probe that exits 0 would pass for proof of health."""
    fix = "Probe again when it has ended. If it is this cluster's, `fdl-deploy down` stops it."
    return Finding("deep-skipped", f"The deep probe has not proved this host, as it runs {job}.", fix)


def _not_deployed() -> Refusal:
    cause = "The deep probe runs in the deployed environment, and this host has none that fits its devices."
    return refuse("deep-not-deployed", cause, "Run `fdl-deploy up` first.")


def _of_script(layout: Layout, manifest: Manifest) -> tuple[list[Device], Callable[[], Recipe]]:
    service, store = manifest["services"][JOIN], ScriptStore(layout)
    recipe, record = (
        Recipe(**service["settings"]["recipe"]),
        store.read(service["settings"].get("script", "")),
    )
    gpus = [] if recipe.libtorch == "cpu" else offered_gpus(recipe.devices, service["env"])
    build = record and record.build_for(gpus)
    if not (record and build):
        raise _not_deployed()
    env = {name: value for name, value in service["env"].items() if name not in _MASKS}
    if gpus and gpus[0].vendor == "amd":
        env["ROCR_VISIBLE_DEVICES"] = ",".join(str(gpu.index) for gpu in gpus)
    elif gpus:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid or str(gpu.index) for gpu in gpus)
    names = [f"cuda:{number}" for number in range(len(gpus))] or ["cpu"]
    return [
        Device(name, str(store.python(record.environments[build])), env) for name in names
    ], lambda: recipe


def _of_stages(layout: Layout, manifest: Manifest) -> tuple[list[Device], Callable[[], Recipe]]:
    """Each GPU that a stage has, or else the CPU. A host with only a controller has no torch."""
    stages = [service for name, service in manifest["services"].items() if name != CONTROLLER]
    python, devices = str(layout.current / "env/bin/python"), []
    for stage in stages:
        device = Device(TORCH_DEVICES.get(stage["settings"]["device"], "cpu"), python, stage["env"])
        devices += [device] * (device not in devices)

    def recipe() -> Recipe:
        own, far = stages[0]["settings"], manifest["controller"]
        address, trusted = own_address(own["address"], own["peers"]), own.get("trusted_network", False)
        return Recipe(manifest["host"], far["address"], far["port"], address=address, trusted_network=trusted)

    return [device for device in devices if device.name != "cpu"] or devices[:1], recipe


def start(
    devices: Sequence[Device],
    route: Route | None,
    job: Callable[[], str | None],
    *,
    patience: float,
    lifetime: float,
) -> dict[str, Any]:
    """Fork the process. It gives an order `patience` seconds, and ends after `lifetime` without one.

    Returns where it takes orders, and the address of its store, at which the ranks of a group meet.
    """
    key, store = os.urandom(16).hex(), listen(route.ip, 0) if route else None
    with store or contextlib.nullcontext(), listen("127.0.0.1", 0) as control:
        pool = _Pool(devices, route, store, patience, inspect.getsource(deep_worker))
        if os.fork() == 0:
            _live(pool, control, key, job, lifetime)
        return {
            "listener": {
                "control_port": control.getsockname()[1],
                "control_key": key,
                "python": sys.executable,
            },
            "store": list(store.getsockname()[:2]) if store else None,
        }


def _live(
    pool: _Pool, control: socket.socket, key: str, job: Callable[[], str | None], lifetime: float
) -> NoReturn:
    try:
        os.setsid()
        os.chdir("/")
        keep = {0, 1, 2, control.fileno(), pool.store.fileno() if pool.store else 0}
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - keep:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        threading.Thread(target=pool.give_way, args=(job,), daemon=True).start()
        end = time.monotonic() + lifetime
        while select.select([control], [], [], max(0.0, end - time.monotonic()))[0]:
            with contextlib.suppress(OSError, ValueError), Line(control.accept()[0], pool.patience) as line:
                if line.receive() == key:
                    order = json.loads(line.receive(1 << 16))
                    if order["do"] == "stop":
                        end = 0.0
                        pool.kill()
                    line.send(json.dumps({} if order["do"] in ("stop", "wait") else pool.carry_out(order)))
                    end = end and time.monotonic() + lifetime
    finally:
        pool.kill()
        os._exit(0)


class _Pool:
    """The workers. They start with the first order, and anew after one that has failed."""

    def __init__(
        self,
        devices: Sequence[Device],
        route: Route | None,
        store: socket.socket | None,
        patience: float,
        source: str,
    ) -> None:
        self.store, self.patience = store, patience
        self._devices, self._route, self._source = devices, route, source
        self._workers: list[tuple[subprocess.Popen[bytes], IO[bytes]]] = []  # each with its log
        self._job: str | None = None
        self._changing = threading.Lock()

    def give_way(self, job: Callable[[], str | None]) -> None:
        found = None
        try:
            while not (found := job()):
                time.sleep(WATCH)
        finally:
            self._job = found or "something that the probe cannot see"
            self.kill()

    def kill(self) -> None:
        with self._changing:
            workers, self._workers = self._workers, []
        for process, _ in workers:
            process.kill()

    def carry_out(self, order: Mapping[str, Any]) -> dict[str, Any]:
        """Each worker's `answers`, or an `error` in words, or the `fault` that takes this host out."""
        try:
            reply: dict[str, Any] = {"answers": self._ask(json.dumps(order).encode() + b"\n")}
        except OSError as error:
            self.kill()
            reply = {"error": str(error)}
        return {"fault": _skipped(self._job).to_json()} if self._job else reply

    def _ask(self, line: bytes) -> list[Any]:
        with self._changing:
            if not (self._workers or self._job):
                self._workers.extend(map(self._spawn, range(len(self._devices))))
            waiting = {process.stdout: (process, log) for process, log in self._workers if process.stdout}
        answers, end = dict.fromkeys(waiting), time.monotonic() + self.patience
        for process, _ in waiting.values():
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):  # its output tells why
                process.stdin.write(line)
        while waiting:
            ready = select.select(list(waiting), [], [], max(0.0, end - time.monotonic()))[0]
            if not ready:
                raise TimeoutError(f"no answer in {self.patience:g} s")
            log = waiting.pop(ready[0])[1]
            answer = answers[ready[0]] = json.loads(ready[0].readline() or "null")
            if answer is None:
                log.seek(0)
                last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise ChildProcessError(f"the worker died: {last or 'it printed nothing'}")
            if "error" in answer:
                raise ChildProcessError(answer["error"])
        return list(answers.values())

    def _spawn(self, number: int) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        device, log = self._devices[number], tempfile.TemporaryFile()  # noqa: SIM115
        shared = [self.store.fileno()] if self.store and number == 0 else []
        env = {name: value for name, value in os.environ.items() if name not in (*LOGIN_ONLY, *_MASKS)}
        env.update({**device.env, **(self._route.variables(device.env) if self._route else {})})
        command = [device.python, "-I", "-B", "-c", self._source, device.name, *map(str, (number, *shared))]
        pipe = subprocess.PIPE
        return subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=log, env=env, pass_fds=shared
        ), log
