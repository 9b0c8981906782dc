"""Reads a host's logs."""

from ..plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "logs"
