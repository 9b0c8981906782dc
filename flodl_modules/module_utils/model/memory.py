"""An upper estimate of a stage's peak memory. The runtime keeps to the sizes named here."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple, Sequence

from . import vulkan
from .architecture import Architecture, LlamaArchitecture
from .description import Description
from .experts import QWEN
from .precision import GROUP, Precision
from .sizes import Size
from .tensors import layer_prefix, layer_shapes, precision_of

CACHE_BLOCK = 32  # positions in one block of the KV cache
FLOOR_CONTEXTS = 2  # whole contexts that the KV cache holds at least
RAM_SHARE = 0.5  # of the RAM that is free beyond that floor, what caches take; other programs need RAM too
VRAM_SHARE = 0.9  # the same for a card's memory
IDLE_SHARE = 0.8  # a card with less of its memory free is some other program's
PREFILL_CHUNK = 256  # positions in one step
GPU_CHUNK = 2048  # the same in the backend for CUDA and ROCm
GPU_ROWS = 64  # that backend's longest step in a CUDA graph, and the rows of logits that it holds at once
TUNED_GPUS = ("cuda", "rocm")  # the devices that it serves
LOAD_BLOCK = 8 << 20  # bytes that reading and packing a checkpoint take at once
WIDENED_ROWS = 256  # rows of a narrow matrix that a product holds in f32 at once
TORCH_BYTES = 400_000_000  # Python, torch and the code that its kernels page in
TRANSFORMERS_BYTES = 250_000_000  # more for the generic family: transformers, and all that it imports
GPU_BUILD_BYTES = 500_000_000  # more host RAM where torch is a GPU build, even if no GPU is used
GPU_HOST_BYTES = 1_200_000_000  # more again once a GPU's driver and libraries are at work
CARD_HOST_BYTES = 400_000_000  # and for each card after the first
TRITON_BYTES = 500_000_000  # and for the compiler of that backend's kernels
GPU_CONTEXT_BYTES = 800_000_000  # on each card: the context, kernels and the libraries' workspaces
GRAPH_BYTES = 400_000_000  # and that backend's CUDA graphs and partial sums
_EXPERT_BYTES = 12_000  # the objects that describe an expert's matrices
_GENERIC_LOGITS = 32 << 20  # for rows of logits, of which a model's own code may make three copies
_SAMPLING_BYTES = 64  # per entry of the vocabulary: one row's order and running sums
_GPU_SAMPLING_BYTES = 48  # the same on a card, for each row


class Footprint(NamedTuple):
    ram: int
    cards: tuple[int, ...] = ()  # the bytes on each GPU

    @property
    def vram(self) -> int:
        return sum(self.cards)


def blocks_for(positions: int) -> int:
    """The blocks of the KV cache that hold this many positions."""
    return -(-positions // CACHE_BLOCK)


def pool_sizes(context: int, max_requests: int) -> range:
    """The numbers of blocks that a KV cache may have. The first, its floor, is what a plan guarantees."""
    return range(
        min(max_requests, FLOOR_CONTEXTS) * blocks_for(context), max_requests * blocks_for(context) + 1
    )


def sampled_rows(arch: Architecture) -> int:
    """The rows of logits that a stage computes at once.

    With their copy they fit in what is idle by then: the block for loading, and a quarter of the activations.
    """
    if isinstance(arch, Description):
        return max(1, min(arch.chunk, _GENERIC_LOGITS // (16 * arch.vocab)))
    idle = LOAD_BLOCK + sum(_activation_bytes(arch)) // 4
    return max(1, min(PREFILL_CHUNK, idle // (8 * arch.vocab)))


def weight_bytes(arch: Architecture, start: int, stop: int, precision: Precision) -> int:
    """The weights of layers start:stop, with the embedding and the head if they go with these layers."""
    if isinstance(arch, Description):
        return arch.weight_bytes(start, stop, precision)
    *layers, embedding, head = _unit_bytes(arch, precision)
    first, last = start == 0, stop == arch.layers
    tables = (first or last) * embedding if arch.tied else first * embedding + last * head
    return sum(layers[start:stop]) + tables + last * arch.hidden * 4


def cache_numbers(arch: Architecture, start: int, stop: int) -> int:
    """The keys and values that layers start:stop keep in the KV cache for each position."""
    if isinstance(arch, Description):
        return arch.cache_width(start, stop)
    return (stop - start) * 2 * arch.kv_heads * arch.head_dim


def read_bytes(arch: Architecture, precision: Precision) -> tuple[int, int]:
    """The weights that one token reads: in a layer, and in the head."""
    if isinstance(arch, Description):
        head = 0 if arch.embedding else precision.tables.tensor_bytes((arch.vocab, arch.width))
        layers = sum(arch.unit_bytes(precision)[f"layer-{index}"] for index in range(arch.layers))
        return max(1, round(arch.read_share * layers / arch.layers)), head
    three = replace(as_read(arch), layers=3)
    layer, last = (weight_bytes(three, start, start + 1, precision) for start in (1, 2))
    return layer, last - layer


def as_read(arch: LlamaArchitecture) -> LlamaArchitecture:
    """The model with only as many experts as a token uses. Its weights are what a token reads."""
    experts = arch.experts
    if not experts:
        return arch

    def read(size: Size) -> Size:
        is_expert = ".experts." in size.name or len(size.shape) == 3
        return size._replace(copies=size.copies * experts.per_token / experts.count) if is_expert else size

    sizes = tuple(tuple(map(read, unit)) for unit in arch.sizes)
    return replace(arch, experts=replace(experts, count=experts.per_token), sizes=sizes)


def stage_footprint(
    arch: Architecture,
    start: int,
    stop: int,
    *,
    precision: Precision,
    context: int,
    max_requests: int,
    blocks: int | None = None,
    kv_cache: str = "device",
    device: str = "cuda",
    gpu_layers: int | Sequence[int] = 0,
    gpu_build: bool = False,
    kv_bytes_per_layer_token: int | None = None,
    draft: Architecture | None = None,
) -> Footprint:
    """The bytes that a stage with layers start:stop stays under, with `blocks` of KV cache or the floor.

    Its first `gpu_layers` are on a GPU of the kind `device`. For several cards, it has each one's count.
    `gpu_build` says that the host's torch is built for a GPU. `gpu_layers` imply it, except on Vulkan.
    `kv_bytes_per_layer_token` can only raise the cache's size, or the result would be no bound.
    A `draft` model goes where the head does.
    """
    positions = CACHE_BLOCK * (blocks or pool_sizes(context, max_requests)[0])
    whole = min(max_requests, FLOOR_CONTEXTS)
    counts = [gpu_layers] if isinstance(gpu_layers, int) else gpu_layers
    cuts = [min(stop, cut) for cut in itertools.accumulate([start, *counts])]
    border, tuned, is_vulkan = cuts[-1], device in TUNED_GPUS, device == "vulkan"
    if is_vulkan and kv_cache == "device" and not vulkan.runs_layers(arch):
        kv_cache = "host"

    def per_token(begin: int, end: int) -> int:
        given = (kv_bytes_per_layer_token or 0) * (end - begin)
        return max(given, cache_numbers(arch, begin, end) * precision.cache_width)

    def part(begin: int, end: int, on_gpu: bool) -> int:
        if begin == end:
            return 0
        keeps = kv_cache == "device" if on_gpu else kv_cache != "none"  # else one layer's cache is lent
        cache = per_token(begin, end) * positions if keeps else per_token(0, 1) * _padded(context)
        if isinstance(arch, Description):
            cache += arch.state_bytes(begin, end, positions, max_requests)
        work = _work_bytes(arch, precision, context, whole, end == arch.layers, on_gpu and tuned)
        work += vulkan.gathered_bytes(arch, context) if on_gpu and is_vulkan else 0
        if draft and end == arch.layers:
            work += draft_bytes(draft, precision, context, on_gpu and tuned)
        return on_gpu * GPU_CONTEXT_BYTES + weight_bytes(arch, begin, end, precision) + cache + work

    ram = TORCH_BYTES + LOAD_BLOCK + part(border, stop, False)
    if isinstance(arch, Description) or (stop == arch.layers and isinstance(draft, Description)):
        ram += TRANSFORMERS_BYTES
    if isinstance(arch, Description) and border > start:  # tensors are converted in RAM
        ram += arch.loading
    ram += (max_requests - whole) * blocks_for(context) * 4  # the further requests' block tables
    ram += (kv_cache == "none") * (positions + context) * arch.hidden * 4  # the inputs, and a working copy
    if border == start:
        return Footprint(ram + gpu_build * GPU_BUILD_BYTES)
    if is_vulkan:  # each tensor passes through RAM, and torch runs some steps there
        ram += gpu_build * GPU_BUILD_BYTES + vulkan.DRIVER_BYTES
        ram += _work_bytes(arch, precision, context, whole, True, False)
        if isinstance(arch, Description):
            ram += max(arch.unit_bytes(precision).values())
            ram += arch.state_bytes(start, border, positions, max_requests)
        else:
            ram += max(_unit_bytes(arch, precision))
    else:
        ram += GPU_BUILD_BYTES + GPU_HOST_BYTES + (len(counts) - 1) * CARD_HOST_BYTES + tuned * TRITON_BYTES
    ram += (kv_cache == "host") * positions * per_token(start, border)
    ram += (border == arch.layers) * arch.vocab * (4 * sampled_rows(arch) + _SAMPLING_BYTES)
    return Footprint(ram, tuple(part(begin, end, True) for begin, end in zip(cuts, cuts[1:])))


def draft_bytes(arch: Architecture, precision: Precision, context: int, tuned: bool) -> int:
    """A whole draft model, with a cache of one context and the room for its steps."""
    cache = cache_numbers(arch, 0, arch.layers) * _padded(context) * precision.cache_width
    work = _work_bytes(arch, precision, context, 1, True, tuned)
    return weight_bytes(arch, 0, arch.layers, precision) + cache + work


def divide_layers(
    arch: Architecture, start: int, stop: int, capacities: Sequence[int], precision: Precision, context: int
) -> tuple[int, ...]:
    """How many of layers start:stop go on each card, in order. `capacities` has the bytes that each can give.

    The card with the least memory for each of its layers gets as much as it can, and so the cache does.
    """
    if len(capacities) == 1 or start == stop:
        return (stop - start,) * len(capacities)
    if isinstance(arch, Description):
        return _divide_at_cuts(arch, start, stop, capacities, precision, context)
    table, has_head = max(_unit_bytes(arch, precision)[-2:]), stop == arch.layers
    work = [_work_bytes(arch, precision, context, FLOOR_CONTEXTS, head, True) for head in (False, has_head)]

    def between(first: int, last: int) -> tuple[float, tuple[int, ...]]:
        """The best division that starts and ends on these cards, which so get the embedding and the head."""
        left = {
            card: capacities[card] - GPU_CONTEXT_BYTES - work[card == last] for card in range(first, last + 1)
        }
        left[first] -= (start == 0) * table
        left[last] -= (has_head and not (arch.tied and start == 0 and first == last)) * table
        total = sum(max(1, size) for size in left.values())
        counts = {  # no more than each card's due; the rest go one by one
            card: max(int(card in (first, last)), max(0, size) * (stop - start - 2) // total)
            for card, size in left.items()
        }
        for _ in range(stop - start - sum(counts.values())):
            counts[max(left, key=lambda card: left[card] / (counts[card] + 1))] += 1
        least = min(left[card] / count for card, count in counts.items() if count)
        return least, tuple(counts.get(card, 0) for card in range(len(capacities)))

    ends = itertools.combinations_with_replacement(range(len(capacities)), 2)
    return max(between(first, last) for first, last in ends if first == last or stop - start > 1)[1]


def _divide_at_cuts(
    arch: Description, start: int, stop: int, capacities: Sequence[int], precision: Precision, context: int
) -> tuple[int, ...]:
    """The division with the least share of any card's memory, to within a hundredth."""
    fixed = GPU_CONTEXT_BYTES + _work_bytes(arch, precision, context, FLOOR_CONTEXTS, True, False)
    positions, cuts = FLOOR_CONTEXTS * _padded(context), [cut for cut in arch.cuts if start < cut <= stop]

    @functools.lru_cache(maxsize=None)
    def need(begin: int, end: int) -> int:
        cache = arch.cache_width(begin, end) * positions * precision.cache_width
        return arch.weight_bytes(begin, end, precision) + cache

    def filled(share: float) -> list[int]:
        ends = [start]
        for capacity in capacities:
            begin, most = ends[-1], share * max(1, capacity - fixed)
            fitting = itertools.takewhile(lambda cut: cut <= begin or need(begin, cut) <= most, cuts)  # noqa: B023
            ends.append(max([begin, *fitting]))
        return ends

    low, high = 1e-6, float(need(start, stop))
    while high > 1.01 * low:
        share = (low * high) ** 0.5
        low, high = (low, share) if filled(share)[-1] == stop else (share, high)
    ends = filled(high)
    return tuple(end - begin for begin, end in zip(ends, ends[1:]))


