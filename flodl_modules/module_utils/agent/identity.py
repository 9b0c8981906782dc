"""What tells this machine from another of the same name, and the token that it proves."""

from __future__ import annotations

import contextlib

from ..base.files import write_json
from ..base.layout import FORMAT, Layout, read_stored
from ..base.proof import new_nonce
from ..install.release import TOKEN


def node_identity(layout: Layout) -> str:
    """Made when the agent first runs, so an image has none, and kept, so a reboot is not a stranger."""
    file = layout.state / "identity.json"
    if stored := read_stored(file):
        return str(stored["identity"])
    identity = new_nonce()
    write_json(file, {"format": FORMAT, "identity": identity}, 0o600)
    return identity


def current_token(layout: Layout) -> str:
    """The active release's, so that an agent which finishes a job on an older one can still be heard.

    Empty where there is none, which only open admission accepts.
    """
    with contextlib.suppress(FileNotFoundError):
        return (layout.current / TOKEN).read_text(encoding="utf-8-sig").strip()
    return ""
