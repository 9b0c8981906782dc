"""Asks the binary which model it trains, so that the launcher can turn away a host with another."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Callable, Mapping, Sequence

from ..base.commands import ending
from .tether import Tether

TIME_LIMIT = 120.0
READ_LIMIT = 1 << 20


def model_signature(
    command: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: Path | None,
    say: Callable[[str], None],
    limit: float = TIME_LIMIT,
) -> str | None:
    """The signature, or None with a warning."""
    with tempfile.TemporaryFile() as output:
        with Tether(
            command, env={**env, "FLODL_INTERNAL_MODEL_SIG_PROBE": "1"}, cwd=cwd, stdout=output
        ) as probe:
            status = probe.wait(limit)
        output.seek(max(0, output.seek(0, 2) - READ_LIMIT))
        found = re.findall(rb"^flodl-model-sig: ([0-9a-fA-F]{64})\s*$", output.read(), re.MULTILINE)
    if status == 0 and found:
        return str(found[-1].decode().lower())
    why = {None: f"ran past {limit:g} s", 0: "printed no signature"}.get(status, ending(status))
    say(f"warning: the signature probe {why}; joining without a model signature")
    return None
