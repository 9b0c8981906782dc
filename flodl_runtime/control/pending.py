"""What a deploy has begun on the controller's own host, for /state.json."""

from __future__ import annotations

from urllib.parse import unquote

from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.versions.good import pending

from .config import CommonConfig


def pending_here(config: CommonConfig) -> list[dict[str, str]]:
    layout = Layout(config.state_dir.parent)
    return [{"host": unquote(layout.root.name), "what": what} for what in pending(layout)]
