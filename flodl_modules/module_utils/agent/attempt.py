"""One attempt to join floDl's launcher: prepare, open the tunnel, run the binary."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from typing import Any, Callable

from ..base.isolate import isolated
from .recipe import Place, Program, Recipe
from .tether import Tether
from .tunnel import way_to_launcher


@dataclass(frozen=True)
class Attempt:
    recipe: Recipe
    place: Place
    token: str | None
    say: Callable[[str], None]
    deployed: bool = False  # a deploy has installed libtorch and built the source

    def run(self, on_start: Callable[..., None]) -> int:
        """The binary's status, negative for a signal. `on_start` is told which binary has started."""
        program = self._prepare_apart() if self.deployed else self._prepare()
        with way_to_launcher(self.recipe, self.place) as (address, port):
            spec = {
                "host": self.recipe.host,
                "controller_host": address,
                "controller_port": port,
                "salt_hex": self.token,
                **program.facts,
            }
            encoded = (
                json.dumps({key: value for key, value in spec.items() if value is not None}).encode().hex()
            )
            self.say(f"dialing as {self.recipe.host} with {program.command[0]}")
            env = {**program.env, "FLODL_INTERNAL_AGENT_JSON": encoded}
            with Tether(program.command, env=env, cwd=program.cwd) as binary:
                signed = spec.get("model_sig_hex") is not None
                on_start(binary=program.command[0], signed=signed, via=[address, port])
                return binary.wait() or 0

    def _prepare(self) -> Program:
        from .preparation import Preparation

        return Preparation(self.recipe, self.place, self.say, self.deployed).program()

    def _prepare_apart(self) -> Program:
        """In a child, so that the 10 MB of code which it takes do not stay in a service that mostly waits."""
        log = os.dup(2)

        def work() -> dict[str, Any]:
            os.dup2(log, 2)
            os.close(log)
            return asdict(self._prepare())

        try:
            return Program(**isolated(work))
        finally:
            os.close(log)
