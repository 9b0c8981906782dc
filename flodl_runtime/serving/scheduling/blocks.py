"""The controller's account of the stages' KV cache: who uses each block, and which tokens it holds.

Stages run steps in order. So a block counts as written once its step is sent, and a block that is given back
may be used by the very next step.
"""

from __future__ import annotations

import bisect
import collections
import operator
import weakref
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from flodl_modules.module_utils.model.memory import CACHE_BLOCK, blocks_for

from ...protocol import common_start

_TOKENS = operator.attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Block:
    """A block, and a node of the prefix cache while it has a parent. Only a full one has children."""

    number: int
    users: int = 0
    parent: Block | None = None
    tokens: array[int] = field(default_factory=lambda: array("i"))  # that others may take from it
    children: list[Block] = field(default_factory=list)  # sorted by their tokens


class _Root(Block):
    """Holds no tokens, and lasts only while a request or a cached block of its scope refers to it."""


@dataclass(eq=False, slots=True)
class BlockTable:
    """A request's blocks, in order."""

    blocks: list[Block]
    root: Block  # of its scope's part of the prefix cache
    private: bool  # it adds nothing to the prefix cache
    published: int  # positions that the prefix cache knows of
    sent: int = 0  # leading entries that the stages have

    def unsent(self, positions: int) -> tuple[int, list[int]]:
        """The entries that stages lack for so many positions, with the first's index. They count as sent."""
        first, stop = self.sent, blocks_for(positions)
        if first >= stop:
            return first, []
        self.sent = stop
        return first, [block.number for block in self.blocks[first:stop]]


class Prefix(NamedTuple):
    """The start of some tokens in the cache: whole blocks, and then the start of one more."""

    root: Block
    whole: list[Block]
    partial: Block | None
    length: int


class BlockPool:
    """Allocates blocks. Those that no request uses stay as a prefix cache, until their room is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._touched = 0  # blocks from this number on have never been used, so a CPU has no pages for them
        self._empty: list[Block] = []
        # Longest unused first. A child always comes before its parent, so the first has no children.
        self._idle: collections.OrderedDict[Block, None] = collections.OrderedDict()
        self._roots = weakref.WeakValueDictionary[str, _Root]()  # by scope: clients can make any number

    @property
    def cached(self) -> int:
        """Blocks that only the prefix cache holds."""
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - self._touched + len(self._empty) + len(self._idle)

    def find(self, tokens: array[int], scope: str) -> Prefix:
        """The longest start of these tokens that the cache holds for a scope, which shares with no other."""
        root = self._roots.setdefault(scope, _Root(-1))
        whole: list[Block] = []
        while True:
            at = len(whole) * CACHE_BLOCK
            block, count = _closest(whole[-1] if whole else root, tokens[at : at + CACHE_BLOCK])
            if block is None or count < CACHE_BLOCK:
                return Prefix(root, whole, block, at + count)
            whole.append(block)

    def need(self, prefix: Prefix, positions: int) -> int:
        """How many of the available blocks `open` would take."""
        return blocks_for(positions) - sum(block.users > 0 for block in prefix.whole)

    def open(self, prefix: Prefix, positions: int, copies: list[list[int]], *, private: bool) -> BlockTable:
        """A table for so many positions, which starts with the prefix once stages have made the `copies`."""
        blocks = list(map(self._use, prefix.whole))
        table = BlockTable(blocks, prefix.root, private, len(blocks) * CACHE_BLOCK)
        if source := prefix.partial:
            continues = not source.users and len(source.tokens) == prefix.length % CACHE_BLOCK
            target = self._use(source if continues else self._vacant())
            table.blocks.append(target)
            if target is not source:
                copies.append([source.number, target.number])
        self.grow(table, positions)
        return table

    def grow(self, table: BlockTable, positions: int) -> int:
        """Add blocks for so many positions, as far as there are any. Returns how many of them have room."""
        while len(table.blocks) * CACHE_BLOCK < positions:
            if not self.available:
                return len(table.blocks) * CACHE_BLOCK
            table.blocks.append(self._use(self._vacant()))
        return positions

    def publish(self, table: BlockTable, tokens: array[int], count: int) -> None:
        """Let others find the first `count` tokens, which steps that are already sent write to the table."""
        while table.published < count and not table.private:
            index = table.published // CACHE_BLOCK
            block, parent = table.blocks[index], table.blocks[index - 1] if index else table.root
            if index and not parent.parent:  # it was forgotten
                table.private = True
                return
            table.published = min(count, (index + 1) * CACHE_BLOCK)
            held = tokens[index * CACHE_BLOCK : table.published]
            _unlink(block)
            twin, same = _closest(parent, held)
            if twin and same == CACHE_BLOCK:  # with two alike, a search could take the wrong branch
                table.blocks[index], table.sent = self._use(twin), min(table.sent, index)
                self._leave(block)
            else:
                _link(block, parent, held)

    def close(self, table: BlockTable) -> None:
        while table.blocks:
            self._leave(table.blocks.pop())

    def forget(self, table: BlockTable) -> None:
        """Take a table's blocks out of the prefix cache, with all that follows any of them."""
        table.private, unvisited = True, table.blocks[:1]
        while unvisited:
            block = unvisited.pop()
            unvisited += block.children
            _unlink(block)
            if not block.users:
                del self._idle[block]
                self._empty.append(block)

    def _vacant(self) -> Block:
        if self._empty:
            return self._empty.pop()
        if self._touched < self.size:
            self._touched += 1
            return Block(self._touched - 1)
        block, _ = self._idle.popitem(last=False)
        _unlink(block)
        return block

    def _use(self, block: Block) -> Block:
        self._idle.pop(block, None)
        block.users += 1
        return block

    def _leave(self, block: Block) -> None:
        block.users -= 1
        if block.users:
            return
        if (parent := block.parent) and len(block.tokens) < CACHE_BLOCK:
            _unlink(block)
            if _closest(parent, block.tokens)[1] < len(block.tokens):  # or another block holds all it does
                _link(block, parent, block.tokens)
        if block.parent:
            self._idle[block] = None
        else:
            self._empty.append(block)


def _link(block: Block, parent: Block, tokens: array[int]) -> None:
    block.parent, block.tokens = parent, tokens
    bisect.insort(parent.children, block, key=_TOKENS)


def _unlink(block: Block) -> None:
    if block.parent:
        siblings = block.parent.children
        del siblings[siblings.index(block, bisect.bisect_left(siblings, block.tokens, key=_TOKENS))]
        block.parent = None


def _closest(parent: Block, tokens: array[int]) -> tuple[Block | None, int]:
    """The child that shares the longest start with these tokens, and how long that is."""
    at = bisect.bisect_right(parent.children, tokens, key=_TOKENS)
    best, longest = None, 0
    for child in parent.children[max(0, at - 1) : at + 1]:
        if (count := common_start(child.tokens, tokens)) > longest:
            best, longest = child, count
    return best, longest