@functools.lru_cache(maxsize=64)
def _unit_bytes(arch: LlamaArchitecture, precision: Precision) -> tuple[int, ...]:
    """Each layer, the embedding and the head. Norms and biases may be widened to f32."""
    objects = arch.experts.count * _EXPERT_BYTES if arch.experts else 0
    if arch.sizes:
        each = [sum(one.nbytes(precision_of(one.name, precision)) for one in unit) for unit in arch.sizes]
        layers = itertools.cycle(each[:-2])  # the planner times a layer on a model of three
        return (*(next(layers) + objects for _ in range(arch.layers)), *each[-2:])

    def size(held: Precision, shape: tuple[int, ...]) -> int:
        return held.tensor_bytes(list(map(_padded, shape))) if len(shape) == 2 else 4 * shape[0]

    experts = arch.experts and replace(arch.experts, layout=QWEN)  # as a stage holds them
    shapes = layer_shapes(replace(arch, experts=experts))
    layer = sum(size(precision_of(layer_prefix(0) + name, precision), shapes[name]) for name in shapes)
    return (layer + objects,) * arch.layers + (size(precision.tables, (arch.vocab, arch.hidden)),) * 2


def _padded(count: int) -> int:
    """Rounded up to whole groups, as the kernels do with rows, columns and the context."""
    return -(-count // GROUP) * GROUP


def _work_bytes(
    arch: Architecture, held: Precision, context: int, requests: int, head: bool, tuned: bool
) -> int:
    """What a device needs besides weights and cache. Where the `tuned` backend fails, plain torch runs."""
    if isinstance(arch, Description):
        step = (
            arch.step_bytes(context, FLOOR_CONTEXTS) + (4 * WIDENED_ROWS + 2 * arch.chunk) * arch.widest * 4
        )
        head = head and not arch.embedding
        return max(arch.loading, step + head * (_GENERIC_LOGITS + arch.vocab * _SAMPLING_BYTES))
    plain = _step_bytes(arch, context, held) + head * arch.vocab * (8 * requests + _SAMPLING_BYTES)
    if not tuned or arch.experts:
        return plain
    queries = arch.heads * arch.head_dim
    activations = GPU_CHUNK * (6 * arch.hidden + 4 * queries + 4 * arch.intermediate) * held.cache_width
    is_packed = held.element or held.keeps or arch.storage.quantization
    width = 2 if is_packed else (held.dtype != held.cache) * 4  # of a matrix that a long step widens
    widened = width * arch.hidden * max(2 * arch.intermediate, 3 * queries)
    logits = head * arch.vocab * GPU_ROWS * _GPU_SAMPLING_BYTES
    merging = max(_unit_bytes(arch, held)[:-2])  # a layer is held twice while its projections are merged
    return max(plain, merging, GRAPH_BYTES + activations + widened + logits)


def _activation_bytes(arch: LlamaArchitecture) -> tuple[int, int]:
    """Of a step in f32: what lasts through a layer, and what only its MLP needs."""
    lasting = 8 * arch.hidden + 8 * arch.heads * arch.head_dim
    mlp = 6 * arch.intermediate
    if arch.experts:  # the kernels hold each chosen expert's input and three outputs, with rows to spare
        widest = _padded(max(arch.hidden, arch.intermediate))
        chosen = arch.experts.per_token * (widest + 2 * _padded(arch.intermediate) + _padded(arch.hidden))
        spare = arch.experts.count * (4 + 12 * widest // PREFILL_CHUNK)
        mlp = max(mlp + 4 * arch.hidden, widest + 3 * chosen // 2) + spare
    return PREFILL_CHUNK * lasting * 4, PREFILL_CHUNK * mlp * 4


def _step_bytes(arch: LlamaArchitecture, context: int, held: Precision) -> int:
    """What one step needs while it passes through a layer."""
    lasting, mlp = _activation_bytes(arch)
    masks = PREFILL_CHUNK * context * (2 * (arch.heads // arch.kv_heads) * 4 + 8)
    widened = WIDENED_ROWS * max(arch.hidden, arch.intermediate, arch.heads * arch.head_dim) * 4
    widened *= 4 if held.element or held.keeps or arch.sizes else held.bits < 32  # unpacking has temporaries
    seen = 2 * arch.kv_heads * context * arch.head_dim  # one request's keys and values in a layer
    gathered = seen * held.cache_width  # from its blocks, and dropped before the next product
    return lasting + masks + max(mlp + widened, gathered) + (held.cache_width < 4) * seen * 4
