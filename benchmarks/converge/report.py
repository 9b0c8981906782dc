"""The benchmark's results, as tables or as JSON."""

import operator
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .agents import Process
from .measure import Cost

_RELATIONS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, ">=": operator.ge}


@dataclass
class Report:
    runs: list[dict[str, Any]] = field(default_factory=list)
    processes: list[dict[str, Any]] = field(default_factory=list)
    figures: list[dict[str, Any]] = field(default_factory=list)

    def add_runs(self, name: str, hosts: int, costs: Sequence[Cost]) -> None:
        walls, cpus = zip(*costs, strict=True)
        self.runs.append({"name": name, "hosts": hosts, "wall_s": walls, "cpu_s": cpus})

    def add_processes(self, state: str, seen: Sequence[Process]) -> None:
        self.processes += [
            {"state": state, "role": one.role, "ours": one.ours, "rss_mb": one.rss, "pss_mb": one.pss}
            for one in seen
        ]

    def add_figure(self, name: str, value: float, relation: str | None = None, bound: float = 0) -> None:
        met = _RELATIONS[relation](value, bound) if relation else None
        target = f"{relation} {bound:.3g}" if relation else None
        self.figures.append({"name": name, "value": value, "target": target, "met": met})

    @property
    def missed(self) -> bool:
        return any(figure["met"] is False for figure in self.figures)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"{'':20}{'hosts':>6}{'wall s':>8}{'spread':>16}{'CPU s':>8}"]
        for row in self.runs:
            wall, cpu = statistics.median(row["wall_s"]), statistics.median(row["cpu_s"])
            spread = f"{min(row['wall_s']):.1f} to {max(row['wall_s']):.1f}"
            lines.append(f"{row['name']:20}{row['hosts']:6}{wall:8.1f}{spread:>16}{cpu:8.1f}")
        if self.processes:
            lines += ["", f"{'':42}{'RSS MB':>8}{'PSS MB':>8}"]
        for row in self.processes:
            role = row["role"] + " (not ours)" * (not row["ours"])
            lines.append(f"{row['state']:20}{role:22}{row['rss_mb']:8.1f}{row['pss_mb']:8.1f}")
        lines.append("")
        for row in self.figures:
            verdict = f"  {row['target']}: {'met' if row['met'] else 'MISSED'}" if row["target"] else ""
            lines.append(f"{row['name']:58}{row['value']:8.2f}{verdict}")
        return "\n".join(lines)
