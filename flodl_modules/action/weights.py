"""Sends each of a host's nodes the units that it lacks."""

from __future__ import annotations

import contextlib
from typing import Any

from ..plugin_utils.models.source import Source
from ..plugin_utils.progress import Meter
from ..plugin_utils.site_action import SiteAction
from ..plugin_utils.transfer import LARGEST_BATCH


class ActionModule(SiteAction):
    MODULE = "weights"

    def act(self) -> dict[str, Any]:
        if "ckpt_dir" in self._task.args:
            return self.on_site()
        services = [*self.work.get("units", ()), *self.work.get("unchecked", ())]
        if not services or self._task.check_mode:
            return {"changed": bool(services)}
        source = Source.open(self.cluster, self.say, self.plan["model"]["commit"])
        for service in services:
            node = self.work["manifest"]["nodes"][service]
            if node["checkpoint"]:
                self.say(f"checking the checkpoint in {node['ckpt_dir']}")
            units = self._send(source, service, node) if node["units"] else {}
            place = {"ckpt_dir": node["ckpt_dir"], "port": node["port"], "signature": source.model.signature}
            self.on_site(**place, units=units, checkpoint=node["checkpoint"])
        return {"changed": True}

    def _send(self, source: Source, service: str, node: dict[str, Any]) -> dict[str, str]:
        """Returns each unit's SHA-256."""
        folder, courier = self.survey["nodes"][str(node["port"])]["incoming"], self.courier(self.survey)
        sizes = {unit: source.model.unit_size(unit) for unit in self.work["units"][service]}
        meter = Meter(self.say, f"sending {len(sizes)} weight files to {service}", sum(sizes.values()))
        hashes = {unit: known for unit in sizes if (known := source.known_hash(unit))}
        held = courier.held(folder, {sha256: sizes[unit] for unit, sha256 in hashes.items()})
        queue = [unit for unit in sizes if held.get(hashes.get(unit, "")) != sizes[unit]]
        meter.advance(sum(sizes.values()) - sum(sizes[unit] for unit in queue))
        while queue:
            with contextlib.ExitStack() as stack:
                # Small units share a round trip, unless each takes a slot of the bounded cache.
                batch = [queue.pop(0)]
                while (
                    queue
                    and not self.plan["slots"]
                    and sum(map(sizes.__getitem__, batch)) < 4 * LARGEST_BATCH
                ):
                    batch.append(queue.pop(0))
                parcels = [stack.enter_context(source.unit(unit, self.plan["slots"])) for unit in batch]
                courier.send(folder, parcels, meter.advance, held)
                hashes.update({parcel.name: parcel.sha256 for parcel in parcels})
        return hashes
