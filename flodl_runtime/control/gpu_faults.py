"""What the members' agents have found wrong with their GPUs, for /state.json and /metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

from ..process import log
from ..protocol import MAX_GPU_FAULTS, printable

Fault = dict[str, str]


class GpuFaults:
    """By a member's name. An entry outlasts the connection, as a failed card often ends that."""

    def __init__(self) -> None:
        self._faults: dict[str, list[Fault]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._faults

    def hear(self, name: str, host: str, findings: Sequence[Mapping[str, Any]]) -> None:
        faults = [
            {"host": host, "addr": name} | {key: printable(one[key], 600) for key in ("code", "cause", "fix")}
            for one in findings[:MAX_GPU_FAULTS]
        ]
        if faults != self._faults.pop(name, []):
            log.warning(
                "%s: %s", name, " ".join(one["cause"] for one in faults) or "Its GPUs are well again."
            )
        if faults:
            self._faults[name] = faults

    def of(self, names: Sequence[str]) -> list[Fault]:
        return [fault for name in dict.fromkeys(names) for fault in self._faults.get(name, ())]


def gpu_figures(faults: Sequence[Fault]) -> Iterator[Metric]:
    sick = {fault["addr"] for fault in faults}
    yield GaugeMetricFamily("flodl_gpu_sick", "Nodes or hosts that have a sick GPU", len(sick))
    labels = ["host", "addr", "code"]
    family = GaugeMetricFamily("flodl_gpu_faults", "Faults of the GPUs that it uses", labels=labels)
    for values, count in Counter(tuple(fault[label] for label in labels) for fault in faults).items():
        family.add_metric(values, count)
    yield family
