"""What an image of a cluster holds: its variants, the manifest of each, and what its clones wait for."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.access.needs import Need, needs_of
from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.findings import WARNING, Finding, refuse
from flodl_modules.module_utils.base.looks import listed
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.base.records import Manifest
from flodl_modules.module_utils.image.record import AS_IT_IS, NAME, Image
from flodl_modules.module_utils.system.torch_builds import BUILDS
from flodl_modules.module_utils.system.variants import VARIANTS

from ..config import Cluster, Host, Join
from ..config.tokens import SECRET_NAME
from ..planning.cohort import AGENT, manifest_for
from ..planning.network import network_settings
from ..planning.training import join_manifest
from ..supply.models.model import Model
from ..supply.models.source import Source
from ..supply.requirements import Needs
from .stage import builds_for, newcomer, stage_manifest

KEY = "deploy.image.variants"
ONE_FOR_EACH_VENDOR = ("cu128", "cu130", "rocm7.0", "rocm7.2", "cpu")  # of libtorch, and of torch


@dataclass(frozen=True)
class Design:
    cluster: Cluster
    builder: Host
    say: Say = lambda text: None
    scratch: Path | None = None  # stands in for the cache in check mode

    @property
    def join(self) -> Join:
        return self.builder.join or Join()

    def check(self) -> None:
        if self.cluster.pipeline:
            newcomer(self.cluster)
        elif not self.cluster.workload or not (self.join.bin or self.join.source):
            cause = f"{self.cluster.path} gives a clone of {self.builder.name} nothing to run."
            raise refuse("nothing-to-run", cause, "Add a `join:` recipe with bin or source.", permanent=True)
        if self.cluster.workload == "torch" and self.cluster.controller is None:
            cause = "The file names no host for the controller."
            raise refuse("no-controller", cause, "Set deploy.controller.", permanent=True)
        if self.cluster.controller and self.cluster.controller.tunnel_only and not self.join.ssh:
            cause = "With tunnel_only, a clone could not reach the controller."
            raise refuse("tunnel-only", cause, "Give the recipe join.ssh.", permanent=True)
        secret = [name for name in self.builder.env if SECRET_NAME.search(name)]
        if secret := [name for name in secret if name not in self.cluster.image_keeps]:
            cause = f"The image would hold the value of {listed(secret)}, from `env`."
            fix = (
                "Give a secret to each clone in its `env` input, and to a listed host under deploy.hosts. "
                "Name a variable that is no secret in deploy.image.keep."
            )
            raise refuse("secret-in-image", cause, fix, permanent=True)

    @property
    def variants(self) -> list[str]:
        flodl, names = self.cluster.workload == "flodl", list(dict.fromkeys(self.cluster.image_variants))
        known, place = [one.name for one in VARIANTS] if flodl else list(BUILDS), self.cluster.places.get(KEY)
        if self.cluster.pipeline:
            known = builds_for(newcomer(self.cluster))
        if unknown := [name for name in names if name not in known]:
            cause = f"{place}: A clone of this {self.cluster.workload} cluster cannot use {listed(unknown)}."
            raise refuse("bad-value", cause, f"Choose among {listed(known)}.", permanent=True)
        wanted = self.join.libtorch or (None if flodl else "auto")
        if wanted == "auto":
            return names or [name for name in ONE_FOR_EACH_VENDOR if name in known]
        if names and names != [wanted]:
            cause = f"{place}: {KEY} is {listed(names)}, and join.libtorch is {wanted or 'unset'}."
            raise refuse("conflict", cause, "Set `libtorch: auto`, so that a clone chooses.", permanent=True)
        return [wanted or AS_IT_IS]

    def needs(self, variant: str) -> Needs | None:
        """What the environment of the variant's release holds."""
        return {"torch": AGENT, "pipeline": Needs(variant)}.get(str(self.cluster.workload))

    @cached_property
    def _model(self) -> Model:
        return Source.open(self.cluster, self.say, scratch=self.scratch).model

    def manifest(self, variant: str, python: str) -> Manifest:
        """That of a clone, with a placeholder for its name. Its key arrives at boot."""
        if self.cluster.pipeline:
            return stage_manifest(self.cluster, self.builder, self._model, variant)
        join = replace(self.join, host=None, ssh=self.join.ssh and replace(self.join.ssh, identity_file=None))
        clone = replace(self.builder, name=NAME, address=NAME, worker=None, join=join)
        if self.cluster.workload == "torch":
            on_cpu = replace(join, libtorch="cpu") if self.variants == ["cpu"] else join
            return manifest_for(self.cluster, replace(clone, join=on_cpu), None)
        # A clone never fetches from git again.
        source = join.source and replace(join.source, from_=_without_login(join.source.from_))
        return join_manifest(self.cluster, replace(clone, join=replace(join, source=source)), python, None)

    @property
    def access(self) -> list[Need]:
        join, ssh = self.join, self.join.ssh
        hop = ssh and (join_address(ssh.target, ssh.port) if ssh.port else ssh.target)
        source = join.source and join.source.from_
        return needs_of({"tunnel": hop, "data_source": join.data_source, "source": source})

    def image(self, builder: dict[str, Any], *, has_token: bool) -> Image:
        """`builder` is what the module of that name found. `has_token`: the inventory or the file has one."""
        cluster, join, admission = self.cluster, self.join, self.cluster.admission
        is_open = not (has_token or cluster.network) and (admission.open_admission or admission.tunnel_only)
        # The source is baked in, so a clone can do without its key.
        keys = [need.purpose for need in self.access if need.purpose != "source"]
        return Image(
            cluster=cluster.name,
            workload=str(cluster.workload),
            user=builder["user"],
            flodl_home=builder["flodl_home"],
            variants={variant: self.manifest(variant, builder["python"]) for variant in self.variants},
            awaits=[*([] if is_open else ["token"]), *keys],
            controller=cluster.controller.address if cluster.controller else None,
            prefix=join.host,
            devices=join.devices,
            identity_file=str(join.ssh.identity_file) if join.ssh and join.ssh.identity_file else None,
            mount_point=join.data_path if join.data_source else None,
            network=network_settings(cluster, NAME) if cluster.network else None,
        )

    def warnings(self) -> Iterator[Finding]:
        if self.cluster.workload == "torch" and not self.cluster.admission.discovery:
            cause = "The controller admits only the file's hosts, and a clone makes up its name."
            fix = "Set cluster.controller.join.discovery: true, or give each clone a listed `name` input."
            yield Finding("no-discovery", cause, fix, WARNING)


def _without_login(url: str) -> str:
    return re.sub(r"^(git\+https://)[^/]*@", r"\1", url)
