"""Closes the window of floDl's launcher, from a host that reaches it."""

from __future__ import annotations

from flodl_modules.plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "start"
