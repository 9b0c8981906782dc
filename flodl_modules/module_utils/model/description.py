"""A model of the generic family, as `flodl_runtime.stage.generic.describe` found it to be.

The control node has that program run once, and passes the result on in the model's settings. So the planner,
the controller and the stages agree on the model's units, sizes and cuts.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Mapping, NamedTuple

from .embedding import Embedding
from .logical import Storage, parse_storage
from .precision import F32, Precision
from .sizes import Size

FORMAT = 1
# How a tensor is held, as the name of its `Size`: at the node's precision, at that of tables, or in f32.
MATRIX, TABLE, PLAIN_TENSOR = "matrix", "table", "plain"
_OBJECT_BYTES = 4000  # of the Python objects for one tensor


def precision_for(role: str, precision: Precision) -> Precision:
    return {MATRIX: precision, TABLE: precision.tables}.get(role, F32)


class Names(NamedTuple):
    """Tensors of the checkpoint. In `pattern`, # stands for the unit's number, and * for each of `copies`."""

    pattern: str
    copies: int
    shape: tuple[int, ...]


class Unit(NamedTuple):
    names: tuple[Names, ...]
    sizes: tuple[Size, ...]  # of what a stage makes of them
    loading: int  # the bytes that converting them takes for a moment


class Pages(NamedTuple):
    """Keys and values that lie in the pool of blocks, each as [heads, size] for a position."""

    cache: int  # their index among the layers of transformers' cache
    keys: tuple[int, ...]
    values: tuple[int, ...]
    window: int | None  # how many positions a token sees, itself included

    @property
    def width(self) -> int:
        return math.prod(self.keys) + math.prod(self.values)


class Layer(NamedTuple):
    units: tuple[str, ...]  # all that it needs. The first layer's has the embedding, and the last's the head.
    outputs: int  # the length of the tuple that it returns, or 0 for a bare tensor
    caches: tuple[int, ...]  # the layers of transformers' cache that it writes
    pages: tuple[Pages, ...]  # those of them that are paged
    buffers: int  # the bytes of the tensors that it computes for itself, such as a mask
    growth: int = 0  # the bytes of the others, for each position
    state: int = 0  # and for each request


class Work(NamedTuple):
    """The working memory of one request's pass."""

    fixed: int = 0
    per_position: int = 0  # of its context so far

    def at(self, positions: int) -> int:
        return self.fixed + self.per_position * positions


