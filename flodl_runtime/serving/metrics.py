"""/metrics: requests and tokens as they pass, and the cluster's figures as /state.json has them."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect

from ..control.gpu_faults import gpu_figures
from ..control.server import State
from .wire import as_refusal

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 120, 300)
_STATES = ("absent", "loading", "joined")
_PIPELINE_FIGURES = (
    (GaugeMetricFamily, "serving", "", "serving", "1 while the pipeline is formed"),
    (GaugeMetricFamily, "epoch", "", "epoch", "Rises each time the pipeline forms"),
    (GaugeMetricFamily, "requests_running", "requests", "running", "Requests being answered"),
    (GaugeMetricFamily, "requests_waiting", "requests", "waiting", "Requests in the queue"),
    (CounterMetricFamily, "failovers", "", "failovers", "Times a standby took a lost node's place"),
    (GaugeMetricFamily, "cache_blocks", "cache", "blocks", "Blocks in the KV cache"),
    (GaugeMetricFamily, "cache_used_blocks", "cache", "used", "Blocks that running requests use"),
    (GaugeMetricFamily, "cache_cached_blocks", "cache", "cached", "Blocks that only keep a prefix"),
    (CounterMetricFamily, "preemptions", "cache", "preemptions", "Times a request gave up its blocks"),
    (CounterMetricFamily, "drafted_tokens", "drafts", "drafted", "Tokens guessed and verified"),
    (CounterMetricFamily, "accepted_tokens", "drafts", "accepted", "Drafted tokens that were right"),
)
_STAGE_FIGURES = (
    (GaugeMetricFamily, "memory_bytes", "used", 1, "Memory in use"),
    (GaugeMetricFamily, "memory_peak_bytes", "peak", 1, "The most memory it has used"),
    (GaugeMetricFamily, "memory_cap_bytes", "cap", 1, "The most memory it may use"),
    (GaugeMetricFamily, "step_seconds", "step_ms", 1e-3, "Recent mean time to compute a step"),
    (GaugeMetricFamily, "hop_seconds", "hop_ms", 1e-3, "Recent mean time on the link into the stage"),
    (CounterMetricFamily, "steps", "steps", 1, "Steps computed"),
    (CounterMetricFamily, "busy_seconds", "busy_seconds", 1, "Time spent computing"),
)


class Metrics:
    """The controller's registry, and its counters of requests and tokens."""

    def __init__(self, state: Callable[[], State]) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_ClusterFigures(state))
        ProcessCollector(registry=self.registry)
        self._requests = self._counter("requests", "Requests for text, by how they ended", "route", "outcome")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached ones included")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that came from the cache")
        self.generated_tokens = self._counter("generated_tokens", "New tokens")
        self._key_requests = self._counter("key_requests", "Requests, by their API key's name", "key")
        self._key_tokens = self._counter("key_tokens", "Tokens of requests that have ended", "key", "kind")
        self.first_token = self._seconds("time_to_first_token", "From a request's arrival to its first token")
        self.inter_token = self._seconds("inter_token", "From one token of an answer to the next")
        self._duration = self._seconds("request_duration", "From arrival to the end, for answered requests")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"flodl_{name}", meaning, labels, registry=self.registry)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"flodl_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)

    @contextlib.contextmanager
    def request(self, route: str, notes: dict[str, Any]) -> Iterator[RequestMeter]:
        """Counts it as `answered`, as `left` by its client, or under the code of its refusal.

        `notes` are for its line in the log, and name its key once that has been checked.
        """
        meter, outcome = RequestMeter(self, notes), "left"
        try:
            yield meter
            outcome = "answered"
            self._duration.observe(time.monotonic() - meter.arrived)
        except Exception as error:
            if not isinstance(error, ClientDisconnect):
                outcome = as_refusal(error).findings[0].code
            raise
        finally:
            self._requests.labels(route, outcome).inc()
            notes.update({f"{kind}_tokens": count for kind, count in meter.tokens.items()}, outcome=outcome)
            if meter.key:
                self._key_requests.labels(meter.key).inc()
                for kind, count in meter.tokens.items():
                    self._key_tokens.labels(meter.key, kind).inc(count)


class RequestMeter:
    """The tokens of one request."""

    def __init__(self, metrics: Metrics, notes: dict[str, Any]) -> None:
        self._metrics, self._notes = metrics, notes
        self.tokens: collections.Counter[str] = collections.Counter()  # prompt, cached and generated
        self.arrived = time.monotonic()
        self.key_id = ""  # tells its API key from all others, earlier ones of the same name included
        self._begun = False

    @property
    def key(self) -> str:
        """The name of its API key."""
        return str(self._notes.get("key", ""))

    def read(self, prompt: int) -> None:
        """Count a prompt's tokens."""
        self.tokens["prompt"] += prompt
        self._metrics.prompt_tokens.inc(prompt)

    def first_token(self, prompt: int, cached: int, *, kept: bool) -> None:
        """Count the first token of a choice, if it is `kept`, and its prompt."""
        self.read(prompt)
        self.tokens.update(cached=cached, generated=int(kept))
        self._metrics.cached_tokens.inc(cached)
        self._metrics.generated_tokens.inc(kept)
        if not self._begun:
            self._metrics.first_token.observe(time.monotonic() - self.arrived)
        self._begun = True

    def next_token(self, seconds: float) -> None:
        """Count a token that came so long after the one before it in its choice."""
        self.tokens["generated"] += 1
        self._metrics.generated_tokens.inc()
        self._metrics.inter_token.observe(seconds)


class _ClusterFigures(Collector):
    def __init__(self, state: Callable[[], State]) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        state = self._state()
        pipelines = state["pipelines"]
        labels = ["model", "copy"] if len(pipelines) > 1 else []
        for kind, name, section, key, meaning in _PIPELINE_FIGURES:
            family = kind(f"flodl_{name}", meaning, labels=labels)
            for one in pipelines:
                values = [one["names"][0], str(one["copy"])][: len(labels)]
                family.add_metric(values, (one[section] if section else one)[key])
            yield family
        yield from _stage_figures(state["stages"])
        yield from gpu_figures(state["gpu_faults"])


def _stage_figures(stages: list[State]) -> Iterator[Metric]:
    """A figure that a node has not reported is left out."""
    described = ["host", "role", "layers", "precision", "device", "kernel"]
    info = GaugeMetricFamily("flodl_stage_info", "What a node is and holds", labels=["addr", *described])
    states = GaugeMetricFamily("flodl_stage_state", "1 for the node's state", labels=["addr", "state"])
    for stage in stages:
        info.add_metric([stage[key] or "" for key in ("addr", *described)], 1)
        for name in _STATES:
            states.add_metric([stage["addr"], name], stage["state"] == name)
    yield from (info, states)
    for kind, name, key, scale, meaning in _STAGE_FIGURES:
        family = kind(f"flodl_stage_{name}", meaning, labels=["addr"])
        for stage in stages:
            if (value := {**stage, **stage["memory"]}[key]) is not None:
                family.add_metric([stage["addr"]], value * scale)
        yield family
