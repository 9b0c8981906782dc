"""Reaches the controller that a file has deployed: directly on this machine, else through SSH."""

from __future__ import annotations

import contextlib
import queue
import shlex
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.client import Client
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.base.tls import Credentials

from ..config import Cluster, Controller, declared_token
from ..fleet.roster import PRESENT, LocalRoster
from ..login import python_command
from ..records import Records
from ..ssh import is_local, ssh_arguments, ssh_command
from .common import load, note
from .token import read_deployed

# Joins standard input and output to a port. Unlike `ssh -W`, it works where forwarding is off.
# Once connected it prints GREETING, which ends whatever the login's shell has printed.
GREETING = b"\0flodl-relay\0"
NO_LISTENER = 111  # its exit status where the port is closed
LOGIN_WAIT = 30.0
ACTIVE_WAIT = 10.0  # for the other controller, once one with no stages has answered
RELAY = f"""
import os, select, socket, sys
try:
    link = socket.create_connection((sys.argv[1], int(sys.argv[2])), 10)
except ConnectionRefusedError:
    sys.exit({NO_LISTENER})
except OSError as error:
    sys.exit("port %s: %s" % (sys.argv[2], error))
os.write(1, {GREETING!r})
while True:
    for source in select.select([0, link], [], [])[0]:
        data = os.read(0, 65536) if source == 0 else link.recv(65536)
        if not data:
            sys.exit()
        link.sendall(data) if source == 0 else (sys.stdout.buffer.write(data), sys.stdout.flush())
"""


def load_deployed(file: Path | None, env: str | None, inventories: Sequence[str] | None = None) -> Cluster:
    """The file's cluster, despite harmless faults, and with the name, home and port of its last deploy."""
    cluster = load(file, env, lenient=True)
    if cluster.traits.asks_hosts:  # the playbook that asks them does this
        return cluster
    for fault in cluster.faults:
        note(f"warning: {fault}")
    deployed = _as_last_deployed(cluster, inventories or ())
    was, now = _described(deployed), _described(cluster)
    if was != now:
        if _answers(cluster):  # another control node has deployed the edit
            return cluster
        note(f"warning: the file now says {now}. This is {was}, as it was last deployed.")
    return deployed


def _as_last_deployed(cluster: Cluster, inventories: Sequence[str]) -> Cluster:
    local = LocalRoster(cluster, inventories)
    local.follow_rename()
    name = min((entry.former for entry in local.roster.having(PRESENT)), default="") or cluster.name
    cluster = replace(cluster, name=name, home=str(local.home) if local.home else cluster.home)
    origin = (Records.of(cluster).access() or {}).get("origin")
    if cluster.controller and origin:
        first, port = cluster.controller, origin["port"]
        standby = first.standby and replace(first.standby, port=port)
        return replace(cluster, controller=replace(first, port=port, standby=standby))
    return cluster


def _described(cluster: Cluster) -> str:
    return f"{cluster.name} at {cluster.controller.url}" if cluster.controller else cluster.name


def _answers(cluster: Cluster) -> bool:
    try:
        with controller_client(cluster, asks=False) as client:
            return bool(state_of(client).get("cluster") == cluster.name)
    except Refusal:
        return False


@contextlib.contextmanager
def controller_client(
    cluster: Cluster, *, asks: bool, token: str | None = None, at: Controller | None = None
) -> Iterator[Client]:
    """`asks` is whether the client is to ask or steer, which needs credentials. The state needs none.

    `token` is for a caller that has already read it on the host. `at` chooses among two controllers.
    """
    controller = cluster.controller
    host = cluster.host(controller.host) if controller else None
    if controller is None or host is None or cluster.traits.asks_hosts:
        cause = f"{cluster.path} describes no controller of ours."
        raise refuse(
            "no-controller",
            cause,
            "Pass a file of the workload pipeline or torch.",
            permanent=True,
        )
    record, controller = access_record(cluster), at or answering(cluster)
    credentials = Credentials.from_json(record["credentials"]) if "credentials" in record else None
    if not credentials:
        token = token or own_token(cluster) or (read_deployed(cluster, controller).token if asks else None)
    if not credentials and token:
        from flodl_runtime.links.certificates import command_credentials

        credentials = command_credentials(token)
    with _client_of(cluster, controller, credentials) as client:
        yield client


