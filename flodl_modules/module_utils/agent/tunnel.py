"""The way to floDl's launcher: straight, or through an SSH forward."""

from __future__ import annotations

import contextlib
import socket
import tempfile
import time
from typing import IO, Any, Iterator

from ..access.trial import require
from ..address import join_address
from ..client import Client
from ..findings import Refusal, refuse
from ..remote import Purpose, Remote, ssh_options
from .recipe import Place, Recipe
from .tether import Tether

LOOPBACK = "127.0.0.1"
OPEN_WAIT = 20.0
ANSWER_WAIT = 5.0


def options_for(recipe: Recipe, place: Place, purpose: Purpose) -> list[str]:
    """As in floDl, the key and options of `join.ssh` serve the data and the source too."""
    ssh = recipe.ssh or {}
    return ssh_options(place.keys, purpose, ssh.get("identity_file"), ssh.get("options") or ())


@contextlib.contextmanager
def way_to_launcher(recipe: Recipe, place: Place) -> Iterator[tuple[str, int]]:
    """The address to dial. Each tunnel takes a free port, so one that an old agent left is no obstacle."""
    if not recipe.ssh:
        yield recipe.controller_host, recipe.controller_port
        return
    require("ssh")
    hop = Remote(recipe.ssh["target"], recipe.ssh.get("user"), recipe.ssh.get("port"))
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    far = join_address(recipe.controller_host, recipe.controller_port)
    command = hop.ssh([*options_for(recipe, place, "tunnel"), "ExitOnForwardFailure=yes"])
    command += ["-N", "-T", "-L", f"{LOOPBACK}:{port}:{far}", "--", hop.login]
    with tempfile.TemporaryFile("a+b") as said, Tether(command, stdout=said, stderr=said) as ssh:
        if fault := _fault(ssh, port, said):
            cause = f"The tunnel to {far} through {hop.login} {fault}."
            fix = "Check that host, and that this user's key may forward to that port."
            raise refuse("tunnel-failed", cause, fix, log=_text(said))
        yield LOOPBACK, port


def _fault(ssh: Tether, port: int, said: IO[bytes]) -> str | None:
    """A live ssh proves nothing, so a connection is sent through. A closed port beyond it is no fault."""
    deadline = time.monotonic() + OPEN_WAIT
    while True:
        if ssh.wait(0.05) is not None:
            return "did not open"
        try:
            stream = socket.create_connection((LOOPBACK, port), ANSWER_WAIT)
            break
        except OSError:
            if time.monotonic() > deadline:
                return f"did not open in {OPEN_WAIT:g} s"
    with contextlib.suppress(Refusal):
        Client(lambda: stream, timeout=ANSWER_WAIT).state()
    return "is forbidden there" if "administratively prohibited" in _text(said) else None


def _text(said: IO[bytes]) -> str:
    said.seek(0)
    return said.read(4000).decode(errors="replace").strip()


def launcher_state(address: tuple[str, int]) -> dict[str, Any] | None:
    """None where no launcher answers, as between two runs."""
    try:
        return Client.direct(*address, timeout=ANSWER_WAIT).state()
    except Refusal:
        return None
