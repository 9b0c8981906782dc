"""What a torch host's ranks would run: the version of the run that it is pinned to, else the deployed one."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Mapping

from ..base.files import digest
from ..base.findings import refuse
from ..base.layout import Layout
from ..script.launcher import require_launcher
from ..script.prepare import given_script
from ..script.record import Record, Script, ScriptStore
from ..script.workspace import Workspace
from ..versions.pin import Pin, Version, deployed_version, join_service, names_interface
from .offer import Offer, prepare_offer
from .recipe import Recipe
from .route import require_no_public_address
from .secrets import read_secrets

AS_DELIVERED = "="  # marks the digest of a file that is as the deploy left it


@dataclass(frozen=True)
class Job:
    offer: Offer
    version: Version
    recorded: Record  # as the deploy wrote it
    files: Mapping[str, str]
    delivered: Mapping[str, str]
    script: Path
    environ: Mapping[str, str]
    secrets: Mapping[str, str] = field(
        default_factory=dict, repr=False
    )  # never pinned, so they can be renewed

    @property
    def signature(self) -> str:
        """Of what every host must have. A module that was put beside a delivered script counts too."""
        added = {
            name: sha for name, sha in self.files.items() if self.delivered and name not in self.delivered
        }
        return digest([self.offer.signature, added])

    @property
    def listing(self) -> dict[str, str]:
        """Short digests, with which the controller compares hosts and names what differs."""
        requirements = list(self.offer.record.script.requirements)
        parts = {"the arguments": digest(list(self.offer.args)), "the requirements": digest(requirements)}
        files = {**self.files, **{n: sha for n, sha in self.delivered.items() if n not in self.files}}
        marked = {n: AS_DELIVERED * (self.delivered.get(n) == sha) + sha[:16] for n, sha in files.items()}
        return {**parts, **marked}

    @property
    def module(self) -> str | None:
        """The name under which the script runs, as with `torchrun -m`, if source.bin gives one."""
        script = self.offer.record.script
        return script.path if script.tree and self.offer.cwd / script.path != self.script else None

    def pin(self, run: str) -> Pin:
        workspace = Workspace(self.offer.store, self.version)
        return workspace.pin(run, self.files, self.environ, self.recorded.script.signature)


def prepare_job(layout: Layout, release: str, recipe: Recipe, pin: Pin | None) -> Job:
    """`recipe` is that of `release`. Its devices and its way to the controller hold for a pinned run too."""
    service = join_service(layout, release)
    version = pin.version if pin else deployed_version(layout, release)
    if service is None or version is None:
        raise refuse("no-release", "No deploy has prepared the script here.", "Run the whole deploy.")
    recorded = record = Record(Script(**version.script), version.environments)
    if not (pin or record.script.tree):
        record = replace(record, script=given_script(Path(record.script.path), record.script.args))
        version = replace(version, script=asdict(record.script))
    data = {"data_path": version.data_path, "data_source": version.data_source}
    recipe = replace(recipe, args=version.args, libtorch=version.libtorch, **data)  # type: ignore[arg-type]
    offer = prepare_offer(layout, recipe, record, version.checkpoint_path)
    workspace = Workspace(ScriptStore(layout), version)
    offer.lay_out()
    delivered = workspace.delivered()
    secrets = read_secrets(layout.releases / release, service["settings"].get("secret_names", ()))
    environ = {name: value for name, value in os.environ.items() if name not in secrets}
    if pin:
        environ = {
            **{name: value for name, value in environ.items() if name not in service["env"]},
            **{name: value for name, value in pin.environ.items() if not names_interface(name)},
            **{name: value for name, value in environ.items() if names_interface(name)},
        }
    if version.launcher:
        require_launcher(version.launcher[0], offer.python, offer.cwd, environ)
        if not service["settings"].get("firewalled"):
            manifest = layout.manifest(release)
            require_no_public_address(manifest["cluster"] if manifest and recipe.trusted_network else None)
    files, script = (pin.files, workspace.script_of(pin)) if pin else (workspace.files(), workspace.script)
    return Job(offer, version, recorded, files, delivered, script, environ, secrets)


def drop_pin(layout: Layout) -> None:
    """Its run is over."""
    pin = Pin.read(layout)
    if pin and not pin.ended:
        Workspace(ScriptStore(layout), pin.version).note_outputs(pin.files)
    Pin.remove(layout)
