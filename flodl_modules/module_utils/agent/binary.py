"""Prepares the user's binary, and starts it as floDl's agent."""

from __future__ import annotations

import contextlib
import json
import os
import select
from dataclasses import asdict, dataclass
from typing import IO, Any, Callable, Iterator

from ..base.isolate import isolated
from .recipe import Place, Program, Recipe
from .tether import Tether
from .transcript import PREFIX, Transcript

LINE_BYTES = 16_000  # a longer line is passed on in pieces


@dataclass(frozen=True)
class Binary:
    recipe: Recipe
    place: Place
    token: str | None
    say: Callable[[str], None]
    deployed: bool = False  # a deploy has installed libtorch and built the source

    def prepare(self, last: Program | None = None) -> Program:
        """`last` lends its signature, if nothing that it rests on has changed.

        A service does it in a child, so that the 10 MB of code which it takes do not stay while it waits.
        """

        def prepare() -> Program:
            from .preparation import Preparation

            return Preparation(self.recipe, self.place, self.say, self.deployed).program(last)

        def apart() -> dict[str, Any]:
            os.dup2(log, 2)
            os.close(log)
            return asdict(prepare())

        if not self.deployed:
            return prepare()
        log = os.dup(2)
        try:
            return Program(**isolated(apart))
        finally:
            os.close(log)

    def start(self, program: Program, address: tuple[str, int], **outputs: IO[bytes]) -> Tether:
        spec = {
            "host": self.recipe.host,
            "controller_host": address[0],
            "controller_port": address[1],
            "salt_hex": self.token,
            **program.facts,
        }
        encoded = json.dumps({key: value for key, value in spec.items() if value is not None}).encode().hex()
        env = {**program.env, "FLODL_INTERNAL_AGENT_JSON": encoded}
        return Tether(program.command, env=env, cwd=program.cwd, is_launcher=False, **outputs)

    @contextlib.contextmanager
    def followed(self, program: Program, address: tuple[str, int], *, quiet: bool) -> Iterator[Running]:
        """`quiet` keeps the lines of floDl's agent out of our output."""
        with contextlib.ExitStack() as held:
            (out, to_out), (err, to_err) = os.pipe(), os.pipe()
            for reader in (out, err):
                held.callback(os.close, reader)
            with open(to_out, "wb") as stdout, open(to_err, "wb") as stderr:
                tether = self.start(program, address, stdout=stdout, stderr=stderr)
            running = Running(tether, {out: 1, err: 2}, quiet)
            try:
                with tether:
                    yield running
            finally:
                running.drain()


class Running:
    """A binary whose output is passed on, and read for a transcript."""

    def __init__(self, tether: Tether, outputs: dict[int, int], quiet: bool) -> None:
        self.transcript = Transcript()
        self._tether, self._outputs, self._quiet = tether, outputs, quiet
        self._unread = dict.fromkeys(outputs, b"")

    def wait(self, timeout: float) -> int | None:
        """Its status, negative for a signal. None after some output or the timeout, if it runs on."""
        self._read(timeout if self._unread else 0)
        return self._tether.wait(0 if self._unread else timeout)

    def drain(self) -> None:
        for _ in range(64):  # more than a pipe holds, and a bound should a process have escaped
            if not self._read(0):
                break

    def _read(self, timeout: float) -> bool:
        ready = select.select(list(self._unread), [], [], timeout)[0]
        for pipe in ready:
            block = os.read(pipe, 1 << 16)
            *lines, rest = (self._unread.pop(pipe) + block).split(b"\n")
            if block and len(rest) < LINE_BYTES:
                self._unread[pipe] = rest
            elif block:
                lines, self._unread[pipe] = [*lines, rest], b""
            elif rest:
                lines.append(rest)
            for line in lines:
                self._pass_on(line, self._outputs[pipe])
        return bool(ready)

    def _pass_on(self, line: bytes, output: int) -> None:
        self.transcript.hear(line.decode(errors="replace"))
        if not (self._quiet and PREFIX.encode() in line):
            with contextlib.suppress(OSError):
                os.write(output, line + b"\n")
