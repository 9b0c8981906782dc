"""`key`: what an OpenAI client needs to ask the model."""

from __future__ import annotations

import shlex
from typing import Annotated

import typer

from flodl_modules.module_utils.address import join_address
from flodl_modules.module_utils.findings import refuse

from ..access import access_record, api_key
from ..common import EnvOption, FileOption, JsonOption, load, note, print_json


def key(
    file: FileOption = None,
    env: EnvOption = None,
    json_output: JsonOption = False,
    export: Annotated[
        bool, typer.Option("--export", help="Print OPENAI_BASE_URL and OPENAI_API_KEY for a shell's eval.")
    ] = False,
) -> None:
    """Print the API key, and say where the API and the dashboard are."""
    if export and json_output:
        raise typer.BadParameter("--export and --json exclude each other.")
    cluster = load(file, env)
    controller = cluster.controller
    if cluster.workload != "pipeline" or controller is None:
        cause = f"{cluster.path} serves no model, so it has no API."
        raise refuse("no-controller", cause, "Pass a file with a pipeline.", permanent=True)
    secret, ssh = api_key(cluster), access_record(cluster)["ssh"]
    near = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(controller.bind)
    forward = f"{controller.port}:{join_address(near or controller.bind, controller.port)}"
    tunnel = None if ssh is None else shlex.join(["ssh", "-N", "-L", forward, *ssh])
    hidden = tunnel is not None and near is None  # it listens on another host's loopback or private network
    forwarded = f"http://localhost:{controller.port}"
    url = forwarded if hidden else controller.url
    if json_output:
        print_json({"key": secret, "base_url": f"{url}/v1", "dashboard": f"{url}/", "tunnel": tunnel})
        return
    if export:
        print(f"export OPENAI_BASE_URL={shlex.quote(f'{url}/v1')} OPENAI_API_KEY={shlex.quote(secret)}")
    else:
        print(secret, flush=True)
        note(f"API:       {url}/v1\nDashboard: {url}/")
    if hidden:
        note(f"First forward the port: {tunnel}")
    elif tunnel and not export:
        note(f"Through SSH, as {forwarded}: {tunnel}")
