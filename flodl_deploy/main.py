"""The `fdl-deploy` command."""

from __future__ import annotations

import re
import sys
from typing import Annotated

import typer

from flodl_modules.module_utils.files import explain_os_error
from flodl_modules.module_utils.findings import Refusal

from .commands.ask import chat, generate
from .commands.down import down
from .commands.drain import drain, failback
from .commands.fetch import fetch
from .commands.image import image
from .commands.init import init
from .commands.join import join
from .commands.key import key
from .commands.plan import plan
from .commands.probe import probe
from .commands.start import start
from .commands.status import logs, status
from .commands.up import up
from .commands.validate import validate
from .common import note

app = typer.Typer(
    help="From one cluster file to machines that are probed, prepared and joined.",
    epilog="Begin with `fdl-deploy init HOST...`, then `fdl-deploy up`. A command exits 0 when it is done, "
    "1 for a fault that may pass, and 2 for a wrong file or call or a fault that will not pass.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fdl-deploy {version('flodl-deploy')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


for command in (
    init,
    validate,
    probe,
    plan,
    fetch,
    up,
    start,
    status,
    logs,
    generate,
    chat,
    key,
    join,
    drain,
    failback,
    image,
    down,
):
    # The list of commands would otherwise cut a long first sentence short.
    app.command(short_help=re.split(r"(?<=\.)\s", command.__doc__ or "")[0])(command)


def main() -> None:
    try:
        app()
    except (Refusal, OSError) as error:
        refusal = error if isinstance(error, Refusal) else explain_os_error(error)
        note(f"error: {refusal}")
        sys.exit(refusal.exit_code)
