"""The planner against brute force, on small clusters drawn from a seed."""

import itertools
import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from flodl_deploy.planning.split import canonical
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.model.memory import stage_footprint
from flodl_modules.module_utils.model.precision import parse_precision

from .support import GB, gpu, host, large, model, node, seat

CASES = 300
AIMS = [{}, {"policy": "throughput"}, {"policy": "auto"}, {"optimize": "latency"}, {"optimize": "memory"}]


class Case:
    """Hosts with several nodes, caps, GPUs, pins and standbys, all near the edge of fitting."""

    def __init__(self, seed, *, standbys=True):
        draw = random.Random(seed)
        self.shape = model(draw.randint(1, 8), vocab=draw.choice([8000, 60000]))
        self.hosts, self.nodes = {}, []
        for number in range(draw.randint(1, 4) + standbys * draw.choice([0, 1, 1, 2])):
            name = draw.choice("abcd")
            device = "cpu" if name in self.hosts else draw.choice(["cpu"] * 4 + ["cuda", "cuda+cpu"])
            gpus = [gpu(gb=draw.uniform(1, 2))] * (device != "cpu")
            trips = {other: draw.choice([0.2, 4, 30]) for other in "abcd"}
            ram, speed = draw.uniform(1.1, 3.2) + 2 * len(gpus), draw.uniform(2, 40)
            self.hosts.setdefault(name, host(ram, speed=speed, gpus=gpus, rtt_ms=trips))
            cap = draw.choice([None, None, draw.uniform(0.6, 1.6) + 1.8 * len(gpus)])
            precision = draw.choice(["f32", "bf16", "bf16", "mxfp4"])
            self.nodes.append(node(f"{name}{number}", device, precision=precision, max_ram_gb=cap))
        count = draw.randint(max(1, len(self.nodes) - 2 * standbys), len(self.nodes))
        self.active = self.nodes[:count]
        for at in range(count):
            if draw.random() < 0.12:
                start = draw.randrange(self.shape.layers) * bool(at)
                self.active[at] = replace(
                    self.active[at], layers=(start, draw.randint(start + 1, self.shape.layers))
                )
        self.standbys = [
            replace(one, role="standby", standby_for=draw.choice([None, draw.choice(self.active).addr]))
            for one in self.nodes[count:]
        ]
        self.nodes = self.active + self.standbys

    def seat(self, **settings):
        try:
            return seat(self.nodes, self.hosts, self.shape, **settings)
        except Refusal:
            return None

    def fitting(self):
        """Every split that fits, as each node's range."""
        layers = self.shape.layers
        for cuts in itertools.combinations_with_replacement(range(layers + 1), len(self.active) - 1):
            spans = zip(self.active, itertools.pairwise([0, *cuts, layers]), strict=True)
            serving = {one.addr: span for one, span in spans if span[0] < span[1]}
            named = {spare.standby_for for spare in self.standbys} - {None}
            if named - set(serving) or any(
                one.layers not in (None, serving.get(one.addr)) for one in self.active
            ):
                continue
            by_size = sorted(serving, key=lambda addr: len(range(*serving[addr])))
            uncovered, plan = [addr for addr in by_size if addr not in named], dict(serving)
            for spare in self.standbys:
                plan[spare.addr] = serving[
                    spare.standby_for or (uncovered.pop() if uncovered else by_size[-1])
                ]
            if self.fits(plan):
                yield plan

    def fits(self, plan):
        used = Counter()
        for one in (one for one in self.nodes if one.addr in plan):
            (start, stop), gpus = plan[one.addr], self.hosts[one.host]["gpus"]
            cap = (one.max_ram_gb or 99) * GB
            choices = {("cpu",): [0], ("cuda",): [stop - start]}.get(one.devices, range(stop - start, -1, -1))
            limits = {
                "context": 512,
                "max_requests": 64,
                "precision": one.number_format,
                "gpu_build": bool(gpus),
            }
            sizes = (stage_footprint(self.shape, start, stop, gpu_layers=n, **limits) for n in choices)
            size = next(
                (s for s in sizes if not s.vram or s.vram <= min(cap, gpus[0]["free_mb"] << 20)), None
            )
            if size is None or size.ram > cap:
                return False
            used[one.host] += size.ram
        return all(size <= self.hosts[name]["memory"]["available"] - 0.5 * GB for name, size in used.items())


