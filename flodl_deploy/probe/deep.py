"""Directs the deep probe: which hosts work when, and what their results say.

Hosts get one order at a time, so a host that fails or gets a job holds up no other.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from flodl_modules.module_utils.base.findings import ERROR, WARNING, Finding
from flodl_modules.module_utils.base.looks import listed, quoted
from flodl_modules.module_utils.base.records import Deep

from .stragglers import Hosts, Speeds, Straggler, Subject, find_stragglers

Orders = Mapping[str, Mapping[str, Any]]  # by host
Ask = Callable[[Orders], Mapping[str, Mapping[str, Any]]]  # has all carried out at once; returns the replies

# How far each may fall short of its like. A CPU shares its caches and its clock with whatever else runs.
GPU_MARGIN, NCCL_MARGIN, CPU_MARGIN = 0.05, 0.10, 0.25
METRICS = {"tflops": ("multiplies matrices", "TFLOP/s"), "memory_gbps": ("copies memory", "GB/s")}
SLOW_GPU = "Read its clocks, power limit and temperature, and the probe's other findings on it."
SLOW_CPU = "Look for another load, a CPU quota, a power-saving governor, heat or a missing memory module."
SLOW_LINK = "Check the cables, the ports' negotiated speed and error counters, and any traffic shaping."


def rounds_of(hosts: Sequence[str]) -> Iterator[list[Hosts]]:
    """Every pair once, in rounds in which no host is in two."""
    for total in range(len(hosts)):
        pairs = itertools.combinations(range(len(hosts)), 2)
        if found := [(hosts[a], hosts[b]) for a, b in pairs if (a + b) % len(hosts) == total]:
            yield list(found)


class DeepProbe:
    """`stores` has each host that takes part, with the address at which ranks may meet there, if any.

    `timeout` is the seconds that a rank waits for another, and `broken` the severity if it does so in vain.
    """

    def __init__(
        self, ask: Ask, stores: Mapping[str, Sequence[Any] | None], *, timeout: float, broken: str = ERROR
    ) -> None:
        self.findings: dict[str, list[Finding]] = defaultdict(list)
        self.results: dict[str, Deep] = {}
        self._ask, self._stores, self._timeout, self._broken = ask, dict(stores), timeout, broken
        self._groups = itertools.count()
        self._slow: set[str] = set()
        self._kinds: dict[str, list[tuple[Any, ...]]] = {}
        for host, devices in self._each(list(stores), "describe").items():
            self._kinds[host] = [tuple(device.values()) for device in devices]
            unmeasured = [{**device, **dict.fromkeys(METRICS)} for device in devices]
            self.results[host] = {"devices": unmeasured, "all_reduces": []}

    def check_devices(self) -> None:
        for slow in find_stragglers(self._measure(tuple(self._stores)), self._measure):
            (host,), (verb, unit) = slow.subject.hosts, METRICS[slow.subject.metric]
            cause = (
                f"{self._device(host, slow.subject.device)} {verb} at {slow.speed:.3g} {unit}, and its like, "
                f"{self._device(slow.peer.hosts[0], slow.peer.device)}, at {slow.usual:.3g}."
            )
            fix = SLOW_GPU if self._has_gpu(host) else SLOW_CPU
            self._slow.add(host)
            self._note([host], Finding("slow-host", cause, fix, WARNING))

    def check_links(self) -> None:
        """Within each host that has several GPUs, then over each pair, then over all."""
        hosts = [host for host, store in self._stores.items() if store]
        alone: list[Hosts] = [(host,) for host in hosts if self._backend((host,)) == "nccl"]
        first: dict[Subject, float] = {}
        for groups in ([group for group in alone if len(self._kinds[group[0]]) > 1], *rounds_of(hosts)):
            first.update(self._reduce(groups))
        pairs = [subject.hosts for subject in first if len(subject.hosts) == 2]
        # A slow host slows its links, and has been named already.
        judged = {subject: speed for subject, speed in first.items() if self._slow.isdisjoint(subject.hosts)}
        self._name_links(find_stragglers(judged, lambda group: self._reduce([group])), pairs)
        hosts = [host for host in hosts if host in self._stores]
        if len(hosts) > 2 and set(itertools.combinations(hosts, 2)) <= set(pairs):
            self._reduce([tuple(hosts)])

    def _name_links(self, stragglers: Sequence[Straggler], pairs: Sequence[Hosts]) -> None:
        """A host whose links are all slow is named in their place, and its peers are not."""
        slow = {one.subject.hosts: one for one in stragglers}
        for host in list(self._stores):
            own = [pair for pair in pairs if host in pair and self._slow.isdisjoint(pair)]
            if len(own) > 1 and all(pair in slow for pair in own):
                fastest = max((slow.pop(pair) for pair in own), key=lambda one: one.speed)
                cause = f"Every link of {host} is slow. The fastest {_shortfall(fastest)}"
                self._note([host], Finding("slow-link", cause, SLOW_LINK, WARNING))
        for hosts, one in slow.items():
            fix = SLOW_LINK if len(hosts) > 1 else "Check NVLink, the cards' PCIe width and ACS."
            self._note(
                hosts, Finding("slow-link", f"The link {_link(hosts)} {_shortfall(one)}", fix, WARNING)
            )

    def _measure(self, hosts: Hosts) -> Speeds:
        speeds = {}
        for host, answers in self._each(hosts, "measure").items():
            margin = GPU_MARGIN if self._has_gpu(host) else CPU_MARGIN
            for number, answer in enumerate(answers):
                self._check([host], answer, f"on {self._device(host, number)}")
                shown = self.results[host]["devices"][number]
                for metric in METRICS:
                    speeds[Subject((host,), metric, self._kinds[host][number], margin, number)] = answer[
                        metric
                    ]
                    shown[metric] = max(shown[metric] or 0, answer[metric])
        return speeds

    def _reduce(self, groups: Sequence[Hosts]) -> Speeds:
        """An all-reduce in each group, all at once."""
        groups = [group for group in groups if self._stores.keys() >= set(group)]
        replies = self._send({host: order for group in groups for host, order in self._orders(group)})
        speeds = {}
        for group in (group for group in groups if replies.keys() >= set(group)):
            if errors := [replies[host]["error"] for host in group if "error" in replies[host]]:
                cause = f"The all-reduce {_link(group)} failed: {quoted(errors[0])}"
                fix = (
                    "Let them reach each other on the ephemeral ports, and check the NCCL variables in `env`."
                )
                self._note(group, Finding("all-reduce-failed", cause, fix, self._broken))
                continue
            answers = [answer for host in group for answer in replies[host]["answers"] if answer]
            for answer in answers:
                self._check(group, answer, _link(group))
            backend, speed = self._backend(group), answers[0]["gbps"]
            machines = len({(self._stores[host] or ())[0] for host in group})
            kind = (backend, machines, *sorted(tuple(self._kinds[host]) for host in group))
            speeds[Subject(group, "gbps", kind, NCCL_MARGIN if backend == "nccl" else CPU_MARGIN)] = speed
            self._record(group, backend, speed)
        return speeds

    def _orders(self, group: Hosts) -> Iterator[tuple[str, dict[str, Any]]]:
        backend = self._backend(group)
        ranks = [len(self._kinds[host]) if backend == "nccl" else 1 for host in group]
        shared = {
            "do": "reduce",
            "name": f"group{next(self._groups)}",
            "store": self._stores[group[0]],
            "backend": backend,
            "size": sum(ranks),
            "timeout": self._timeout,
        }
        for place, host in enumerate(group):
            yield host, {**shared, "first": sum(ranks[:place]), "ranks": ranks[place]}

    def _backend(self, group: Hosts) -> str:
        """NCCL joins the GPUs of one vendor. Any other group reduces on its CPUs, by gloo if it can."""
        devices = [device for host in group for device in self.results[host]["devices"]]
        kinds = {(device["type"], "rocm" in device["torch"]) for device in devices}
        if len(kinds) == 1 and devices[0]["type"] == "cuda":
            return "nccl"
        return "tcp" if devices[0]["torch"].startswith("libtorch") else "gloo"

    def _record(self, group: Hosts, backend: str, speed: float) -> None:
        for host in group:
            known = self.results[host]["all_reduces"]
            if entry := next((one for one in known if one["hosts"] == list(group)), None):
                entry["gbps"] = max(entry["gbps"], speed)
            else:
                known.append({"hosts": list(group), "backend": backend, "gbps": speed})

    def _send(self, orders: Orders) -> dict[str, Mapping[str, Any]]:
        """The replies of the hosts that still take part."""
        replies = dict(self._ask(orders)) if orders else {}
        for host in [host for host, reply in replies.items() if "fault" in reply]:
            self._drop(host, Finding.from_json(replies.pop(host)["fault"]))
        return replies

    def _each(self, hosts: Sequence[str], work: str) -> dict[str, list[Any]]:
        """The answers to work that a host does alone."""
        replies = self._send({host: {"do": work} for host in hosts if host in self._stores})
        for host in [host for host, reply in replies.items() if "error" in reply]:
            cause = f"torch could not run the deep probe's work: {quoted(replies.pop(host)['error'])}"
            fix = "The job would fail too. Check the driver and the free memory, and deploy again."
            self._drop(host, Finding("deep-failed", cause, fix))
        return {host: reply["answers"] for host, reply in replies.items()}

    def _check(self, hosts: Sequence[str], answer: Mapping[str, Any], where: str) -> None:
        for work in answer["wrong"]:
            fix = "Run no job there. Power-cycle it, and replace the part if this comes back."
            self._note(hosts, Finding("wrong-result", f"The {work} {where} gave a wrong result.", fix))

    def _drop(self, host: str, finding: Finding) -> None:
        del self._stores[host]
        self._note([host], finding)

    def _note(self, hosts: Sequence[str], finding: Finding) -> None:
        for host in hosts:
            self.findings[host] += [finding] * (finding not in self.findings[host])

    def _has_gpu(self, host: str) -> bool:
        return bool(self.results[host]["devices"][0]["type"] != "cpu")

    def _device(self, host: str, number: int) -> str:
        name = self.results[host]["devices"][number]["name"]
        return f"GPU {number} of the job on {host} ({name})" if self._has_gpu(host) else host


def _link(hosts: Hosts) -> str:
    if len(hosts) == 1:
        return f"among the GPUs of {hosts[0]}"
    return f"between {hosts[0]} and {hosts[1]}" if len(hosts) == 2 else f"over {listed(hosts)}"


def _shortfall(slow: Straggler) -> str:
    return f"all-reduces at {slow.speed:.3g} GB/s, and its like {_link(slow.peer.hosts)} at {slow.usual:.3g}."
