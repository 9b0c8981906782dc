"""The `fdl-deploy` command."""

from __future__ import annotations

import gc
import importlib
import re
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from flodl_modules.module_utils.base.files import explain_os_error
from flodl_modules.module_utils.base.findings import Refusal

from .cli.common import note
from .cli.global_options import HELP, Command, apply_global_options

# Each command, in the order of the help, with its module.
COMMANDS = {
    **{name: name for name in ("init", "validate", "probe", "plan", "fetch", "up", "start", "status")},
    "logs": "status",
    "run": "run",
    "cancel": "run",
    "stacks": "results",
    "pull": "results",
    "generate": "ask",
    "chat": "ask",
    **{name: name for name in ("key", "join", "drain")},
    "failback": "drain",
    **{name: name for name in ("image", "authorize", "down")},
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fdl-deploy {version('flodl-deploy')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        help="From one cluster file to machines that are probed, prepared and joined.",
        epilog="Begin with `fdl-deploy init HOST...`, then `fdl-deploy up`. A command exits 0 when it is "
        "done, 1 for a fault that may pass, and 2 for a wrong file or call or a fault that will not pass."
        f"\n\n{HELP}",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for name in names:
        command = getattr(importlib.import_module(f".cli.commands.{COMMANDS[name]}", __package__), name)
        # The list of commands would otherwise cut a long first sentence short.
        app.command(cls=Command, short_help=re.split(r"(?<=\.)\s", command.__doc__ or "")[0])(command)
    return app


def main() -> None:
    sys.argv[1:] = apply_global_options(sys.argv[1:])
    try:
        app = make_app([name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS)  # imports take time
        gc.freeze()  # no collection walks them again, not even at the exit
        app()
    except (Refusal, OSError) as error:
        refusal = error if isinstance(error, Refusal) else explain_os_error(error)
        note(f"error: {refusal}")
        sys.exit(refusal.exit_code)
