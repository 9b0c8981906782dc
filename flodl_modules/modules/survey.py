"""Report what a host already has of a cluster."""

from __future__ import annotations

DOCUMENTATION = r"""
module: survey
short_description: Report what a host already has of a cluster
description:
  - Looks at the environment, weights, releases and services as the user who runs them, and changes nothing.
  - Register its result as C(flodl_survey), from which M(flodl.cluster.plan) tells what is left to do.
extends_documentation_fragment: flodl.cluster.site
options:
  nodes:
    description: The host's nodes, each with its C(port) and C(ckpt_dir).
    type: list
    elements: dict
    default: []
  questions:
    description:
      - Calls of the modules that prepare a training host, each with its C(module) and C(arguments).
      - They run in check mode, and C(answers) holds their results.
    type: list
    elements: dict
    default: []
  glance:
    description: Return under C(standing) whether the controller lists the host, if it lacks nothing.
    type: bool
    default: false
  until:
    description: The state that the glance is after, as in M(flodl.cluster.admission).
    type: str
    choices: [dialing, joined]
  probe:
    description:
      - A request for M(flodl.cluster.probe), to save a call. Its keys are not a stable interface.
      - The result is then the C(report), and under C(survey) the usual result if the host is ready.
    type: dict
  patience:
    description: With O(probe), the seconds after which the survey is given up and C(survey) is null.
    type: float
    default: 30
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Survey the host
  flodl.cluster.survey:
"""

RETURN = r"""
active:
  description: The name of the active release.
  type: str
  returned: success
pending:
  description: What its services lack, in words.
  type: list
  returned: success
"""

import contextlib
from typing import Any

from ansible.module_utils.common.arg_spec import ArgumentSpecValidator

from ..module_utils.base.bounded import bounded
from ..module_utils.base.entry import ACCOUNT_ARGUMENTS, finish
from ..module_utils.base.findings import Refusal
from ..module_utils.base.isolate import Overdue
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.base.unlogged import UnloggedModule
from ..module_utils.deploy.standing import glance
from ..module_utils.deploy.survey import survey
from ..module_utils.probe.survey import examine, sparing_forks, with_listener

ARGUMENTS = {
    **SITE_ARGUMENTS,
    "nodes": {"type": "list", "elements": "dict", "default": []},
    "questions": {"type": "list", "elements": "dict", "default": []},
    "glance": {"type": "bool", "default": False},
    "until": {"type": "str", "choices": ["dialing", "joined"]},
    "probe": {"type": "dict"},
    "patience": {"type": "float", "default": 30},
}


def validate(spec: Any, arguments: Any) -> Any:
    result = ArgumentSpecValidator(spec).validate(arguments)
    if result.error_messages:
        raise ValueError(result.error_messages[0])
    return result.validated_parameters


def act(module: Any) -> dict[str, Any]:
    questions, request = module.params.pop("questions"), module.params.pop("probe")  # kept out of the result
    if request is None:
        return look(module, questions)
    account = {name: module.params[name] for name in ACCOUNT_ARGUMENTS if module.params[name] is not None}
    settings = {**request, **account}

    def work() -> dict[str, Any]:
        report, found = examine(settings), None
        if report["ready"]:
            with contextlib.suppress(Overdue, Refusal):  # a survey of its own then says what is wrong
                found = bounded(lambda: look(module, questions), timeout=module.params["patience"])
        return {"changed": False, "report": report, "survey": found}

    result = sparing_forks(settings, work)
    return {**result, "report": with_listener(settings, result["report"])}


def look(module: Any, questions: list[dict[str, Any]]) -> dict[str, Any]:
    site = Site.of(module)
    found = survey(site, module.params["nodes"])
    found["answers"] = []
    if questions:
        from ..module_utils.tasks.parts import answers  # which a pipeline's host should not pay for

        found["answers"] = answers(questions, validate)
    lacks = found["pending"] or any(one.get("changed") or "refusal" in one for one in found["answers"])
    if module.params["glance"] and found["agents"] and not lacks:
        found["standing"] = site.do(lambda: glance(site.layout, module.params["until"]))
    return {"changed": False, **found}


def main() -> None:
    module = UnloggedModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
