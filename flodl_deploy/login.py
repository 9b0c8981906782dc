"""Commands that run our Python on a host, whatever the login's shell is and whatever it prints first.

sshd hands a command to that shell. csh takes no line break in quotes and expands `!` there, and fish reads
a backslash before a quote or a backslash.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

# Where none is named, `python3` serves if it is new enough, as an upgrade then changes nothing for us.
PYTHONS = (
    "python3",
    "/usr/bin/python3",
    *(f"{folder}python3.{minor}" for folder in ("", "/usr/bin/") for minor in range(14, 7, -1)),
)


def python_command(source: str, python: str | None, *arguments: str) -> list[str]:
    """The words that run `source` with only the standard library, in `python` or else one that will do."""
    program = ["-ISc", _one_line(source), *arguments]
    return [python, *program] if python else first_python(PYTHONS, (3, 8), program)


def first_python(names: Sequence[str], oldest: tuple[int, int], arguments: Sequence[str]) -> list[str]:
    """The words that run the first of these Pythons that is new enough."""
    fits = f'"$name" -ISc "import sys; sys.exit(sys.version_info < {oldest})" </dev/null 2>/dev/null'
    none = "echo There is no Python {}.{} or newer. >&2; exit 127".format(*oldest)
    loop = f'for name in {shlex.join(names)}; do {fits} && exec "$name" "$@"; done; {none}'
    return ["/bin/sh", "-c", loop, "sh", *arguments]


def _one_line(source: str) -> str:
    text = re.sub(r"""[!"'\\\x00-\x09\x0b-\x1f]""", lambda found: f"\\x{ord(found[0]):02x}", source)
    return 'exec("{}")'.format(text.replace("\n", "\\n"))


def reply_in(output: str) -> Any:
    """The last line that is a JSON object or list. Our programs begin it with a line break."""
    for line in reversed(output.splitlines()):
        if line.startswith(("{", "[")):
            try:
                return json.loads(line)
            except ValueError:
                continue
    raise ValueError("no reply")
