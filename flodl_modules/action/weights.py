"""Sends each of a host's nodes the units that it lacks, and has the host pack them as they arrive."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from flodl_deploy.planning.work import files_diff
from flodl_deploy.supply.models.shares import Share, is_direct
from flodl_deploy.supply.models.source import Source
from flodl_deploy.supply.models.stream import Stream
from flodl_deploy.workloads import app_upload
from flodl_modules.module_utils.base.diffs import Diff, counted
from flodl_modules.module_utils.base.layout import APP
from flodl_modules.module_utils.base.progress import Meter
from flodl_modules.module_utils.base.records import NodeWeights
from flodl_modules.module_utils.install.release import model_of
from flodl_modules.module_utils.install.weights import RAW_BATCH, SUFFIX, unit_of
from flodl_modules.plugin_utils.site_action import SiteAction


class ActionModule(SiteAction):
    MODULE = "weights"

    def act(self) -> dict[str, Any]:
        if "ckpt_dir" in self._task.args:
            return self.on_site()
        services = [*self.work.get("files", ()), *self.work.get("unchecked", ())]
        if not services:
            return {}
        result = {"changed": True, "steps": self.work["steps"]["weights"], "diff": self._diff()}
        if self._task.check_mode:
            return result
        nodes = {service: self.work["manifest"]["nodes"][service] for service in services}
        for position in sorted({node.get("pipeline", 0) for node in nodes.values()}):
            for source in Source.of_plan(self.cluster, self.say, self.pipeline_at(position)):
                for service, node in nodes.items():
                    if node.get("pipeline", 0) == position:
                        self._supply(source, service, node)
        return result

    def _app(self) -> str:
        """The release's zipapp, else one that is sent now and becomes the release's."""
        if not self.work["stage"]:
            return f"releases/{self.work['release']}/{APP}"
        app = app_upload(self.cluster, self.say)
        self.uploader(self.survey).send(self.survey["home"]["incoming"], [app])
        return f"incoming/{app.sha256}"

    def _diff(self) -> list[Diff]:
        diffs = []
        for service, stems in self.work["files"].items():
            folder = self.survey["nodes"][str(self.work["manifest"]["nodes"][service]["port"])]["path"]
            diffs += files_diff(folder, [stem + SUFFIX for stem in stems])
        return diffs

    def _supply(self, source: Source, service: str, node: NodeWeights) -> None:
        lacking = {unit_of(stem): stem for stem in self.work["files"].get(service, ())}
        stems = {unit: lacking[unit] for unit in source.model.own(lacking)}
        sent = source.model.own(self.work["units"].get(service, []))
        checkpoint = {} if source.model.is_draft else node["checkpoint"]
        place: dict[str, Any] = {
            "ckpt_dir": node["ckpt_dir"],
            "port": node["port"],
            "signature": model_of(self.work["manifest"], node)["signature"],
        }
        packs = any(unit != stem for unit, stem in stems.items())
        if packs:
            what = "draft model" if source.model.is_draft else "weights"
            self.say(f"packing the {what} of {service} at {node['precision']}")
            place["packer"] = {
                "app": self._app(),
                "environment": self.work["manifest"]["environment"],
                "precision": node["precision"],
                "stall": self.cluster.stall_timeout,
            }
        due = {stem: "" for unit, stem in stems.items() if unit not in sent}
        deliver = self._download if is_direct(source, self.cluster.supply) else self._send
        for hashes in deliver(source, service, node, sent) if sent else ():
            due.update({stems[unit]: sha256 for unit, sha256 in hashes.items()})
            if (
                packs or deliver != self._send
            ):  # now, so that wide copies do not pile up and a rerun keeps these
                self.on_site(**place, units=due)
                due = {}
        if checkpoint:
            self.say(f"checking the checkpoint in {node['ckpt_dir']}")
        if due or checkpoint:
            self.on_site(**place, units=due, checkpoint=checkpoint)

    def _download(
        self, source: Source, service: str, node: NodeWeights, units: list[str]
    ) -> Iterator[dict[str, str]]:
        """As `_send`, with the host reading the hub."""
        share, folder = (
            Share(source, units, self.cluster.supply),
            self.survey["nodes"][str(node["port"])]["incoming"],
        )
        what = f"downloading {counted(len(units), 'weight file')} of {source.model.name} to {service}"
        meter = Meter(self.say, what, sum(map(source.model.unit_size, units)))
        options = {
            "ckpt_dir": node["ckpt_dir"],
            "port": node["port"],
            "signature": model_of(self.work["manifest"], node)["signature"],
            "authorization": share.authorization(),
            "env": dict(self.host.env),
            "stall": self.cluster.stall_timeout,
        }
        for batch in share.batches():
            order, uploads = share.order(batch)
            self.uploader(self.survey).send(folder, uploads)
            hashes = self.on_site(**options, download=order)["hashes"]
            meter.advance(sum(map(source.model.unit_size, batch.units)))
            if batch.ready:
                yield {unit: hashes[share.key(unit)] for unit in batch.ready}

    def _send(
        self, source: Source, service: str, node: NodeWeights, units: list[str]
    ) -> Iterator[dict[str, str]]:
        """Yields the SHA-256 of each unit of a batch, once the batch has arrived."""
        folder, uploader = self.survey["nodes"][str(node["port"])]["incoming"], self.uploader(self.survey)
        sizes = {unit: source.model.unit_size(unit) for unit in units}
        files = counted(len(sizes), "weight file") + (" of the draft model" if source.model.is_draft else "")
        meter = Meter(self.say, f"sending {files} to {service}", sum(sizes.values()))
        hashes = {unit: known for unit in sizes if (known := source.known_hash(unit))}
        held = uploader.held(folder, {sha256: sizes[unit] for unit, sha256 in hashes.items()})
        arrived = {unit: sha256 for unit, sha256 in hashes.items() if held[sha256] == sizes[unit]}
        pipeline = self.pipeline_at(node.get("pipeline", 0))
        slots = 0 if source.model.is_draft else pipeline["slots"]
        deliveries = source.model.own(pipeline["units"] if slots else ())
        if arrived:
            for unit in arrived:
                Stream.of(source.model, slots, deliveries).pass_over(unit)
            meter.advance(sum(map(sizes.__getitem__, arrived)))
            yield arrived
        queue = [unit for unit in sizes if unit not in arrived]
        while queue:
            with contextlib.ExitStack() as stack:
                # Small units share a round trip, unless each takes a slot of the bounded cache.
                batch = [queue.pop(0)]
                while queue and not slots and sum(map(sizes.__getitem__, [*batch, queue[0]])) <= RAW_BATCH:
                    batch.append(queue.pop(0))
                uploads = [
                    stack.enter_context(source.unit(unit, slots, deliveries, self.say)) for unit in batch
                ]
                uploader.send(folder, uploads, meter.advance, held)
                hashes = {upload.name: upload.sha256 for upload in uploads}
            yield hashes
