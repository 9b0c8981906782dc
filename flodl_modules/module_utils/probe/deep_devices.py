"""The devices of what is deployed on a host, each with the Python and the variables that its job has."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Callable, Mapping

from ..agent.offer import offered_gpus
from ..agent.preparation import Preparation
from ..agent.recipe import Place, Recipe
from ..base.address import own_address
from ..base.findings import Refusal, refuse
from ..base.layout import Layout
from ..base.looks import LOGIN_ONLY
from ..base.records import Manifest
from ..install.release import CONTROLLER, JOIN
from ..libtorch.store import libtorch_environment
from ..script.record import ScriptStore
from ..system.gpus.gpu import MASKS, with_only

TORCH_DEVICES = {"cuda": "cuda:0", "rocm": "cuda:0", "metal": "mps", "oneapi": "xpu:0"}


@dataclass(frozen=True)
class Device:
    """One worker's device as torch names it, with the Python and the variables that the job has there."""

    name: str
    python: str
    env: Mapping[str, str]
    in_libtorch: bool = False  # that Python has no torch, and `name` is as deep_libtorch.py takes it


def deployed_devices(layout: Layout) -> tuple[list[Device], Callable[[], Recipe]]:
    """With what tells this host's route to the others. It changes this process's environment."""
    manifest = layout.manifest()
    if manifest is None:
        raise _not_deployed()
    if JOIN not in manifest["services"]:
        return _of_stages(layout, manifest)
    return (_of_script if "script" in manifest["services"][JOIN]["settings"] else _of_flodl)(layout, manifest)


def _not_deployed() -> Refusal:
    cause = "The deep probe runs in the deployed environment, and this host has none that fits its devices."
    return refuse("deep-not-deployed", cause, "Run `fdl-deploy up` first.")


def _of_flodl(layout: Layout, manifest: Manifest) -> tuple[list[Device], Callable[[], Recipe]]:
    """In the libtorch that the agent would choose."""
    service, python = manifest["services"][JOIN], str(layout.current / "env/bin/python")
    for name in (*LOGIN_ONLY, *MASKS):
        os.environ.pop(name, None)
    os.environ.update(service["env"])
    recipe = Recipe(**service["settings"]["recipe"])
    gpus = offered_gpus(recipe.devices, {})
    libtorch = Preparation(recipe, Place.of(layout), lambda _: None, deployed=True).libtorch(gpus)
    if libtorch is None:
        raise _not_deployed()
    env = {**service["env"], **libtorch_environment(libtorch, service["env"])}
    gpus, kind = [gpu for gpu in gpus if gpu.vendor == libtorch.vendor], env["FDL_GPU_FEATURE"]
    names = [f"{kind}:{gpu.name}, {round(gpu.vram_mb / 1024)} GiB" for gpu in gpus] or ["cpu"]
    masked = (with_only(gpus[number:] + gpus[:number], env) for number in range(len(names)))
    return [Device(name, python, own, in_libtorch=True) for name, own in zip(names, masked)], lambda: recipe


def _of_script(layout: Layout, manifest: Manifest) -> tuple[list[Device], Callable[[], Recipe]]:
    service, store = manifest["services"][JOIN], ScriptStore(layout)
    recipe, record = (
        Recipe(**service["settings"]["recipe"]),
        store.read(service["settings"].get("script", "")),
    )
    gpus = [] if recipe.libtorch == "cpu" else offered_gpus(recipe.devices, service["env"])
    build = record and record.build_for(gpus)
    if not (record and build):
        raise _not_deployed()
    env = with_only(gpus, service["env"])
    names = [f"cuda:{number}" for number in range(len(gpus))] or ["cpu"]
    return [
        Device(name, str(store.python(record.environments[build])), env) for name in names
    ], lambda: recipe


def _of_stages(layout: Layout, manifest: Manifest) -> tuple[list[Device], Callable[[], Recipe]]:
    """Each GPU that a stage has, or else the CPU. A host with only a controller has no torch."""
    stages = [service for name, service in manifest["services"].items() if name != CONTROLLER]
    python, devices = str(layout.current / "env/bin/python"), []
    for stage in stages:
        device = Device(TORCH_DEVICES.get(stage["settings"]["device"], "cpu"), python, stage["env"])
        devices += [device] * (device not in devices)

    def recipe() -> Recipe:
        own, far = stages[0]["settings"], manifest["controller"]
        address, trusted = own_address(own["address"], own["peers"]), own.get("trusted_network", False)
        return Recipe(manifest["host"], far["address"], far["port"], address=address, trusted_network=trusted)

    return [device for device in devices if device.name != "cpu"] or devices[:1], recipe
