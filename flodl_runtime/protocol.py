"""What a controller and its stages say to each other: JSON objects on a WebSocket, each with a `type`."""

from __future__ import annotations

import base64
import itertools
import json
import operator
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

VERSION = 3
MAX_MESSAGE = 64 << 10  # from any peer but a controller that has proved the token: steps have no limit
MAX_SAMPLED = MAX_MESSAGE // 16  # tokens in a step's result
MAX_TOP = 20  # likeliest tokens that come with a logprob
MAX_SCORES = 64  # in one message, which has room for so many with MAX_TOP tokens each
VECTOR_BYTES = MAX_MESSAGE // 2  # of a step's vectors in one message, where they are in base64
KEPT_MASKS = 64  # that a last stage remembers
SAMPLED = -1  # among a step's tokens: the one that the run's slot sampled last. Only for a lone stage.
MAX_GPU_FAULTS = 32  # in one message
HELLO_TIMEOUT = 5.0
SILENCE_LIMIT = 5.0
LOADING_SILENCE_LIMIT = 60.0  # importing torch from a slow disk stops every Python thread
LINK_TIMEOUT = 10.0

Message = dict[str, Any]
Range = tuple[int, int]  # of layers: the first, and the one after the last
Score = tuple[float, list[int], list[float]]  # a token's logprob, the likeliest tokens, and theirs


@dataclass(frozen=True)
class Sampling:
    """How to choose a token. `draw` is the random number itself, in [0, 1), so a stage keeps no generator."""

    temperature: float
    top_p: float
    top_k: int
    draw: float
    min_p: float = 0.0


@dataclass(frozen=True)
class Penalties:
    """What changes a request's logits. The last stage keeps it for the slot, and follows the answer."""

    biased: list[int]
    biases: list[float]
    repetition: float
    frequency: float
    presence: float
    start: int  # the position of the answer's first token
    prompt: list[int]  # its distinct tokens, if `repetition` counts them
    answer: list[int]  # so far
    stop_tokens: list[int]  # none is chosen until the answer has `min_tokens`
    min_tokens: int


@dataclass(frozen=True)
class Extras:
    """What the last stage does for a run besides sampling.

    It sends `scores` messages before its `done`: first for all runs' `targets`, then for the sampled tokens.
    """

    targets: list[int]  # the tokens that follow the run's first positions, to be scored
    top: int | None  # how many of the likeliest tokens a score has; with None, sampled tokens get no score
    masked: bool  # a `masks` message follows the step, with an entry for each sampling of such runs
    penalized: bool
    penalties: Penalties | None  # with the first run of a slot that samples

    @classmethod
    def from_json(cls, data: Message) -> Extras:
        return cls(**{**data, "penalties": data["penalties"] and Penalties(**data["penalties"])})


class MaskTable:
    """The latest masks that a last stage was sent. Most recur, and then travel as their place here."""

    def __init__(self) -> None:
        self._places: dict[bytes, int] = {}  # the sender's half, oldest first
        self._masks: dict[int, bytes] = {}  # the receiver's

    def pack(self, mask: bytes | None) -> list[Any] | None:
        if mask is None:
            return None
        places = self._places
        if (place := places.pop(mask, None)) is not None:
            places[mask] = place
            return [place]
        place = places[mask] = len(places) if len(places) < KEPT_MASKS else places.pop(next(iter(places)))
        return [place, base64.b64encode(zlib.compress(mask, 1)).decode()]

    def unpack(self, entry: list[Any] | None) -> bytes | None:
        if entry is None:
            return None
        if entry[1:]:
            self._masks[entry[0]] = zlib.decompress(base64.b64decode(entry[1]))
        return self._masks[entry[0]]


@dataclass(frozen=True)
class Run:
    """Positions `position` to `position + count` of the request in `slot`.

    A stage keeps a block table for each slot: the blocks of the KV cache that hold its positions, in order.
    A run carries only the entries that are new: `blocks` replaces those from index `first_block` on.
    """

    slot: int
    position: int
    count: int
    sampling: list[Sampling]  # for the last stage: one for each of the last positions that needs a token
    first_block: int
    blocks: list[int]
    extras: Extras | None = None  # for the last stage


@dataclass(frozen=True)
class DraftOrder:
    """Asks the last stage's draft model for guesses at what follows the tokens that a step of one run gives.

    `tokens` are the request's from `position` on, and then the draft that the step verifies. `sampling` goes
    from the position after the step's first new token. With a `count` of 0 the model only reads the tokens.
    """

    position: int
    tokens: list[int]
    count: int
    sampling: list[Sampling]

    @classmethod
    def from_json(cls, data: Message) -> DraftOrder:
        return cls(**{**data, "sampling": [Sampling(**how) for how in data["sampling"]]})


