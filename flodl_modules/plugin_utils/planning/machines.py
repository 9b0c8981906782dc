"""A host's memory and devices, as the planner sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...module_utils.findings import refuse
from ..config import Node

RAM = "ram"
VENDORS = {"cuda": "nvidia", "rocm": "amd"}
GPU_CONTEXT_BYTES = 500e6  # the driver's own share of a GPU


@dataclass(frozen=True)
class Machine:
    ram_total: int
    ram_free: int  # with what our own running services would give back
    cores: int = 1
    speed: float = 1.0
    gpus: Mapping[str, Mapping[str, Any]] = field(
        default_factory=dict
    )  # by the addr of the node that gets it
    busy: bool = False  # our own stages hold its GPUs

    @classmethod
    def of(cls, nodes: Sequence[Node], report: Mapping[str, Any], survey: Mapping[str, Any]) -> Machine:
        spare = [gpu for gpu in report["gpus"] if gpu["offered"]]
        gpus = {}
        for node in nodes:
            if vendor := VENDORS.get(node.devices[0]):
                gpu = next((gpu for gpu in spare if gpu["vendor"] == vendor), None)
                if gpu is None:
                    cause = f"{node.host} has no free {vendor} GPU for {node.addr}."
                    raise refuse(
                        "no-gpu", cause, "Each such node needs its own: set device: cpu.", permanent=True
                    )
                spare.remove(gpu)
                gpus[node.addr] = gpu
        ours = sum(agent["rss"] for agent in survey["agents"].values())
        memory, cpu = report["memory"], report["cpu"]
        free = min(memory["total"], memory["available"] + ours)
        return cls(memory["total"], free, cpu["cores"], cpu.get("copy_gbps") or 1.0, gpus, bool(ours))

    def pool_of(self, node: Node) -> str:
        """The memory that holds this node's layers: RAM, or a GPU's own, named by the node's addr."""
        return node.addr if node.addr in self.gpus and not self.gpus[node.addr]["unified"] else RAM

    def total(self, pool: str) -> float:
        return self.ram_total if pool == RAM else self.gpus[pool]["vram_mb"] * 2**20

    def free(self, pool: str, reserve: float) -> float:
        if pool == RAM:
            return self.ram_free - reserve
        free_mb = self.gpus[pool].get("free_mb")
        return (self.total(pool) if self.busy or free_mb is None else free_mb * 2**20) - GPU_CONTEXT_BYTES

    def mask_for(self, node: Node) -> dict[str, str]:
        """The environment in which a node sees its own GPU alone."""
        gpu = self.gpus.get(node.addr)
        if gpu is None:
            return {}
        if gpu["vendor"] == "amd":
            return {"ROCR_VISIBLE_DEVICES": str(gpu["index"])}
        return {
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": gpu.get("uuid") or str(gpu["index"]),
        }