def answering(cluster: Cluster) -> Controller:
    """The controller to ask. Of two, one that has stages comes first: the other may be cut off from it."""
    assert cluster.controller
    if not cluster.controller.standby:
        return cluster.controller
    answers: queue.SimpleQueue[tuple[Controller | None, bool]] = queue.SimpleQueue()

    def ask(controller: Controller) -> None:
        found: Controller | None = None
        has_stages = False
        try:
            with _client_of(cluster, controller, None) as client:
                has_stages = client.standing()["standing"]["stages"] > 0
            found = controller
        except Refusal as refusal:
            found = controller if refusal.findings[0].code == "plain-http" else None
        finally:
            answers.put((found, has_stages))

    for one in cluster.controller.each:
        threading.Thread(target=ask, args=(one,), daemon=True).start()
    found, has_stages = answers.get()
    if not has_stages:
        with contextlib.suppress(queue.Empty):
            other, has_stages = answers.get(timeout=ACTIVE_WAIT if found else None)
            found = other if has_stages else found or other
    return found or cluster.controller


@contextlib.contextmanager
def _client_of(cluster: Cluster, controller: Controller, credentials: Credentials | None) -> Iterator[Client]:
    record = login_of(cluster, controller)
    place = f"port {controller.port} of {controller.host}"
    cause = f"The cluster {cluster.name} is down: no controller listens on {place}."
    fix = f"Start it with `fdl-deploy up`. If it should be up, see `fdl-deploy logs {controller.host}`."
    fix += " `logs` and `pull` read its runs meanwhile." * cluster.traits.has_runs
    down = refuse("controller-unreachable", cause, fix)
    if record["ssh"] is None:
        yield Client.direct(controller.inside, controller.port, credentials, down=down)
        return
    relay = shlex.join(python_command(RELAY, record["python"], controller.inside, str(controller.port)))
    with Tunnel(ssh_command(record["ssh"], relay), controller.host) as tunnel:
        yield Client(tunnel.connect, credentials, place=place, down=down)


def access_record(cluster: Cluster) -> dict[str, Any]:
    """How the last deploy reached the controller, else how the file says to."""
    host = cluster.controller.host if cluster.controller else ""
    return Records.of(cluster).access() or _login_in_file(cluster, host)


def login_of(cluster: Cluster, controller: Controller) -> dict[str, Any]:
    """The `ssh` and `python` of either controller's host."""
    record = access_record(cluster)
    if controller is cluster.controller:
        return record
    standby: dict[str, Any] = record.get("standby", {})
    return standby if standby.get("host") == controller.host else _login_in_file(cluster, controller.host)


def _login_in_file(cluster: Cluster, name: str) -> dict[str, Any]:
    host = cluster.host(name)
    ssh = ssh_arguments(cluster, host.ssh) if host and host.ssh and not is_local(host) else None
    return {"ssh": ssh, "python": None}


def state_of(client: Client) -> dict[str, Any]:
    """All of it where our credentials are accepted, else the open page. SSH has vouched for the host."""
    try:
        return client.state()
    except Refusal as refusal:
        if refusal.findings[0].code not in ("wrong-token", "not-a-controller"):
            raise
    return client.anonymous().state()


def own_token(cluster: Cluster) -> str | None:
    """The token that the file names or this machine has kept."""
    try:
        return declared_token(cluster) or Records.of(cluster).token()
    except Refusal:  # such as a variable that only the first admin has
        return None


class Tunnel:
    """Runs ssh for each connection, and adds what ssh said to a failure."""

    def __init__(self, command: Sequence[str], host: str) -> None:
        self._command, self._host = command, host
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed on exit
        self._process: subprocess.Popen[bytes] | None = None

    def connect(self) -> socket.socket:
        self._end()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                self._command, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=self._errors
            )
        ours.settimeout(LOGIN_WAIT)
        heard = b""
        try:
            while not heard.endswith(GREETING) and (byte := ours.recv(1)):
                heard = heard[-len(GREETING) :] + byte
            if not heard.endswith(GREETING):
                self._end()
                closed = self._process.returncode == NO_LISTENER
                raise (
                    ConnectionRefusedError if closed else ConnectionError("the login could not connect to it")
                )
        except OSError:
            ours.close()
            raise
        return ours

    def _end(self) -> None:
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
            self._process.kill()
            self._process.wait()

    def __enter__(self) -> Tunnel:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._end()
        with self._errors:
            self._errors.seek(0)
            said = self._errors.read()[-1000:].decode(errors="replace").strip()
        if (
            not isinstance(error, Refusal)
            or not said
            or (self._process and self._process.returncode == NO_LISTENER)
        ):
            return
        if self._process and self._process.returncode == 255:
            fix = "Check that the host is up and that `ssh` logs in to it."
            raise refuse("unreachable", f"Cannot reach {self._host}: {said}", fix) from None
        raise Refusal(error.findings, permanent=error.permanent, log=error.log or said) from None