@dataclass(frozen=True)
class Guesses:
    """A draft model's answer. It has `read` so many of the request's tokens, and `tokens` follow those."""

    tokens: list[int]
    read: int
    seconds: float


@dataclass(frozen=True)
class Step:
    """A batch of runs, each in a slot of its own. No run writes to a block that another one reads."""

    id: int
    runs: list[Run]
    tokens: list[int] | None  # of all runs in order, for the first stage, and the last if it has penalties
    copies: list[list[int]]  # a source block and a target, each copied in order before the runs
    order: DraftOrder | None = None  # for the last stage
    # For an embedding model's last stage: how many of each run's first positions its vector leaves out.
    unpooled: list[int] | None = None

    @property
    def count(self) -> int:
        return sum(run.count for run in self.runs)

    def to_json(self, *, first: bool, last: bool) -> Message:
        """What one stage needs of it. Runs are arrays, as a step passes for every token."""
        runs = [
            (
                run.slot,
                run.position,
                run.count,
                [(it.temperature, it.top_p, it.top_k, it.draw, it.min_p) for it in run.sampling]
                if last
                else (),
                run.first_block,
                run.blocks,
                run.extras if last else None,
            )
            for run in self.runs
        ]
        reads = first or (last and any(run.extras and run.extras.penalized for run in self.runs))
        step = {"id": self.id, "runs": runs, "tokens": self.tokens if reads else None, "copies": self.copies}
        if last and self.unpooled:
            return {**step, "unpooled": self.unpooled}
        return {**step, "order": self.order} if last and self.order else step

    @classmethod
    def from_json(cls, data: Message) -> Step:
        runs = [
            Run(
                slot,
                position,
                count,
                [Sampling(*how) for how in sampling],
                first_block,
                blocks,
                extras and Extras.from_json(extras),
            )
            for slot, position, count, sampling, first_block, blocks, extras in data["runs"]
        ]
        order = DraftOrder.from_json(data["order"]) if "order" in data else None
        return cls(data["id"], runs, data["tokens"], data["copies"], order, data.get("unpooled"))


@dataclass(frozen=True)
class Offer:
    """A node's memory and weights, from which the controller judges which layers it could take."""

    holds: Range | None  # loaded, or being loaded
    units: frozenset[str]  # the parts of the model that it can read
    fetches: bool  # whether it can take the others from the controller
    max_ram: int | None
    reserve: int
    kv_cache: str
    gpu_layers: int | None  # the most that it puts on a GPU; None is all
    gpu_build: bool = False  # such a torch takes more RAM, even on a CPU

    def to_json(self) -> Message:
        return {**vars(self), "units": sorted(self.units)}

    @classmethod
    def from_json(cls, data: Message) -> Offer:
        holds = data["holds"] and tuple(data["holds"])
        return cls(**{**data, "holds": holds, "units": frozenset(data["units"])})


@dataclass(frozen=True)
class Vitals:
    """A node's answer to each ping. Sizes are bytes."""

    used: int | None = None
    peak: int | None = None
    available: int | None = None  # on its host
    gpu_capacities: Sequence[int] = ()  # what it holds or could take of each of its cards
    read: int = 0  # grows while it loads
    awaits: list[int] | None = None  # the epoch and step whose hidden states it is waiting for
    gpu_faults: list[Message] | None = None  # the findings of its agent's last look at its GPU


_ENCODER = json.JSONEncoder(default=vars, separators=(",", ":"), check_circular=False)


def encode(kind: str, **fields: Any) -> str:
    return _ENCODER.encode({"type": kind, **fields})


def decode(data: str | bytes) -> Message:
    """Raises ValueError for anything but a message."""
    try:
        message = json.loads(data)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise ValueError("not a message")
    return message


def printable(value: object, limit: int = 100) -> str:
    """A peer's text, made fit for one line of a log."""
    text = str(value)
    return "".join(char if char.isprintable() else "?" for char in text[:limit]) + "..." * (len(text) > limit)


def common_start(ours: Sequence[int], theirs: Sequence[int | None]) -> int:
    """How many tokens two texts begin with alike."""
    if ours == theirs:
        return len(ours)
    return sum(itertools.takewhile(bool, map(operator.eq, ours, theirs)))
