"""What a unit of a quantised or adapted checkpoint takes in memory, which its config alone does not tell."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, Mapping, NamedTuple, Sequence, Tuple

from .logical import Logical, is_kept
from .precision import GROUP, Precision, as_matrix


class Size(NamedTuple):
    """Tensors of a unit that are alike, as its experts are. Their names have 0 for each number."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bits: int  # of a quantised one's codes, else 0
    kept_bytes: int
    copies: float = 1

    def nbytes(self, held: Precision) -> int:
        """Its most bytes. Kernels round rows and columns up to groups, and widen vectors to f32."""
        kept = is_kept(self.bits, held)
        matrix = as_matrix(self.shape)
        if matrix is None:
            plain = max(held.tensor_bytes(self.shape), 4 * self.shape[0] if self.shape else 4)
        elif kept and self.bits:
            plain = 0
        else:
            *stack, rows, columns = self.shape
            padded = (*stack, -(-rows // GROUP) * GROUP, -(-columns // GROUP) * GROUP)
            plain = held.for_type(self.dtype, self.shape).tensor_bytes(padded)
        return round(self.copies * (plain + kept * self.kept_bytes))


UnitSizes = Tuple[Size, ...]


def sizes_of(tensors: Mapping[str, Logical]) -> UnitSizes:
    counts = Counter(
        Size(re.sub(r"\.\d+\.", ".0.", name), one.dtype, one.shape, one.bits, one.kept_bytes)
        for name, one in tensors.items()
    )
    return tuple(sorted(size._replace(copies=count) for size, count in counts.items()))


def sizes_to_json(units: Sequence[UnitSizes]) -> dict[str, Any]:
    """Each distinct unit is written once."""
    kinds = list(dict.fromkeys(units))
    rows = [[[name, dtype, list(shape), *rest] for name, dtype, shape, *rest in kind] for kind in kinds]
    return {"kinds": rows, "units": list(map(kinds.index, units))}


def sizes_from_json(record: Mapping[str, Any]) -> tuple[UnitSizes, ...]:
    kinds = [tuple(Size(row[0], row[1], tuple(row[2]), *row[3:]) for row in kind) for kind in record["kinds"]]
    return tuple(kinds[index] for index in record["units"])
