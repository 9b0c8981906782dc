"""Lets a model's own code multiply by a weight that is no tensor, such as a packed one.

An `Operand` stands where the model has its parameter. torch hands it each call in which it takes part.
"""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

_PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm)


class Matrix(abc.ABC):
    """The numbers of a parameter: one matrix, or one for each expert. `shape` is the model's."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        self.shape, self.device = shape, device

    @abc.abstractmethod
    def product(self, x: Tensor, expert: int | None, by_columns: bool) -> Tensor:
        """The rows of x times the matrix if `by_columns`, else times its transpose."""

    @abc.abstractmethod
    def rows(self, numbers: Tensor) -> Tensor:
        """These rows of an embedding."""

    @abc.abstractmethod
    def dense(self) -> Tensor:
        """The whole parameter in f32, for any other use."""


class Absent(Matrix):
    """Zeros, for the parts of the model's forward pass whose result this stage drops."""

    def product(self, x: Tensor, expert: int | None, by_columns: bool) -> Tensor:
        return x.new_zeros(len(x), self.shape[-1 if by_columns else -2])

    def rows(self, numbers: Tensor) -> Tensor:
        return torch.zeros(len(numbers), self.shape[-1], device=self.device)

    def dense(self) -> Tensor:
        return torch.zeros((), device=self.device).expand(self.shape)


class Operand:
    """A matrix as the model sees it: whole or one expert's, and perhaps transposed."""

    dtype = torch.float32

    def __init__(self, matrix: Matrix, expert: int | None = None, transposed: bool = False) -> None:
        self._matrix, self._expert, self._transposed = matrix, expert, transposed
        *experts, rows, columns = matrix.shape if expert is None else matrix.shape[1:]
        self.shape = torch.Size((*experts, columns, rows) if transposed else (*experts, rows, columns))
        self.device, self.ndim = matrix.device, len(self.shape)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first, second, third = (*args, None, None, None)[:3]
        if isinstance(second, Operand) and isinstance(first, Tensor):
            if function is functional.linear and second.ndim == 2:
                return _plus(second._times(first, by_columns=False), kwargs.get("bias", third))
            if function is functional.embedding and second.ndim == 2 and not second._transposed:
                return second._matrix.rows(first.flatten()).unflatten(0, first.shape)
            if function in _PRODUCTS and second.ndim == 2:
                return second._times(first, by_columns=True)
            if function in _PRODUCTS and first.ndim == second.ndim == 3 and len(first) == len(second):
                return second._each_times(first)
        if function is torch.addmm and isinstance(third, Operand) and second is not None and not kwargs:
            return _plus(third._times(second, by_columns=True), first)
        args, kwargs = pytree.tree_map_only(Operand, Operand._dense, (args, kwargs))
        return function(*args, **kwargs)

    def _times(self, x: Tensor, *, by_columns: bool) -> Tensor:
        shape = *x.shape[:-1], self.shape[-1 if by_columns else -2]
        if not x.numel():
            return x.new_zeros(shape)
        rows = x.reshape(-1, x.shape[-1])
        return self._matrix.product(rows, self._expert, by_columns != self._transposed).view(shape)

    def _each_times(self, x: Tensor) -> Tensor:
        """x is [expert, position, input], with zeros where a position does not use an expert."""
        result, used = x.new_zeros(*x.shape[:2], self.shape[-1]), x.any(-1)
        for expert in used.any(-1).nonzero().flatten().tolist():
            result[expert, used[expert]] = self[expert]._times(x[expert, used[expert]], by_columns=True)
        return result

    def _dense(self) -> Tensor:
        whole = self._matrix.dense()
        whole = whole if self._expert is None else whole[self._expert]
        return whole.mT if self._transposed else whole

    def __getitem__(self, index: Any) -> Any:
        is_number = isinstance(index, int) or (isinstance(index, Tensor) and not index.ndim)
        if self.ndim == 3 and is_number:
            return Operand(self._matrix, int(index), self._transposed)
        return self._dense()[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name == "mT" or (name == "T" and self.ndim == 2):
            return Operand(self._matrix, self._expert, not self._transposed)
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dense(), name)

    def transpose(self, one: int, other: int) -> Any:
        is_last_two = {one % self.ndim, other % self.ndim} == {self.ndim - 2, self.ndim - 1}
        return self.mT if is_last_two else self._dense().transpose(one, other)

    def t(self) -> Any:
        return self.T

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def _unchanged(self, *args: Any, **kwargs: Any) -> Operand:
        """A product is in the type of its input, and the model runs on one device."""
        return self

    to = type = type_as = float = contiguous = detach = _unchanged


def _plus(product: Tensor, bias: Tensor | Operand | None) -> Tensor:
    return product if bias is None else product + bias  # type: ignore[operator]


def _on_dense(method: str) -> Callable[..., Any]:
    return lambda self, *others: operator.methodcaller(method, *others)(self._dense())


for _name in ("neg", "matmul", "pow", "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv"):
    setattr(Operand, f"__{_name}__", _on_dense(f"__{_name}__"))