@dataclass(frozen=True)
class Description:
    family: ClassVar[str] = "generic"

    config: Mapping[str, Any]
    has_towers: bool  # whether its class is the one for images and text, not the causal one
    stack: str  # the name of the model's list of layers
    layer_list: tuple[Layer, ...]
    # Before which layers a stage may end, the head included, and the shape of the hidden states there.
    # It has -1 for the positions.
    cuts: Mapping[int, tuple[int, ...]]
    units: Mapping[str, Unit]
    uses: Mapping[str, str]  # how the model reads each matrix, by its name with # for each number
    outer: tuple[str, ...]  # the parameters that it reads outside its layers
    is_paged: bool  # all state is in blocks, so requests can share a prefix and a draft can be taken back
    vocab: int
    max_positions: int
    chunk: int  # the most positions in a step
    takes_chunks: bool = True  # else its code goes on from its cache only a token at a time
    read_share: float = 1.0  # of the layers' weights, what one token reads
    chunk_work: Work = Work()  # noqa: RUF009 - a tuple
    token_work: Work = Work()  # noqa: RUF009
    # With this it gives vectors, not tokens. It then has no head and no cache, and takes an input whole.
    embedding: Embedding | None = None

    def __hash__(self) -> int:
        return hash((self.stack, self.layers, self.vocab))

    @property
    def layers(self) -> int:
        return len(self.layer_list)

    @functools.cached_property
    def hidden(self) -> int:
        """The numbers that cross a cut for each position: its hidden states, and its token."""
        return 1 + max(-math.prod(shape) for shape in self.cuts.values())

    @property
    def width(self) -> int:
        """Of the hidden states after the last layer."""
        return self.cuts[self.layers][-1]

    @functools.cached_property
    def storage(self) -> Storage:
        return parse_storage(self.config)

    @functools.cached_property
    def tensors(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """Unit name -> tensor name -> shape."""
        return {
            name: {
                pattern.replace("#", name.rpartition("-")[2]).replace("*", str(index)): shape
                for pattern, copies, shape in unit.names
                for index in range(copies)
            }
            for name, unit in self.units.items()
        }

    def stage_units(self, start: int, stop: int) -> list[str]:
        return list(dict.fromkeys(unit for layer in self.layer_list[start:stop] for unit in layer.units))

    def unit_bytes(self, precision: Precision) -> Mapping[str, int]:
        return _unit_bytes(self, precision)

    def weight_bytes(self, start: int, stop: int, precision: Precision) -> int:
        sizes = self.unit_bytes(precision)
        buffers = sum(layer.buffers for layer in self.layer_list[start:stop])
        return buffers + sum(sizes[unit] for unit in self.stage_units(start, stop))

    def cache_width(self, start: int, stop: int) -> int:
        """The numbers that these layers keep in the pool for each position."""
        return sum(pages.width for layer in self.layer_list[start:stop] for pages in layer.pages)

    def state_bytes(self, start: int, stop: int, positions: int, requests: int) -> int:
        """What they keep outside the pool."""
        return sum(one.growth * positions + one.state * requests for one in self.layer_list[start:stop])

    def span_bytes(self, length: int, positions: int) -> int:
        """The working memory for `length` new positions of a request. A recurrent layer may pad them."""
        if self.embedding:
            return length * self.token_work.at(positions)
        token, chunk = self.token_work.at(positions), self.chunk_work.at(positions)
        share = length - 1 if self.is_paged or length == 1 else self.chunk
        return token + chunk * share // self.chunk

    def step_bytes(self, context: int, requests: int) -> int:
        """The working memory for a chunk of a prompt, beside so many requests that decode."""
        if self.embedding:  # a chunk of inputs, or one that is longer
            return self.span_bytes(max(self.chunk, context), context)
        return self.span_bytes(self.chunk, context) + requests * self.span_bytes(1, context)

    @functools.cached_property
    def loading(self) -> int:
        return max(unit.loading for unit in self.units.values())

    @functools.cached_property
    def widest(self) -> int:
        """The most inputs of any matrix."""
        sizes = (size for unit in self.units.values() for size in unit.sizes)
        return max((size.shape[-1] for size in sizes if size.name != PLAIN_TENSOR), default=0)

    def to_json(self) -> dict[str, Any]:
        """Without the config, which the settings have. Units that are alike are written once."""
        kinds = list(dict.fromkeys(self.units.values()))
        return {
            "format": FORMAT,
            **{key: getattr(self, key) for key in _PLAIN_FIELDS},
            "uses": dict(sorted(self.uses.items())),
            "outer": list(self.outer),
            "layers": _lists(self.layer_list),
            "cuts": _lists(sorted(self.cuts.items())),
            "kinds": _lists(kinds),
            "units": [[name, kinds.index(unit)] for name, unit in self.units.items()],
            "work": _lists([self.chunk_work, self.token_work]),
            **({"embedding": self.embedding.to_json()} if self.embedding else {}),
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any], config: Mapping[str, Any]) -> Description:
        """Raises LookupError, TypeError or ValueError for any other record."""
        if record["format"] != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        kinds = [
            Unit(tuple(Names(*one) for one in names), tuple(Size(*one) for one in sizes), loading)
            for names, sizes, loading in _tuples(record["kinds"])
        ]
        layers = (Layer(*one) for one in _tuples(record["layers"]))
        chunk_work, token_work = (Work(*one) for one in record["work"])
        return cls(
            config=config,
            layer_list=tuple(one._replace(pages=tuple(Pages(*at) for at in one.pages)) for one in layers),
            cuts=dict(_tuples(record["cuts"])),
            units={name: kinds[index] for name, index in record["units"]},
            uses=dict(sorted(record["uses"].items())),
            outer=tuple(record["outer"]),
            chunk_work=chunk_work,
            token_work=token_work,
            embedding=Embedding.from_json(record["embedding"]) if "embedding" in record else None,
            **{key: record[key] for key in _PLAIN_FIELDS},
        )


_PLAIN_FIELDS = (
    "has_towers",
    "stack",
    "is_paged",
    "vocab",
    "max_positions",
    "chunk",
    "takes_chunks",
    "read_share",
)


@functools.lru_cache(maxsize=64)
def _unit_bytes(arch: Description, precision: Precision) -> dict[str, int]:
    return {
        name: sum(size.nbytes(precision_for(size.name, precision)) for size in unit.sizes)
        + _OBJECT_BYTES * sum(names.copies for names in unit.names)
        for name, unit in arch.units.items()
    }


def _lists(value: Any) -> Any:
    return list(map(_lists, value)) if isinstance(value, (list, tuple)) else value


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
