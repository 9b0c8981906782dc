"""Removes what a host no longer needs."""

from ..plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "tidy"
