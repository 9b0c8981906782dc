"""A host's side of the deep probe: a process that keeps one worker for each device of the job.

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
from functools import partial
from typing import IO, Any, Callable, Mapping, NoReturn, Sequence

from ..agent.activity import gpu_program, running_job
from ..agent.route import Route, advertised
from ..base.address import listen, resolve
from ..base.findings import WARNING, Finding, Refusal
from ..base.layout import Layout
from ..base.looks import LOGIN_ONLY
from ..system.gpus.gpu import MASKS
from . import deep_libtorch, deep_worker
from .deep_devices import Device, deployed_devices
from .dial import Line

WATCH = 0.25  # seconds between looks for a job, whose ranks need longer than that to import torch
PRIVATE = "In the host's env, let NCCL_SOCKET_IFNAME name a private interface that reaches the other hosts."
# The job's Python has none of our code, so its command line brings the worker's modules.
_LOADER = """
import json, sys, types
for name, source in json.loads(sys.argv.pop(1)):
    module = sys.modules["probe." + name] = types.ModuleType("probe." + name)
    module.__package__ = "probe"
    exec(source, vars(module))
sys.modules["probe.deep_worker"].serve(module.Worker, *sys.argv[1:])
"""


def lift_memlock() -> None:
    """As far as this login may. The job's unit has no limit, and NCCL over InfiniBand needs that."""
    for limit in (resource.getrlimit(resource.RLIMIT_MEMLOCK)[1], resource.RLIM_INFINITY):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))


def begin(layout: Layout, peers: Sequence[str], *, patience: float, lifetime: float) -> dict[str, Any]:
    """Start the process for what is deployed here. Call it as the service's user, in a session of its own."""
    if job := running_job(layout) or gpu_program():
        return {"findings": [_skipped(job).to_json()]}
    devices, recipe = deployed_devices(layout)
    if not devices:
        return {}  # so its report has no such check, rather than one that passed
    route, findings = None, []
    try:
        route = advertised(recipe(), [ip for peer in peers for ip in resolve(peer)], devices[0].env)
    except Refusal as refusal:
        fault = refusal.findings[0]
        fix = PRIVATE if fault.code == "public-address" and devices[0].in_libtorch else fault.fix
        findings.append(Finding("deep-skipped", f"No all-reduce ran here. {fault.cause}", fix, WARNING))
    started = start(devices, route, partial(running_job, layout), patience=patience, lifetime=lifetime)
    return {**started, "findings": [finding.to_json() for finding in findings]}


def _skipped(job: str) -> Finding:
    """An error, since a probe that exits 0 would pass for proof of health."""
    fix = "Probe again when it has ended. If it is this cluster's, `fdl-deploy down` stops it."
    return Finding("deep-skipped", f"The deep probe has not proved this host, as it runs {job}.", fix)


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
        modules = (deep_worker, deep_libtorch) if devices[0].in_libtorch else (deep_worker,)
        sources = [(module.__name__.rpartition(".")[2], inspect.getsource(module)) for module in modules]
        pool = _Pool(devices, route, store, patience, json.dumps(sources))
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
        sources: str,
    ) -> None:
        self.store, self.patience = store, patience
        self._devices, self._route, self._sources = devices, route, sources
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
        env = {name: value for name, value in os.environ.items() if name not in (*LOGIN_ONLY, *MASKS)}
        env.update({**device.env, **(self._route.variables(device.env) if self._route else {})})
        command = [device.python, "-I", "-B", "-c", _LOADER, self._sources, device.name]
        command += map(str, (number, *shared))
        pipe = subprocess.PIPE
        return subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=log, env=env, pass_fds=shared
        ), log
