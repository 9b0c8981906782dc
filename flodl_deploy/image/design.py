"""Decides what an image holds, and which hosts are baked into images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.access.needs import Need, needs_of
from flodl_modules.module_utils.base.address import join_address
from flodl_modules.module_utils.base.diffs import SECRET_NAME
from flodl_modules.module_utils.base.findings import WARNING, Finding, refuse
from flodl_modules.module_utils.base.looks import listed
from flodl_modules.module_utils.base.progress import Say
from flodl_modules.module_utils.base.records import Manifest
from flodl_modules.module_utils.image.record import AS_IT_IS, NAME, Image

from ..config import Cluster, Host, Join
from ..planning.network import network_settings
from ..supply.models.model import Model
from ..supply.models.source import Source
from ..workloads import workload_of
from ..workloads.base import Bake, Workload

KEY = "deploy.image.variants"
ONE_FOR_EACH_VENDOR = ("cu128", "cu130", "rocm7.0", "rocm7.2", "cpu")  # of libtorch, and of torch


@dataclass(frozen=True)
class Design:
    """The image that one builder becomes."""

    cluster: Cluster
    builder: Host
    say: Say = lambda text: None
    scratch: Path | None = None  # stands in for the cache in check mode

    @property
    def workload(self) -> Workload:
        return workload_of(self.cluster)

    @property
    def join(self) -> Join:
        return self.builder.join or Join()

    def check(self) -> None:
        """Refuse an image whose clones could not join, or that would hold a secret."""
        self.workload.image_builds(self.cluster)
        if not self.cluster.workload or not (self.cluster.traits.serves or self.join.bin or self.join.source):
            cause = f"{self.cluster.path} gives a clone of {self.builder.name} nothing to run."
            raise refuse("nothing-to-run", cause, "Add a `join:` recipe with bin or source.", permanent=True)
        if self.cluster.traits.has_controller and self.cluster.controller is None:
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
        """The builds of torch or libtorch that the image holds, of which a clone chooses one."""
        names = list(dict.fromkeys(self.cluster.image_variants))
        known, place = self.workload.image_builds(self.cluster), self.cluster.places.get(KEY)
        if unknown := [name for name in names if name not in known]:
            cause = f"{place}: A clone of this {self.cluster.workload} cluster cannot use {listed(unknown)}."
            raise refuse("bad-value", cause, f"Choose among {listed(known)}.", permanent=True)
        wanted = self.join.libtorch or (None if "libtorch" in self.cluster.traits.parts else "auto")
        if wanted == "auto":
            return names or [name for name in ONE_FOR_EACH_VENDOR if name in known]
        if names and names != [wanted]:
            cause = f"{place}: {KEY} is {listed(names)}, and join.libtorch is {wanted or 'unset'}."
            raise refuse("conflict", cause, "Set `libtorch: auto`, so that a clone chooses.", permanent=True)
        return [wanted or AS_IT_IS]

    @cached_property
    def _model(self) -> Model:
        return Source.open(self.cluster, self.say, scratch=self.scratch).model

    def manifest(self, variant: str, python: str) -> Manifest:
        bake = Bake(self.cluster, self.builder, variant, self.variants, python, lambda: self._model)
        return self.workload.image_manifest(bake)

    @property
    def access(self) -> list[Need]:
        """The SSH logins that a clone needs on other machines."""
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
        if self.cluster.traits.has_runs and not self.cluster.admission.discovery:
            cause = "The controller admits only the file's hosts, and a clone makes up its name."
            fix = "Set cluster.controller.join.discovery: true, or give each clone a listed `name` input."
            yield Finding("no-discovery", cause, fix, WARNING)


def builders(cluster: Cluster, inventory: Sequence[str], *, limited: bool) -> list[str]:
    """The hosts to bake: the file's dial-in hosts, else the inventory's others, else the file's workers."""
    if limited:
        return list(inventory)
    ours = [host for host in cluster.hosts if host.name in inventory and not cluster.controller_on(host.name)]
    spare = [host.name for host in ours if not host.worker and not cluster.nodes_on(host.name)]
    others = [name for name in inventory if not cluster.host(name) and not cluster.controller_on(name)]
    if spare and others:
        cause = f"The file names {listed(spare)}, and the inventory also has {listed(others)}."
        raise refuse("which-builder", cause, "Say which to bake with --limit.", permanent=True)
    if not (found := spare or others or [host.name for host in ours]):
        fix = "Name the builder under deploy.hosts, or in an inventory: -i builder,"
        raise refuse("no-hosts", "There is no host to bake.", fix, permanent=True)
    return found


def check_sealable(cluster: Cluster, playing: Sequence[str], *, limited: bool) -> None:
    """Refuse to seal several hosts that only the inventory names. That may be a whole site."""
    unnamed = [name for name in playing if not cluster.host(name)]
    if len(unnamed) > 1 and not limited:
        cause = f"This would seal every host of the inventory: {listed(unnamed)}."
        raise refuse("which-builder", cause, "Say which to seal with --limit.", permanent=True)
