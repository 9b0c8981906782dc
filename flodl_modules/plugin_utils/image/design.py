"""What an image of a cluster holds: its variants, the manifest of each, and what its clones wait for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...module_utils.access.needs import Need, needs_of
from ...module_utils.address import join_address
from ...module_utils.findings import WARNING, Finding, refuse
from ...module_utils.image.record import ADDRESS, AS_IT_IS, NAME, Image
from ...module_utils.probe.looks import listed
from ...module_utils.probe.variants import VARIANTS
from ...module_utils.torch_builds import BUILDS
from ..config import Cluster, Host, Join
from ..config.tokens import SECRET_NAME
from ..planning.training import join_manifest
from ..supply.requirements import Needs

KEY = "deploy.image.variants"
ONE_FOR_EACH_VENDOR = {"flodl": ("cu128", "rocm7.0", "cpu"), "torch": ("cu130", "rocm7.2", "cpu")}


@dataclass(frozen=True)
class Design:
    cluster: Cluster
    builder: Host

    @property
    def join(self) -> Join:
        return self.builder.join or Join()

    def check(self) -> None:
        if self.cluster.workload != "flodl" or not (self.join.bin or self.join.source):
            cause = f"{self.cluster.path} gives a clone of {self.builder.name} nothing to run."
            raise refuse("nothing-to-run", cause, "Add a `join:` recipe with bin or source.", permanent=True)

    @property
    def variants(self) -> list[str]:
        given, wanted = self.cluster.image_variants, self.join.libtorch
        if self.cluster.workload != "flodl":
            return self._known(given, list(BUILDS)) or list(ONE_FOR_EACH_VENDOR["torch"])
        names = self._known(given, [one.name for one in VARIANTS])
        if wanted == "auto":
            return names or list(ONE_FOR_EACH_VENDOR["flodl"])
        if names and names != [wanted]:
            cause = f"{self._place}: {KEY} is {listed(names)}, and join.libtorch is {wanted or 'unset'}."
            raise refuse("conflict", cause, "Set `libtorch: auto`, so that a clone chooses.", permanent=True)
        return [wanted or AS_IT_IS]

    @property
    def _place(self) -> str:
        return self.cluster.places.get(KEY, str(self.cluster.path))

    def _known(self, names: Sequence[str], known: list[str]) -> list[str]:
        if unknown := [name for name in names if name not in known]:
            cause = f"{self._place}: The workload {self.cluster.workload} has no variant {listed(unknown)}."
            raise refuse("bad-value", cause, f"Choose among {listed(known)}.", permanent=True)
        return list(dict.fromkeys(names))

    def needs(self, variant: str) -> Needs | None:
        """What the variant's environment holds."""
        return None

    def manifest(self, variant: str, python: str) -> dict[str, Any]:
        """That of a clone, with placeholders for what only its boot can tell."""
        join = self.join
        # The key arrives at boot, and a clone never fetches from git again.
        ssh = join.ssh and replace(join.ssh, identity_file=None)
        source = join.source and replace(join.source, from_=_without_login(join.source.from_))
        recipe = replace(join, host=None, ssh=ssh, source=source)
        clone = replace(self.builder, name=NAME, address=ADDRESS, worker=None, join=recipe)
        return join_manifest(self.cluster, clone, python, None)

    @property
    def access(self) -> list[Need]:
        join, ssh = self.join, self.join.ssh
        hop = ssh and (join_address(ssh.target, ssh.port) if ssh.port else ssh.target)
        source = join.source and join.source.from_
        return needs_of({"tunnel": hop, "data_source": join.data_source, "source": source})

    def image(self, builder: dict[str, Any], *, has_token: bool) -> Image:
        """`builder` is what the module of that name found. `has_token`: the inventory or the file has one."""
        cluster, join, admission = self.cluster, self.join, self.cluster.admission
        is_open = not has_token and (admission.open_admission or admission.tunnel_only)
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
        )

    def warnings(self) -> Iterator[Finding]:
        if secret := [name for name in self.builder.env if SECRET_NAME.search(name)]:
            cause = f"The image will hold the value of {listed(secret)}, from `env`."
            yield Finding(
                "secret-in-image", cause, "Give a secret to each clone in its `env` input.", WARNING
            )


def _without_login(url: str) -> str:
    return re.sub(r"^(git\+https://)[^/]*@", r"\1", url)
