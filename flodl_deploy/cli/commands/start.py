"""`start`: close a manual window, or begin another run."""

from __future__ import annotations

from typing import Annotated

import typer

from ...planning.run_report import headline
from ..common import EnvOption, FileOption, JsonOption, print_json
from ..controller import controller_client, load_deployed


def start(
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    again: Annotated[
        bool, typer.Option("--again", help="Begin a new run, after one that is done or has failed.")
    ] = False,
) -> None:
    """Begin now with the hosts that have joined. For a file with `start: manual` or `hybrid`."""
    cluster = load_deployed(file, env)
    if again and cluster.workload == "pipeline":
        raise typer.BadParameter("--again is for the workload torch: a pipeline has no runs.")
    with controller_client(cluster, asks=True) as client:
        state = client.order("/start/again" if again else "/start")
    if json_output:
        print_json(state)
    else:
        print(
            f"{cluster.name}: {headline(state) if state['workload'] == 'torch' else 'the window is closed'}"
        )
