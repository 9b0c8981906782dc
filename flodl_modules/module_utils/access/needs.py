"""What a recipe needs from other machines, one need for each key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

from ..base.address import join_address
from ..base.findings import refuse
from ..base.remote import Purpose, Remote, parse_endpoint, parse_ssh

CONTROLLER_PORT = 1337


@dataclass(frozen=True)
class Need:
    purpose: Purpose
    remote: Remote
    target: str  # the URL, or for the tunnel the host:port to forward to


def needs_of(recipe: Mapping[str, Any]) -> list[Need]:
    """From the keys `tunnel`, `controller`, `data_source` and `source`, each of which may be unset."""
    needs, key = [], "tunnel"
    urls: dict[str, Purpose] = {"data_source": "data", "source": "source"}
    try:
        if recipe.get(key):
            login, key = parse_ssh(recipe[key]), "controller"
            host, port = parse_endpoint(recipe.get(key) or "127.0.0.1")
            hop = Remote(login["target"], login.get("user"), login.get("port"))
            needs.append(Need("tunnel", hop, join_address(host, port or CONTROLLER_PORT)))
        for key, purpose in urls.items():
            if remote := Remote.of_url(recipe.get(key) or ""):
                needs.append(Need(purpose, remote, recipe[key]))
    except ValueError as error:
        forms = {"tunnel": "[user@]host[:port]", "controller": "host[:port]"}
        fix = f"{error}Write it as {forms.get(key, 'scheme://[user@]host[:port]/absolute/path')}."
        raise refuse("bad-value", f"Cannot read {key}: {recipe[key]!r}.", fix, permanent=True) from None
    return needs
