"""Fails a red host. A task that fails sets no fact, so this is apart from the one that sets the report."""

from __future__ import annotations

from typing import Any

from ..module_utils.findings import Refusal
from ..module_utils.probe.report import errors_of
from ..plugin_utils.action import ClusterAction, plain


class ActionModule(ClusterAction):
    def act(self) -> dict[str, Any]:
        errors = errors_of(plain(self.variables["ansible_facts"]["flodl_report"]))
        if errors:
            raise Refusal(errors)
        return {}
