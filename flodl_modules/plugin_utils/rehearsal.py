"""Runs an action with its module call lifted out, so that one call to a host can do for several."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from ..module_utils.base.findings import Refusal
from .action import ClusterAction

Action = TypeVar("Action", bound=ClusterAction)


def action_like(
    caller: ClusterAction, kind: type[Action], args: Mapping[str, Any], *, check: bool, **given: Any
) -> Action:
    """Another action for the caller's host and cluster. `given` replaces its attributes."""
    task = copy.copy(caller._task)
    task.args, task.check_mode = dict(args), check
    action = kind(task, caller._connection, caller._play_context, caller._loader, caller._templar)
    action.__dict__.update({"variables": caller.variables, "cluster": caller.cluster, **given})
    return action


class _Asked(Exception):
    """The action has come to a call that has no answer yet."""


class Rehearsal:
    """`question` is None where the action needs no module. `given` replaces attributes of the action."""

    def __init__(
        self, kind: type[ClusterAction], caller: ClusterAction, *, check: bool = True, **given: Any
    ) -> None:
        self._kind, self._caller, self._check, self._given = kind, caller, check, given
        self.question: dict[str, Any] | None = None
        self.refusal: Refusal | None = None  # these two are the last result's
        self.changes = False
        self.result([], {})

    def result(self, answers: list[dict[str, Any]], survey: Mapping[str, Any]) -> dict[str, Any] | None:
        """What the action returns, given these answers. None if it refuses, or needs more of them."""

        def execute(module: str, arguments: dict[str, Any]) -> dict[str, Any]:
            if answers:
                return answers.pop(0)
            self.question = self.question or {"module": module, "arguments": arguments}
            raise _Asked

        given = {"survey": survey, "execute": execute, "say": lambda *_, **__: None, **self._given}
        self.refusal, self.changes = None, False
        try:
            result = action_like(self._caller, self._kind, {}, check=self._check, **given).act()
        except _Asked:
            return None
        except Refusal as refusal:
            self.refusal = refusal
            return None
        self.changes = bool(result.get("changed"))
        return result
