"""Writes each pipeline host's manifest: all that its release is made from.

A manifest's digest names the release, so equal inputs change nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from flodl_modules.module_utils.base.files import digest, sha256_file
from flodl_modules.module_utils.base.findings import refuse
from flodl_modules.module_utils.base.layout import FORMAT
from flodl_modules.module_utils.base.records import Manifest, NodeWeights, PlacementRecord, Service, Survey
from flodl_modules.module_utils.install.release import CONTROLLER, TAKEN_UP
from flodl_modules.module_utils.model.description import Description
from flodl_modules.module_utils.model.sizes import sizes_to_json
from flodl_modules.module_utils.model.tensors import stage_units

from ..config import Cluster, Controller, Host, Pipeline, certificate_digest
from ..config.workloads import traits_of
from ..supply.app import STAGE, app_digest, service_digest
from ..supply.models.model import Model
from ..supply.requirements import Needs, stage_needs
from .capacity import Stage
from .machines import Machine

SERVING = "flodl_runtime.serving"
SERVICES = traits_of("pipeline").services
# A node needs its peers only at its start, and follows `threads`. The controller's `generation` stands for
# its `pipelines`.
_NO_RESTART = (*TAKEN_UP, "peers", "threads", "pipelines")


@dataclass(frozen=True)
class Blueprint:
    """What the manifests of one pipeline's hosts are made from. `cluster` has that pipeline alone."""

    cluster: Cluster
    model: Model
    stages: Sequence[Stage]
    context: int
    placement: PlacementRecord | None  # None for an image, which has no stages
    token: str  # its fingerprint
    api_key_check: str | None = None
    draft: Model | None = None
    other_stages: Sequence[Stage] = ()  # those of the other pipelines

    @property
    def pipeline(self) -> Pipeline:
        assert self.cluster.pipeline
        return self.cluster.pipeline

    @property
    def controller(self) -> Controller:
        assert self.cluster.controller
        return self.cluster.controller

    def stages_on(self, host: str) -> list[Stage]:
        return [stage for stage in self.stages if stage.node.host == host]

    def controls(self, host: str) -> bool:
        """Whether this host runs the controller, or its standby."""
        return self.cluster.controller_on(host) is not None

    def needs(self, host: str, machine: Machine) -> Needs:
        return stage_needs(host, list(machine.gpus.values())) if self.stages_on(host) else Needs(None)

    @cached_property
    def shared(self) -> Manifest:
        """A manifest with only the part on which every host must agree, or the pipeline cannot form."""
        shared: Manifest = {
            "format": FORMAT,
            "cluster": self.cluster.name,
            "app": app_digest(SERVICES),
            "token": self.token,
            "controller": {"address": self.controller.address, "port": self.controller.port},
            "model": {
                "name": self.model.name,
                "revision": self.pipeline.revision,
                "commit": self.model.commit,
                "signature": self.model.signature,
            },
            "layers": [[stage.node.addr, *stage.layers] for stage in self.stages],
            "retired": list(self.pipeline.retired),
            "host": "",
            "environment": None,
            "model_files": {},
            "nodes": {},
            "services": {},
        }
        if standby := self.controller.standby:
            shared["controller"]["standby"] = {"address": standby.address, "port": standby.port}
        if draft := self.draft:
            shared["draft"] = {
                "name": draft.name,
                "revision": None,
                "commit": draft.commit,
                "signature": draft.signature,
            }
        return shared

    def manifest(self, host: Host, machine: Machine, survey: Survey) -> Manifest:
        """The host's part in this pipeline. `merge` makes its manifest of such parts."""
        assert self.placement
        stages = self.stages_on(host.name)
        services = {stage.service: self.stage_service(host, machine, stage) for stage in stages}
        nodes = {stage.service: self._weights(stage, survey) for stage in stages}
        files = {}
        if self.controls(host.name):
            files = {name: sha256_file(path) for name, path in self.model.controller_files().items()}
            services[CONTROLLER] = self._controller(host, digest(files))
            if self.pipeline.serve_weights:
                nodes[CONTROLLER] = self._whole_model(survey)
        manifest: Manifest = {
            **self.shared,
            "host": host.name,
            "placement": self.placement,
            "environment": self.needs(host.name, machine).name,
            "model_files": files,
            "nodes": nodes,
            "services": services,
        }
        manifest["services"] = {name: keyed(manifest, name, spec) for name, spec in services.items()}
        return manifest

    def _common_settings(self) -> dict[str, Any]:
        return {
            "context": self.context,
            "max_requests": self.pipeline.max_requests,
            "stall_timeout": self.cluster.stall_timeout,
            "heartbeat_timeout": self.pipeline.heartbeat_timeout,
        }

    def _identity(self) -> dict[str, Any]:
        pooling = [self.model.embedding.to_json()] if self.model.embedding else []
        signature = digest([self.model.signature, self.model.config, *pooling])
        return {"name": self.model.name, "signature": signature, **_from_headers(self.model)}

    def _draft_on(self, stage: Stage) -> Model | None:
        """The draft model, for the last stage and its standbys."""
        return self.draft if stage.layers[1] == self.model.architecture.layers else None

    def _controller(self, host: Host, files: str) -> Service:
        seeds = [stage.node.rng_seed for stage in self.stages if not stage.covers]
        rules = self.cluster.admission
        pipeline: dict[str, Any] = {
            **self._common_settings(),
            "model": {**self._identity(), "commit": self.model.commit, "files": files},
            "aliases": list(self.pipeline.names),
            "serve_weights": self.pipeline.serve_weights,
            "speculation": self.pipeline.speculation,
            **_draft_settings(self.draft),
            "seed": seeds[-1] if seeds else self.pipeline.rng_seed,
            "admission": {**asdict(rules), "roster": []} if rules.discovery else None,
            "stages": [{**stage.to_json(), "layers": list(stage.layers)} for stage in self.stages],
        }
        own = self.cluster.controller_on(host.name)
        assert own
        settings: dict[str, Any] = {
            "stall_timeout": self.cluster.stall_timeout,
            "bind": own.bind,
            "port": self.controller.port,
            "names": self.controller.names,
            "certificate": certificate_digest(self.cluster),
            "api_key_check": self.api_key_check,
            "pipelines": [pipeline],
        }
        if self.controller.standby:
            places = [
                {"host": it.host, "address": it.address, "port": it.port} for it in self.controller.each
            ]
            settings |= {"controllers": places, "is_first": own is self.controller}
        return {"module": SERVING, "env": dict(host.env), "settings": settings}

    def stage_service(self, host: Host, machine: Machine, stage: Stage) -> Service:
        """The service of one stage, with the settings that `flodl_runtime.stage` reads."""
        node = stage.node
        active = sum(
            not one.covers for one in (*self.stages, *self.other_stages) if one.node.host == host.name
        )
        peers = [other.address for other in self.cluster.hosts if other.name != host.name]
        settings: dict[str, Any] = {
            **self._common_settings(),
            "addr": node.addr,
            "host": host.name,
            "address": self.cluster.listen_address(node.address),
            "port": node.port,
            "peers": [] if self.cluster.network else peers,
            "trusted_network": self.cluster.trusted_network,
            "controller": self.shared["controller"],
            "model": {**self._identity(), "config": self.model.config},
            **_draft_settings(self._draft_on(stage)),
            "layers": list(stage.layers),
            "precision": node.precision,
            "device": node.devices[0],
            "devices": list(node.devices),
            "gpu_layers": stage.gpu_layers,
            "card_layers": [card.layers for card in stage.cards] if stage.cards[1:] else None,
            "kv_cache": node.kv_cache,
            "cache_blocks": stage.blocks,
            "max_ram": None if node.max_ram_gb is None else int(node.max_ram_gb * 1e9),
            "reserve": int(self.pipeline.reserve_ram_gb * 1e9),
            "threads": max(1, machine.cores // max(1, active)),
            "fetches": self.pipeline.serve_weights,
        }
        return {
            "module": STAGE,
            "env": {**self.cluster.service_env(host), **machine.mask_for(node)},
            "settings": settings,
        }

    def _whole_model(self, survey: Survey) -> NodeWeights:
        """The controller's copy, as wide as the checkpoint, since each node packs for itself."""
        port = self.controller.port
        ckpt_dir, units = survey["nodes"][str(port)]["ckpt_dir"], list(self.model.units)
        units += self.draft.units if self.draft else ()
        return {"ckpt_dir": ckpt_dir, "port": port, "precision": "f32", "units": units, "checkpoint": {}}

    def _weights(self, stage: Stage, survey: Survey) -> NodeWeights:
        """The node reads the user's own checkpoint where that has all it needs, else units that we send.

        The rest of that checkpoint is checked too, as it lets the node take over other layers.
        """
        node, files = stage.node, self.model.files
        units = stage_units(self.model.architecture, *stage.layers)
        found = survey["nodes"][str(node.port)]
        sizes = {name: size for name, size in found["checkpoint"].items() if name in files}
        lost = {  # they were this model's once. The node gets units of ours in their place.
            name
            for name, size in sizes.items()
            if found["once"].get(name) == files[name].sha256
            and (size < files[name].size or name in found["damaged"])
        }
        theirs = {name for name, size in sizes.items() if files[name].size == size} - lost
        needed = self.model.files_of(units)
        whole = theirs.issuperset(needed)
        foreign = sorted(set(found["checkpoint"]) - theirs - lost)
        if foreign and not whole:
            cause = (
                f"{found['ckpt_dir']} on {node.host} holds {foreign[0]}, which is not {self.model.name}'s."
            )
            fix = "Set pipeline.model to the checkpoint that you mean, or give the node another ckpt_dir."
            raise refuse("other-checkpoint", cause, fix, permanent=True)
        stems = [self.model.file_stem(unit, node.number_format) for unit in units if not whole]
        if draft := self._draft_on(stage):
            stems += [draft.file_stem(unit, node.number_format) for unit in draft.units]
        return {
            "ckpt_dir": node.ckpt_dir,
            "port": node.port,
            "precision": node.precision,
            "units": stems,
            "checkpoint": {name: files[name].sha256 for name in sorted(theirs) if whole},
        }


def _draft_settings(draft: Model | None) -> dict[str, Any]:
    if not draft:
        return {}
    return {
        "draft": {"name": draft.name, "prefix": draft.prefix, "config": draft.config, **_from_headers(draft)}
    }


def _from_headers(model: Model) -> dict[str, Any]:
    """What a host cannot tell from the config."""
    arch = model.architecture
    if isinstance(arch, Description):
        return {"description": arch.to_json()}
    return {"tied": arch.tied, **({"sizes": sizes_to_json(arch.sizes)} if arch.sizes else {})}


def keyed(manifest: Manifest, service: str, spec: Service) -> Service:
    """The service with its restart key: a digest of all that its process depends on."""
    settings = {key: value for key, value in spec["settings"].items() if key not in _NO_RESTART}
    files: list[object] = []
    if service != CONTROLLER:  # that needs no torch, so either kind of environment will do
        files = [manifest["environment"], manifest["nodes"], manifest["model"]["signature"]]
    process = [service_digest(spec["module"]), manifest["token"], spec["module"], spec["env"], settings]
    return {**spec, "key": digest([*process, files])}
