"""Asks the binary which model it trains, so that the launcher can turn away a host with another."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Callable, Mapping, Sequence

from ..base.files import digest, write_json
from ..base.layout import FORMAT, read_stored
from .tether import Tether

TIME_LIMIT = 120.0
READ_LIMIT = 1 << 20


def model_signature(
    command: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: Path | None,
    cache: Path,
    say: Callable[[str], None],
    limit: float = TIME_LIMIT,
) -> str | None:
    """The signature, or None with a warning. Either is kept until the binary or its arguments change."""
    status = Path(command[0]).stat()
    key = digest([list(command), status.st_size, status.st_mtime_ns])
    kept = read_stored(cache)
    if kept is None or kept["key"] != key:
        signature, why = _ask(command, env, cwd, limit)
        kept = {"format": FORMAT, "key": key, "signature": signature, "why": why}
        write_json(cache, kept)
    if kept["signature"] is None:
        say(f"warning: the signature probe {kept['why']}; joining without a model signature")
        return None
    return str(kept["signature"])


def _ask(
    command: Sequence[str], env: Mapping[str, str], cwd: Path | None, limit: float
) -> tuple[str | None, str]:
    with tempfile.TemporaryFile() as output:
        with Tether(
            command, env={**env, "FLODL_INTERNAL_MODEL_SIG_PROBE": "1"}, cwd=cwd, stdout=output
        ) as probe:
            status = probe.wait(limit)
        output.seek(max(0, output.seek(0, 2) - READ_LIMIT))
        found = re.findall(rb"^flodl-model-sig: ([0-9a-fA-F]{64})\s*$", output.read(), re.MULTILINE)
    if status != 0:
        return None, f"ran past {limit:g} s" if status is None else f"ended with status {status}"
    return (found[-1].decode().lower(), "") if found else (None, "printed no signature")
