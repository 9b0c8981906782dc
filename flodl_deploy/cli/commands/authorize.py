"""`authorize`: make the SSH keys of an image's clones, and authorize them at the far ends."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ...access.clones import authorize_clones
from ..common import EnvOption, FileOption, load, note


def authorize(
    folder: Annotated[Path, typer.Argument(help="Where the keys are, or are to be made.")],
    file: FileOption = None,
    env: EnvOption = None,
    withdraw: Annotated[bool, typer.Option("--withdraw", help="Remove their lines instead.")] = False,
) -> None:
    """Make the SSH keys of an image's clones, and authorize each for its one purpose."""
    for done in authorize_clones(load(file, env), folder, withdraw=withdraw):
        print(f"{done.key}  {done.login}  {'changed' if done.changed else 'no change'}")
        for finding in done.warnings:
            note(f"warning: {finding}")
