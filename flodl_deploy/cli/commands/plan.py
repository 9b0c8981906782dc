"""`plan`: who gets which layers, and why."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import typer

from flodl_modules.module_utils.base.findings import gb

from ...planning.records import Plan
from ..common import EnvOption, FileOption, JsonOption, bar, load, print_json, print_table
from ..passthrough import with_flags
from ..runner import Flags, run_playbook

REASONS = {
    "ram_balanced": "in proportion to each node's memory",
    "manual": "as the file says",
    "throughput": "so that the slowest stage is as fast as it can be",
    "auto": "so that the slowest stage is as fast as it can be, on slow nodes only if need be",
    "latency": "so that one token goes round soonest",
    "memory": "so that the largest stage is as small as it can be",
}
SHOWN = (
    *("model", "policy", "optimize", "aim", "context", "max_requests", "kept", "ladder", "token_secs"),
    *("draft_model", "cache_tokens", "stages", "unused", "names"),
)


@with_flags(limit=False)
def plan(
    flags: Flags,
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
) -> None:
    """Show who gets which layers, and what a deploy would do. Changes no host."""
    outcome = run_playbook("plan", load(file, env), flags)
    if outcome.rc:
        outcome.explain()
        raise typer.Exit(outcome.exit_code)
    made = cast(Plan, outcome.result("plan"))
    shown: dict[str, Any] = {key: made.get(key) for key in SHOWN}
    shown["pipelines"] = [{key: one.get(key) for key in SHOWN} for one in made["pipelines"]]
    shown["warnings"] = made["advice"]
    shown["steps"] = {host: work["prepare"] + work["activate"] for host, work in made["hosts"].items()}
    if json_output:
        print_json(shown)
    elif shown["stages"]:
        for index, pipeline in enumerate(shown["pipelines"]):
            print(end="\n" * bool(index))
            _print_plan(pipeline)
        for host, steps in shown["steps"].items():
            print(f"{host}: {', '.join(steps) or 'nothing to do'}")
    elif shown["model"]:
        print("The file lists no nodes. The controller places the layers as nodes dial in.")
    else:
        print("The file has no pipeline, so there are no layers to place.")


def _print_plan(made: dict[str, Any]) -> None:
    model = made["model"]
    commit = f" at {model['commit'][:12]}" if model["commit"] else ""
    limits = f"up to {made['max_requests']} requests of {made['context']} tokens"
    cache = f"{made['cache_tokens']} tokens of KV cache" if made["cache_tokens"] != 0 else "no KV cache"
    names = (
        f", as {', '.join(made['names'])}" if made.get("names", [model["name"]]) != [model["name"]] else ""
    )
    print(f"{model['name']}{commit}{names}: {model['layers']} layers, {limits}, {cache}")
    how = "as already deployed" if made["kept"] else REASONS[made["aim"]]
    print(f"Placed {how} ({made['aim']}).\n")
    rows = [row for stage in made["stages"] for row in _rows(stage, model["layers"])]
    print_table([["node", "host", "precision", "device", "layers", "", "needs", "", "may take", ""], *rows])
    print()
    for node in made["unused"]:
        print(f"{node['addr']} is unused: {node['reason']}.")
    if draft := made["draft_model"]:
        holders = [one["addr"] for one in made["stages"] if one["layers"].endswith(f":{model['layers']}")]
        print(f"The draft model {draft['name']} is counted in the memory of {' and '.join(holders)}.")
    if made["ladder"]:
        print(f"The model fits only lower down the precision ladder, at {made['ladder']}.")
    if token := made["token_secs"]:
        slowest = max(stage["secs"] or 0 for stage in made["stages"])
        print(f"Estimated: {token * 1e3:.1f} ms a token, {slowest * 1e3:.1f} ms in the slowest stage.")


def _rows(stage: dict[str, Any], layers: int) -> Iterator[list[str]]:
    """One row for its RAM, and one for its GPU's own memory."""
    start, stop = map(int, stage["layers"].split(":"))
    node = [
        *(stage[key] for key in ("addr", "host", "precision", "device", "layers")),
        bar(start, stop, layers),
    ]
    notes = [f"standby for {stage['covers']}"] if stage["covers"] else []
    if stage["gpu_layers"] is not None:
        notes.append(f"{stage['gpu_layers']} of {stop - start} layers on the GPU")
    if len(stage["cards"]) > 1:
        notes.append("layers by card: " + "+".join(str(card["layers"]) for card in stage["cards"]))
    for kind, memory in stage["memory"].items():
        need, budget = memory["need"], memory["budget"]
        drawn = ["", "not probed"] if budget is None else [bar(0, need, max(budget, 1)), gb(budget)]
        yield [*node, f"{gb(need)} {kind.upper()}", *drawn, ", ".join(notes)]
        node, notes = [""] * len(node), []
