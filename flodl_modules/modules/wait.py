"""Wait for the controller's word."""

from __future__ import annotations

DOCUMENTATION = r"""
module: wait
short_description: Wait for the controller's word
description:
  - Asks the controller from the host. A failure carries the end of the host's own logs.
extends_documentation_fragment: flodl.cluster.site
options:
  until:
    description:
      - C(held) has the controller keep requests waiting, and move no layers, while nodes restart.
      - C(idle) first has it hold new requests, and waits for those in flight to finish.
      - C(started) waits for this host's own controller to answer.
      - C(dialing) is as C(joined), but passes if the nodes stay up and no controller answers.
      - C(joined) waits for the controller to list this host's nodes.
      - C(released) ends a hold, and waits for nothing.
      - C(serving) waits for one token to pass through each pipeline.
    type: str
    choices: [held, idle, started, dialing, joined, released, serving]
    required: true
  drain:
    description: With O(until=held), nodes by addr. The requests of their pipelines finish first.
    type: list
    elements: str
    default: []
  stall:
    description: Seconds without progress after which the module gives up.
    type: float
    default: 120
author: The flodl-deploy maintainers (!UNKNOWN)
"""

EXAMPLES = r"""
- name: Wait to be admitted
  flodl.cluster.wait:
    until: joined
"""

RETURN = r"""
state:
  description: V(joined) or V(dialing).
  type: str
  returned: with O(until=joined) or O(until=dialing)
absent:
  description: The hosts that the controller still waits for.
  type: list
  returned: with O(until=joined) or O(until=dialing)
token_ids:
  description: The answer that passed through the pipeline.
  type: list
  returned: with O(until=serving), once all nodes have joined
cut_off:
  description: Of two controllers, the addresses of those that do not answer or do not reach the other.
  type: list
  returned: with O(until=serving), once all nodes have joined
"""

from typing import Any, Callable

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.base.delegate import in_release
from ..module_utils.base.entry import finish
from ..module_utils.base.site import SITE_ARGUMENTS, Site
from ..module_utils.install.release import CONTROLLER
from ..module_utils.joining import (
    await_answer,
    await_drained,
    await_idle,
    await_listed,
    release_hold,
    try_in_release,
)

WAITS: dict[str, tuple[Callable[..., Any], Callable[..., Any], dict[str, Any]]] = {
    "held": (try_in_release, await_idle, {"drain": False}),
    "idle": (try_in_release, await_idle, {}),
    "started": (in_release, await_listed, {"only": CONTROLLER}),
    "dialing": (in_release, await_listed, {"or_dialing": True}),
    "joined": (in_release, await_listed, {}),
    "released": (try_in_release, release_hold, {}),
    "serving": (in_release, await_answer, {}),
}
ARGUMENTS = {
    **SITE_ARGUMENTS,
    "until": {"type": "str", "choices": list(WAITS), "required": True},
    "drain": {"type": "list", "elements": "str", "default": []},
    "stall": {"type": "float", "default": 120},
}


def act(module: Any) -> dict[str, Any]:
    site = Site.of(module)
    call, wait, options = WAITS[module.params["until"]]
    if addrs := module.params["drain"]:
        site.do(lambda: try_in_release(site.layout, await_drained, module.params["stall"], addrs=addrs))
    found = site.do(lambda: call(site.layout, wait, module.params["stall"], **options))
    return {"changed": False, "found": found}


def main() -> None:
    module = AnsibleModule(ARGUMENTS, supports_check_mode=True)
    finish(module, lambda: act(module))


if __name__ == "__main__":
    main()
