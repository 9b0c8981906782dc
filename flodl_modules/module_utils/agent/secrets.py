"""The variables of `deploy.secrets` on a host: where their values lie, and keeping them out of logs.

They lie in the release, and the manifest has only their HMAC under the token. A new value so makes a new
release, which a rollback undoes.
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Iterable, Sequence

from ..base.diffs import MASK
from ..base.findings import refuse
from ..base.layout import read_stored
from ..install.release import RANK_SECRETS

SHORTEST = 4  # to mask less would garble a log, and tell the value by doing so


def read_secrets(release: Path, names: Sequence[str]) -> dict[str, str]:
    """A deploy puts them in the release. A clone inherits them from its `env` input."""
    stored = read_stored(release / RANK_SECRETS, {"values": {str: str}})
    known = {**os.environ, **(stored["values"] if stored else {})}
    if missing := [name for name in names if not known.get(name)]:
        cause = f"deploy.secrets names {', '.join(missing)}, for which this host has no value."
        raise refuse(
            "secret-missing", cause, "Run `fdl-deploy up`. Give a clone the value in its `env` input."
        )
    return {name: known[name] for name in names}


class Masking:
    """Hides each line of these values in a program's output, also as JSON or `repr` would escape it."""

    def __init__(self, values: Iterable[str]) -> None:
        lines = [line.strip() for value in values for line in value.splitlines()]
        forms = (form for line in lines for form in (line, json.dumps(line)[1:-1], repr(line)[1:-1]))
        texts = {os.fsencode(form) for form in forms if len(form) >= SHORTEST}
        self._texts = sorted(texts, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._texts)))

    def hide(self, data: bytes) -> bytes:
        return self._pattern.sub(MASK.encode(), data) if self._texts else data

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """An unfinished line as the part that may be shown, and an end that may be a secret's start."""
        cut = len(data)
        for text in self._texts:
            starts = range(max(0, len(data) - len(text) + 1), cut)
            cut = next((at for at in starts if data[at] == text[0] and text.startswith(data[at:])), cut)
        if self._texts:  # no cut may fall inside a whole one
            cut = next(
                (one.start() for one in self._pattern.finditer(data) if one.start() < cut < one.end()), cut
            )
        return data[:cut], data[cut:]
