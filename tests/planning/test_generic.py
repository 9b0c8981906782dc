"""Plans for models whose layers differ, or share state."""

import itertools
import random
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from flodl_deploy.planning.split import Aim, Bin, split
from flodl_deploy.supply.models import describer
from flodl_modules.module_utils.model.memory import stage_footprint
from flodl_modules.module_utils.model.precision import F32
from flodl_runtime.protocol import Offer, Vitals
from flodl_runtime.serving.cluster.assignment import Candidate, mend
from flodl_runtime.serving.cluster.capacity import Capacity
from tests.control.conftest import hub, sharded  # noqa: F401
from tests.control.test_models import open_source
from tests.runtime.generic import opened
from tests.runtime.tiny_types import make_tiny_type

from .deepseek import write_deepseek
from .support import GB, gpu, host, model, node, refusal, seat, told


def described(tmp_path_factory, kind, **changes):
    folder = tmp_path_factory.mktemp(kind) / "model"
    make_tiny_type(folder, kind, **changes)
    return opened(folder).model.architecture


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    """Layers 4 and 5 read the keys of 2 and 3. Each layer is said to take 1 GB."""
    arch = described(tmp_path_factory, "gemma4_text")
    return replace(arch, layer_list=tuple(layer._replace(buffers=GB) for layer in arch.layer_list))


def test_no_cut_parts_layers_that_share_state(sharing):
    assert told(seat("ab", {"a": 16, "b": 16}, sharing)) == "a 0:2, b 2:6"
    assert told(seat("abcd", dict.fromkeys("abcd", 16), sharing)) == "a 0:1, b 1:2, c 2:6"
    assert (
        "Layers 2:6 share state"
        in refusal("model-too-large", "abcd", dict.fromkeys("abcd", 5), sharing).cause
    )
    pinned = [node("a", layers=(0, 3)), node("b")]
    assert "Layers 2:6 share state" in refusal("bad-layers", pinned, {"a": 16, "b": 16}, sharing).cause


def test_no_cut_between_devices_parts_them_either(sharing):
    (spilling,) = seat([node("a", "cuda+cpu")], {"a": host(32, gpus=[gpu(0, 5.5)])}, sharing).layout.stages
    (cards,) = seat([node("a", "cuda")], {"a": host(32, gpus=[gpu(0, 6), gpu(1, 6)])}, sharing).layout.stages
    assert (spilling.gpu_layers, [card.layers for card in cards.cards]) == (2, [2, 4])


def test_nor_does_the_controller_when_it_deals_the_layers_out(sharing):
    config = SimpleNamespace(context=256, max_requests=2, weights=["served"], draft_architecture=None)
    capacity, present = Capacity(config, sharing), {}
    for name in "ab":
        hello = SimpleNamespace(host=name, layers=None, precision=F32, device="cpu")
        offer, vitals = (
            Offer(None, frozenset(), True, None, 0, "device", 0),
            Vitals(used=0, available=16 * GB),
        )
        member = SimpleNamespace(hello=hello, offer=offer, vitals=vitals, assigned=None)
        present[name] = Candidate(name, name, None, False, capacity.fits(member, [member]))
    assert [part.layers for part in mend((), present, 6)] == [(0, 2), (2, 6)]


def test_what_a_recurrent_model_cannot_do_is_refused_and_its_state_is_counted(tmp_path_factory):
    arch = described(tmp_path_factory, "qwen3_next")
    assert "taken back" in refusal("draft-mismatch", "a", {"a": 16}, arch, draft=model(2)).cause
    assert "kv_cache" in refusal("not-supported", [node("a", kv_cache="none")], {"a": 16}, arch).cause
    few, many = (stage_footprint(arch, 0, 1, precision=F32, context=32, max_requests=n).ram for n in (2, 102))
    assert many - few >= 100 * 4 * 16 * 16 * 4  # four heads, each with a matrix


@pytest.mark.parametrize("seed", range(30))
def test_a_split_of_unequal_layers_is_the_best_at_the_cuts(seed):
    dice = random.Random(seed)
    sizes, capacities = [dice.randint(1, 9) for _ in range(8)], [dice.randint(8, 30) for _ in range(3)]
    cuts = [0, *sorted(dice.sample(range(1, 8), 4)), 8]

    def draws(room):
        return lambda start, stop: {} if sum(sizes[start:stop]) <= room else None

    aim = Aim(lambda index, site, start, stop: (sum(sizes[start:stop]), 0))
    found = split(8, [Bin(draws(room), 0, 8) for room in capacities], {}, aim, cuts)
    ways = (
        [sum(sizes[a:b]) for a, b in itertools.pairwise([0, *inner, 8])]
        for inner in itertools.combinations_with_replacement(cuts, 2)
    )
    best = min((max(way) for way in ways if all(map(int.__le__, way, capacities))), default=None)
    assert (found and found.score[1]) == best
    assert not found or {end for span in found.ranges for end in span} <= set(cuts)


@pytest.mark.slow
def test_671_billion_weights_are_planned_over_eight_hosts_from_headers(hub, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "hub").mkdir()
    hub.folder, times = write_deepseek(tmp_path / "hub"), [time.monotonic()]
    nodes, hosts = [node(name, precision="stored") for name in "abcdefgh"], dict.fromkeys("abcdefgh", 128)

    first = open_source().model
    times.append(time.monotonic())
    monkeypatch.setattr(describer, "_ask", None)  # the second time, the cache answers
    arch = open_source().model.architecture
    times.append(time.monotonic())
    stages = seat(nodes, hosts, arch).layout.stages
    times.append(time.monotonic())

    print(
        "first look, second look, plan:",
        [round(b - a, 1) for a, b in itertools.pairwise(times)],
        told(seat(nodes, hosts, arch)),
    )
    assert arch == first.architecture and hub.sent < 20e6
    assert (
        672e9 < sum(map(first.unit_size, first.units)) < 676e9
    )  # without the layer that transformers ignores
    assert 1 < sum(stage.ram for stage in stages) / 672e9 < 1.15
    assert arch.cache_width(0, 1) == 576 and 0.05 < arch.read_share < 0.06
    counts = [stop - start for start, stop in (stage.layers for stage in stages)]
    assert len(counts) == 8 and counts[0] > max(counts[1:])  # the first three layers are small


@pytest.mark.long
def test_a_control_node_without_torch_builds_an_environment_once(tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(describer, "_has_runtime", lambda: False)
    said = []
    for kind in ("gpt2", "gemma2"):
        make_tiny_type(tmp_path / kind, kind)
        found = open_source(tmp_path / kind, say=said.append, stall=300).model.description
        assert found == opened(tmp_path / kind).model.description
    assert sum("building an environment" in line for line in said) == 1
