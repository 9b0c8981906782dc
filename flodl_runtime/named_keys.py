"""The record of a cluster's named API keys. It holds no secret, as a key follows from it and the token.

Controllers and stages each keep a copy and merge one another's, so it outlives any one host.
"""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flodl_modules.module_utils.base.files import digest, write_json
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.layout import FORMAT, read_stored

from .protocol import printable

DEFAULT, COMMAND_LINE = "default", "fdl-deploy"  # whom other requests are counted for
MAX_NAMES = 5000
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_PER_MESSAGE = 500


class Issue(NamedTuple):
    """Of two copies, the greater is right: a later issue, or the same one revoked."""

    at: int  # Unix time
    revoked: bool


class NamedKeys:
    """For each name, when its key was issued and whether it is revoked. Every change is stored in a file."""

    def __init__(self, file: Path) -> None:
        self._file = file
        stored = (read_stored(file, {"keys": {str: [int, bool]}}, entries="keys") or {}).get("keys", {})
        self.issues = {name: Issue(*issue) for name, issue in stored.items()}
        self.digest = digest(self.issues)  # equal for equal copies

    def issue(self, name: str) -> bool:
        """Give the name a key, unless it has one. Returns whether it is new."""
        if not _NAME.fullmatch(name) or name in (DEFAULT, COMMAND_LINE):
            fix = f"Use up to 64 letters, digits and `._@-`, other than {DEFAULT} and {COMMAND_LINE}."
            raise refuse("bad-key-name", f"No key can be named {printable(name)!r}.", fix, permanent=True)
        former = self.issues.get(name)
        if former and not former.revoked:
            return False
        if not former and len(self.issues) >= MAX_NAMES:
            cause = f"Keys have been issued under {MAX_NAMES} names."
            raise refuse("bad-key-name", cause, "Use the name of a revoked key.", permanent=True)
        return self.merge({name: (max(int(time.time()), former.at + 1 if former else 0), False)})

    def revoke(self, name: str) -> bool:
        """Returns whether it was valid until now."""
        if name not in self.issues:
            fix = "See `fdl-deploy key --list`. To replace the default key, set deploy.api_key_file."
            raise refuse("bad-key-name", f"No named key is called {printable(name)!r}.", fix, permanent=True)
        return self.merge({name: (self.issues[name].at, True)})

    def merge(self, theirs: Mapping[str, Sequence[Any]]) -> bool:
        """Take what is newer in another copy, and store it. Returns whether anything was."""
        offered = {name: Issue(int(at), bool(revoked)) for name, (at, revoked) in theirs.items()}
        newer = {name: one for name, one in offered.items() if one > self.issues.get(name, (-1,))}
        if newer:
            self.issues = self.issues | newer  # first: a full disk must not keep a revoked key valid
            self.digest = digest(self.issues)
            write_json(self._file, {"format": FORMAT, "keys": self.issues}, 0o600)
        return bool(newer)

    def parts(self) -> list[dict[str, Issue]]:
        """The record in pieces that each fit a message."""
        items = list(self.issues.items())
        return [dict(items[at : at + _PER_MESSAGE]) for at in range(0, len(items), _PER_MESSAGE)]
