"""The options that floDl's `fdl` takes before or after any command, and those that may be given once."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperCommand

from .common import VERBOSITY

HELP = (
    "As in floDl, @NAME before the command means --env NAME, and -q, --ansi and --no-ansi go anywhere. "
    "-q hides a playbook's progress. `join` passes all three on to the binary."
)
_VARIABLES = {
    "-q": (VERBOSITY, "0"),
    "--quiet": (VERBOSITY, "0"),
    "--ansi": ("FLODL_COLOR", "always"),
    "--no-ansi": ("FLODL_COLOR", "never"),
}
_LEADING = re.compile(r"@.+|--env(=.*)?|-v+|--verbose")
_INSTEAD = "To merge files, name the lower one with `inherit-from:` in the upper one."


def apply_global_options(words: Sequence[str]) -> list[str]:
    """Sets floDl's variables for the switches. Returns the other words, with the command first."""
    end = words.index("--") if "--" in words else len(words)
    os.environ.update(_VARIABLES[word] for word in words[:end] if word in _VARIABLES)
    rest = [word for word in words[:end] if word not in _VARIABLES]
    moved: list[str] = []
    while rest and (_LEADING.fullmatch(rest[0]) or moved[-1:] == ["--env"]):
        moved.append(re.sub("^@", "--env=", rest.pop(0)))
    return [*rest[:1], *moved, *rest[1:], *words[end:]]


class Command(TyperCommand):
    """Refuses a second file or overlay, which would silently replace the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if option.name in ("file", "env") and given.count(option) > 1:
                raise typer.BadParameter(
                    f"It is given more than once. {_INSTEAD}", ctx, param_hint=option.opts[0]
                )
        return super().parse_args(ctx, args)
