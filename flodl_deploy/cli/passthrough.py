"""The options that pass through to Ansible, declared once for every command that runs a playbook."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from .common import VerboseOption
from .runner import Flags

Command = Callable[..., None]


def _option(kind: Any, *names: str, **settings: Any) -> Any:
    return Annotated[kind, typer.Option(*names, **settings)]


_OPTIONS = {  # by their fields in Flags
    "limit": _option(str | None, "--limit", "-l", metavar="HOSTS", help="Act on these hosts or groups only."),
    "inventories": _option(
        list[str] | None,
        "--inventory",
        "-i",
        metavar="SOURCE",
        help="An Ansible inventory to add to the file's hosts.",
    ),
    "ask_become_pass": _option(bool, "--ask-become-pass", "-K", help="Ask for the sudo password."),
    "ask_vault_pass": _option(bool, "--ask-vault-pass", "-J", help="Ask for the Vault password."),
    "vault_password_file": _option(
        Path | None, "--vault-password-file", help="A file with the Vault password."
    ),
    "vault_ids": _option(
        list[str] | None, "--vault-id", metavar="ID", help="A Vault identity, as in Ansible."
    ),
    "verbose": VerboseOption,
}


def with_flags(*, limit: bool = True) -> Callable[[Command], Command]:
    """Show typer these options in place of the command's parameter `flags`, which then receives them."""
    names = [name for name in _OPTIONS if limit or name != "limit"]
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Flags, name), annotation=_OPTIONS[name]
        )
        for name in names
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            flags = Flags(**{name: given.pop(name) for name in names})
            command(flags=flags, **given)

        own = inspect.signature(command, eval_str=True).parameters
        parameters = [*(one for one in own.values() if one.name != "flags"), *added]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return decorate
