"""Ansible's side of the deep probe: starts each host's workers, and carries orders to all of them at once."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping
from typing import Any

from flodl_deploy.probe.deep import DeepProbe, Orders

from ..module_utils.base.findings import ERROR, WARNING, Finding, Refusal
from .action import ClusterAction
from .deadline import deadline
from .relay import LOGIN_SECONDS, Listeners, with_login

RANK_TIMEOUTS = 3  # a rank waits this many of the probe's timeouts, as NCCL is slow to form a large group
KEEP_ALIVE = 30.0  # seconds after which a host without work is told to wait on
NO_AGENT = Finding(
    "deep-skipped",
    "The deep probe has not proved this listed worker: it has no agent to tell when a run begins.",
    "Let it join with a `join` block, or leave it out with --limit.",
)


def _patience(action: ClusterAction, timeout: float) -> float:
    """The seconds that an order may take, which may include the import of torch."""
    return RANK_TIMEOUTS * timeout + action.cluster.stall_timeout


def start_workers(action: ClusterAction, timeout: float) -> dict[str, Any]:
    """What the module `deep` returns, or only the findings of its refusal."""
    if action.cluster.traits.has_launcher and (action.host.worker or not action.host.join):
        return {"findings": [NO_AGENT.to_json()]} if action.host.worker else {}
    hosts, patience = len(action.variables["ansible_play_batch"]), _patience(action, timeout)
    limit = 2 * timeout + LOGIN_SECONDS
    others = limit * (math.ceil(hosts / action.variables.get("ansible_forks", hosts)) - 1)
    peers = [host.address for host in action.cluster.hosts if host.name != action.name]
    lifetime = patience + KEEP_ALIVE + limit + others
    try:
        with deadline(limit, action.name):
            started = action.call(
                "deep", **action.site_options, peers=peers, patience=patience, lifetime=lifetime
            )
    except Refusal as refusal:
        return refusal.to_json()
    return (
        {**started, "listener": with_login(action, started["listener"])} if "listener" in started else started
    )


def examine(action: ClusterAction, timeout: float) -> dict[str, Any]:
    """Each host's `findings`, and its `deep` results if it did any work."""
    names = [str(name) for name in action.variables["ansible_play_batch"]]
    started = {name: json.loads(action.fact(name, "flodl_probe_workers")["started"]) for name in names}
    taking = {name: one for name, one in started.items() if "listener" in one}
    hosts = _Hosts(
        action, {name: one["listener"] for name, one in taking.items()}, _patience(action, timeout)
    )
    # Stages link over ports of their own, so a firewall that stops an all-reduce need not stop them.
    broken = WARNING if action.cluster.traits.serves else ERROR
    try:
        stores = {name: one["store"] for name, one in taking.items()}
        probe = DeepProbe(hosts.ask, stores, timeout=RANK_TIMEOUTS * timeout, broken=broken)
        probe.check_devices()
        probe.check_links()
    finally:
        hosts.ask({name: {"do": "stop"} for name in hosts.told})
    return {
        name: {
            "findings": [*one["findings"], *(finding.to_json() for finding in probe.findings[name])],
            "deep": probe.results.get(name),
        }
        for name, one in started.items()
        if "findings" in one
    }


class _Hosts:
    def __init__(self, action: ClusterAction, listeners: Mapping[str, Any], patience: float) -> None:
        self.told = dict.fromkeys(listeners, 0.0)  # when each host that still answers had its last order
        self._listeners, self._seconds = Listeners(action, listeners), patience + LOGIN_SECONDS

    def ask(self, orders: Orders) -> dict[str, Any]:
        """Each host's reply, or its `fault` if it gave none."""
        idle = {name: {"do": "wait"} for name, at in self.told.items() if time.monotonic() - at > KEEP_ALIVE}
        replies = self._listeners.tell({**idle, **orders}, self._seconds)
        for name, reply in replies.items():
            self.told[name] = time.monotonic()
            if isinstance(reply, Refusal):
                del self.told[name]
                replies[name] = {"fault": reply.findings[0].to_json()}
        return {name: replies[name] for name in orders}
