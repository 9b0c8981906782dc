"""`join`: the agent in the foreground, with floDl's flags."""

from __future__ import annotations

import os
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.remote import parse_ssh

from ...config import Cluster, Host, check_token, chosen_overlay, declared_token, find_join_file, with_flags
from ..common import VERBOSITY, EnvOption, load, note


def _text(flag: str, help: str) -> Any:
    return typer.Option(flag, help=help, show_default=False)


def join(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[HOST[:PORT]] [-- ARGS...]", help="The launcher, and the binary's arguments."
        ),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="Default: the nearest fdl.yml, if any.")
    ] = None,
    env: EnvOption = None,
    ssh: Annotated[str | None, _text("--ssh", "Tunnel through [user@]host[:port].")] = None,
    identity: Annotated[str | None, _text("--identity", "The key for --ssh.")] = None,
    token: Annotated[str | None, _text("--token", "Shows in `ps`: prefer deploy.token_file.")] = None,
    bin: Annotated[str | None, _text("--bin", "The training binary.")] = None,
    source: Annotated[str | None, _text("--source", "Build from file://, rsync:// or git+…#ref.")] = None,
    source_cwd: Annotated[str | None, _text("--source-cwd", "Where in the tree to build and run.")] = None,
    source_build: Annotated[str | None, _text("--source-build", "The build command.")] = None,
    source_bin: Annotated[str | None, _text("--source-bin", "What the build makes.")] = None,
    libtorch: Annotated[
        str | None, _text("--libtorch", "auto, cpu, cu126, cu128, rocm7.0 or rocm7.1.")
    ] = None,
    host: Annotated[str | None, _text("--host", "The name to join under.")] = None,
    devices: Annotated[str | None, _text("--devices", "GPUs such as 0,1, or all.")] = None,
    persist: Annotated[bool, typer.Option("--persist", help="Dial again after each run or fault.")] = False,
    data_path: Annotated[str | None, _text("--data-path", "The data's folder, or its mount point.")] = None,
    data_source: Annotated[str | None, _text("--data-source", "Mount sshfs://[user@]host/path.")] = None,
    gpu_ram_share: Annotated[
        str | None, _text("--gpu-ram-share", "An integrated GPU's share of RAM.")
    ] = None,
    no_sig_probe: Annotated[bool, typer.Option("--no-sig-probe", help="Send no model signature.")] = False,
    verbose: Annotated[
        int, typer.Option("--verbose", "-v", count=True, show_default=False, help="Have the binary say more.")
    ] = 0,
) -> None:
    """Prepare this machine and join floDl's launcher. Flags win over the file's `join` block."""
    from flodl_modules.module_utils.agent import join as agent
    from flodl_modules.module_utils.agent.binary import Binary
    from flodl_modules.module_utils.agent.preparation import given_binary
    from flodl_modules.module_utils.agent.recipe import Place

    from ...workloads.flodl import environment_for, recipe_for

    controller, tail = _split(words or [])
    flags = _given(
        controller=controller,
        ssh=_given(identity_file=identity) | (_hop(ssh) if ssh is not None else {}),
        bin=bin,
        source=_given(**{"from": source}, cwd=source_cwd, build=source_build, bin=source_bin),
        libtorch=libtorch,
        host=host,
        devices=None if devices is None else _devices(devices),
        persist=persist or None,
        data_path=data_path,
        data_source=data_source,
        gpu_ram_share=gpu_ram_share,
        sig_probe=False if no_sig_probe else None,
        args=tail,
    )
    path = file or find_join_file(Path.cwd(), env)
    if chosen_overlay(env) and not path:
        cause = f"The overlay {chosen_overlay(env)} has no file to lie over."
        raise refuse("no-cluster-file", cause, "Pass -f FILE, or drop --env and FDL_ENV.", permanent=True)
    cluster = load(path, env) if path else Cluster(Path.cwd())
    if cluster.traits.trains and not cluster.traits.has_launcher:
        cause = f"`join` runs floDl's agent, and the workload of {cluster.path} is {cluster.workload}."
        raise refuse("not-supported", cause, "Deploy this host with `up`, or bake an image.", permanent=True)
    for notice in cluster.notices:
        note(f"{notice.severity}: {notice}")
    me = with_flags(cluster, _this_host(cluster, host), flags)
    recipe = recipe_for(cluster, me)
    if not (recipe.bin or recipe.source):
        raise refuse("nothing-to-run", "There is nothing to run.", "Give --bin or --source.", permanent=True)
    if recipe.bin:
        given_binary(recipe)
    if recipe.source:
        _require_tree(recipe.source["from_"])
    os.environ.update(environment_for(me))
    if verbose:
        os.environ[VERBOSITY] = str(min(1 + verbose, 4))
    if recipe.data_path:
        recipe = replace(recipe, data_path=os.path.abspath(os.path.expanduser(recipe.data_path)))
    if not (recipe.libtorch or recipe.libtorch_root):
        recipe = replace(recipe, libtorch_root=_project_with_libtorch(path))
    if token is not None:
        note("warning: --token shows in the process list. Prefer deploy.token_file or deploy.token_env.")
    secret = declared_token(cluster) if token is None else check_token(token, "--token")
    home = service_account(None).flodl_home(me.home)
    raise typer.Exit(agent.join(Binary(recipe, Place(home, home), secret, agent.say)))


def _split(words: list[str]) -> tuple[str | None, list[str] | None]:
    """The parser drops `--`, and even an empty tail after it replaces the recipe's arguments."""
    tail = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else None
    own = words[: len(words) - len(tail or ())]
    if len(own) > 1:
        raise typer.BadParameter(f"{own[1]} is one word too many. Put the binary's arguments after --.")
    return next(iter(own), None), tail


def _devices(text: str) -> str | list[str]:
    return "all" if text.strip().lower() == "all" else text.split(",")


def _require_tree(url: str) -> None:
    """As in floDl, this fault is permanent. A deployed agent waits for the tree instead."""
    from flodl_modules.module_utils.source.order import Origin

    Origin.parse(url)
    if url.startswith("file://") and not os.path.isdir(url.removeprefix("file://")):
        cause = f"Cannot fetch {url}: there is no such folder."
        raise refuse("fetch-failed", cause, "Correct the path, or run `fdl publish` first.", permanent=True)


def _project_with_libtorch(file: Path | None) -> str | None:
    """The file's folder, or with no file the nearest one, if floDl has activated a libtorch in it."""
    from flodl_modules.module_utils.libtorch.store import Store

    for folder in [file.parent.absolute()] if file else [Path.cwd(), *Path.cwd().parents]:
        store = Store.under(folder, os.environ)
        if os.path.exists(store.pointer) or os.path.exists(store.folder / ".active"):
            return str(folder)
    return None


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None and value != {}}


def _hop(text: str) -> dict[str, Any]:
    """The flag replaces the block's target, user and port, and leaves its key and options."""
    try:
        return {"user": None, "port": None, **parse_ssh(text)}
    except ValueError:
        raise typer.BadParameter(f"--ssh takes [user@]host[:port], not {text}.") from None


def _this_host(cluster: Cluster, name: str | None) -> Host:
    name = (
        name
        or (cluster.join and cluster.join.host)
        or os.environ.get("FLODL_HOST_NAME")
        or socket.gethostname()
    )
    return cluster.host(name) or replace(cluster.host_defaults, name=name, address=name)
