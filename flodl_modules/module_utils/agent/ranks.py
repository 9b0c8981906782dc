"""Runs torchrun, or deploy.launcher, for this host's ranks in one epoch of the cohort."""

from __future__ import annotations

import json
import os
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Mapping

from ..base.address import join_address
from ..base.files import remove, write_atomically
from ..base.proof import new_nonce
from ..script.launcher import search_path
from ..script.prepare import is_python
from ..script.requirements import package_roots, project_in
from ..system.gpus.gpu import with_only
from .job import Job
from .offer import Offer
from .output import Output, Sink
from .rank_hook import PACKAGE_PATH, SOURCE_PATH, VARIABLE
from .route import Route
from .tether import Tether

OWN_PIPES = 8  # at least, as another launcher may start more ranks than there are GPUs
_PREFIXES = {"VIRTUAL_ENV": "pyvenv.cfg", "CONDA_PREFIX": "conda-meta"}


@dataclass(frozen=True)
class Orders:
    """What the controller gives a host for a static rendezvous."""

    epoch: int
    hosts: int
    place: int  # among the hosts; the first holds rank 0
    master: str
    port: int
    backend: str
    ranks: int = 0  # on all hosts


def environment(offer: Offer, route: Route, orders: Orders, inherited: Mapping[str, str]) -> dict[str, str]:
    env = with_only(offer.gpus, inherited)
    paths = {"FLODL_DATA_PATH": offer.data_path, "FLODL_CHECKPOINT_PATH": offer.checkpoint_path}
    paths.update({name: os.pathsep.join(map(str, roots)) for name, roots in _import_roots(offer).items()})
    prefix = offer.python.parents[1]
    paths.update({name: str(prefix) for name, mark in _PREFIXES.items() if (prefix / mark).exists()})
    return {
        **env,
        **route.variables(env),
        **{name: path for name, path in paths.items() if path},
        "FLODL_BACKEND": orders.backend,
        "FLODL_EPOCH": str(orders.epoch),
        "PATH": search_path(offer.python, env),
    }


def _import_roots(offer: Offer) -> dict[str, list[Path]]:
    """A source's folder, and the packages in it that pip or `uv sync` would have installed."""
    script = offer.record.script
    folders = script.folders(offer.store.run if script.tree else offer.cwd)
    project = project_in(*folders)
    last = [*([offer.cwd] if script.tree else []), *([project / "src", project] if project else [])]
    return {SOURCE_PATH: last, PACKAGE_PATH: package_roots(script.requirements, folders)}


def launcher_variables(offer: Offer, route: Route, orders: Orders) -> dict[str, str]:
    """Not RANK or WORLD_SIZE, by which a launcher would take itself for a rank."""
    return {
        "NODE_RANK": str(orders.place),
        "NNODES": str(orders.hosts),
        "NODE_ADDR": route.ip,
        "MASTER_ADDR": orders.master,
        "MASTER_PORT": str(orders.port),
        "NPROC_PER_NODE": str(len(offer.gpus) or 1),
        "NPROC_TOTAL": str(orders.ranks),
    }


def _their_command(job: Job, variables: Mapping[str, str]) -> list[str]:
    words = [Template(word).substitute(variables) for word in job.version.launcher]
    return [*words, *(["-m", job.module] if job.module else [str(job.script)]), *job.offer.args]


def _torchrun_command(job: Job, route: Route, orders: Orders, stall: float) -> list[str]:
    offer, script = job.offer, job.script
    launcher, logs = offer.store.root / "torchrun.py", offer.store.root / "torchrun-logs"
    write_atomically(launcher, pkgutil.get_data(__name__.rpartition(".")[0], "torchrun.py") or b"")
    remove(logs)
    isolation = "-E" if offer.record.has_own_python else "-I"  # their torch may be from `pip install --user`
    return [
        *(str(offer.python), isolation, "-u", str(launcher)),
        f"--nnodes={orders.hosts}",
        f"--node-rank={orders.place}",
        f"--nproc-per-node={len(offer.gpus) or 1}",
        f"--master-addr={orders.master}",
        f"--master-port={orders.port}",
        f"--rdzv-endpoint={join_address(orders.master, orders.port)}",
        f"--rdzv-conf=timeout={max(int(stall), 60)}",
        f"--rdzv-id={orders.epoch}",
        f"--local-addr={route.ip}",
        f"--log-dir={logs}",
        "--max-restarts=0",
        *(["--module"] if job.module else [] if is_python(script) else ["--no-python"]),
        *("--", job.module or str(script), *offer.args),
    ]


def with_hook(env: Mapping[str, str], folder: Path, name: str, output: Output) -> dict[str, str]:
    """Puts rank_hook.py in the folder. Returns the environment in which every Python runs it."""
    source = pkgutil.get_data(__name__.rpartition(".")[0], "rank_hook.py") or b""
    write_atomically(folder / "sitecustomize.py", source)
    return {
        **env,
        VARIABLE: json.dumps({**output.for_hook(), "agent": os.getpid(), "name": name}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")])),
    }


class Ranks:
    """They end with this object's `close`, or with our process, however it ends."""

    def __init__(
        self, job: Job, route: Route, orders: Orders, *, name: str, stall: float, sink: Sink
    ) -> None:
        offer = job.offer
        env = {**environment(offer, route, orders, job.environ), **job.secrets, "FLODL_HOST_NAME": name}
        if job.version.launcher:
            variables = launcher_variables(offer, route, orders)
            command, env = _their_command(job, variables), {"PYTHONUNBUFFERED": "1", **env, **variables}
        else:
            command = _torchrun_command(job, route, orders, stall)
        self.hook = new_nonce()  # names the sockets on which the job's Pythons answer
        self._output = Output(max(len(offer.gpus), OWN_PIPES), sink, job.secrets.values())
        env = with_hook(env, offer.store.root / "hook", self.hook, self._output)
        may_leave_ranks = bool(job.version.launcher) or not is_python(job.script)
        with open(self._output.shared, "wb", closefd=False) as output:
            self._tether = Tether(
                command,
                env=env,
                cwd=offer.cwd,
                stdout=output,
                stderr=output,
                is_launcher=may_leave_ranks,
            )
        self.pid = self._tether.pid

    @property
    def status(self) -> int | None:
        return self._tether.wait(0)

    def ask_to_end(self) -> None:
        """torchrun passes the signal on to its ranks, and waits for them."""
        self._output.shows_failure = False
        self._tether.ask_to_end()

    @property
    def shows_failure(self) -> bool:
        """Whether the output since `ask_to_end` says that a rank has failed or was killed."""
        return self._output.shows_failure

    def close(self) -> str:
        """End them if they still run. Returns their last lines, which hold any traceback."""
        self._tether.__exit__()
        return self._output.close()