def plan_of(assignment):
    return {stage.node.addr: stage.layers for stage in assignment.layout.stages}


def test_a_plan_covers_each_layer_once_and_fits_and_is_found_whenever_one_exists():
    found = 0
    for seed in range(CASES):
        case = Case(seed)
        fitting, assignment = list(case.fitting()), case.seat(**AIMS[seed % len(AIMS)])
        assert bool(assignment) == bool(fitting), seed
        if assignment:
            found += 1
            served = [layer for s in assignment.layout.stages if not s.covers for layer in range(*s.layers)]
            assert served == list(range(case.shape.layers)) and plan_of(assignment) in fitting, seed
            assert set(assignment.layout.unused) == {one.addr for one in case.nodes} - set(
                plan_of(assignment)
            ), seed
    assert CASES / 4 < found < CASES * 3 / 4


@pytest.mark.parametrize("aim", ["throughput", "latency", "memory", "ram_balanced"])
def test_no_split_that_fits_is_better_by_the_aim(aim):
    for seed in range(CASES // 2):
        case = Case(seed, standbys=False)
        assignment = case.seat(
            controller="z", **{"optimize" if aim in ("latency", "memory") else "policy": aim}
        )
        if assignment:
            merits = [merit(aim, case, assignment.placement, plan) for plan in case.fitting()]
            assert merit(aim, case, assignment.placement, plan_of(assignment)) == min(merits), seed


def merit(aim, case, placement, plan):
    stages = [placement.capacity.stage(one, *plan[one.addr]) for one in case.active if one.addr in plan]
    timings = placement.timings(case.active)
    return {
        "throughput": max(timings.times(stages)),
        "latency": sum(timings.times(stages)) + timings.hop(stages[-1].node.host, "z"),
        "memory": max(stage.bytes for stage in stages),
        "ram_balanced": -len(stages),
    }[aim]


def test_the_same_inputs_in_any_order_give_the_same_plan():
    for seed in range(CASES // 8):
        case, settings = Case(seed), AIMS[seed % len(AIMS)]
        first = case.seat(**settings)
        case.hosts = dict(reversed(case.hosts.items()))
        second = case.seat(**settings)
        assert (first and first.to_json()) == (second and second.to_json()), seed


def test_the_memory_that_a_refusal_asks_for_is_enough():
    refused = 0
    for seed in range(CASES // 4):
        case = Case(seed)
        try:
            seat(case.nodes, case.hosts, case.shape)
        except Refusal as refusal:
            if (finding := refusal.findings[0]).code == "bad-layers":
                continue
            refused += 1
            for name, size, unit in re.findall(r"give (\w) ([\d.]+) (GB|MB) more free RAM", finding.fix):
                for key in ("total", "available"):
                    case.hosts[name]["memory"][key] += int(float(size) * (GB if unit == "GB" else 10**6))
            for name, size, unit in re.findall(r"GPU of (\w):\d+ ([\d.]+) (GB|MB) more", finding.fix):
                for key in ("vram_mb", "free_mb"):
                    case.hosts[name]["gpus"][0][key] += 1 + (
                        int(float(size) * (GB if unit == "GB" else 10**6)) >> 20
                    )
            caps = {
                addr: float(cap)
                for addr, cap in re.findall(r"max_ram_gb of (\S+) to ([\d.]*\d)", finding.fix)
            }
            case.nodes = [replace(one, max_ram_gb=caps.get(one.addr, one.max_ram_gb)) for one in case.nodes]
            assert case.seat(), (seed, finding)
    assert refused > CASES / 20


def test_a_range_costs_what_any_other_of_its_length_and_position_does():
    shape = large(6)
    for start, stop in itertools.combinations(range(7), 2):
        other = canonical(6, start == 0, stop == 6, stop - start)
        for settings in ({}, {"gpu_layers": 1}, {"kv_cache": "none"}):
            limits = {"precision": parse_precision("bf16"), "context": 512, "max_requests": 2, **settings}
            assert stage_footprint(shape, start, stop, **limits) == stage_footprint(shape, *other, **limits)
