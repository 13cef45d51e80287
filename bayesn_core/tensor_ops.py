"""Operations on batches of tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Self, cast

import torch
from torch import Tensor


class TensorBatch:
    """A frozen dataclass whose tensors all have one row per supernova, and are indexed together."""

    def __getitem__(self, rows: Any) -> Self:
        if isinstance(rows, Tensor) and rows.ndim == 1 and rows.dtype == torch.long:
            return self.map(lambda tensor: tensor.index_select(0, rows.to(tensor.device)))
        return self.map(lambda tensor: tensor[rows])

    def double(self) -> Self:
        return self.map(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply `function` to every tensor, in nested batches and dictionaries too."""

        def map_value(value: Any) -> Any:
            if isinstance(value, Tensor):
                return function(value)
            if isinstance(value, dict):
                return {key: map_value(item) for key, item in value.items()}
            return value.map(function) if isinstance(value, TensorBatch) else value

        return type(self)(**map_value(vars(self)))

    def set_rows(self, rows: Tensor, other: Self) -> None:
        """Overwrite `rows` in place with the rows of `other`."""
        for key, value in vars(self).items():
            value[rows] = getattr(other, key)


def find_rows(mask: Tensor) -> Tensor:
    """The indices at which `mask` (B,) is true."""
    return mask.nonzero()[:, 0]


def compute_masked_median(values: Tensor, mask: Tensor) -> Tensor:
    """The lower median (B, 1) of each row of `values` (B, N) where `mask` is true, or else 0."""
    return values.where(mask, torch.nan).nanmedian(1, keepdim=True)[0].nan_to_num()


def sum_weighted(weights: Tensor, values: Tensor) -> Tensor:
    """Σₖ weights[..., k] values[..., k, :]."""
    if values.requires_grad or weights.requires_grad:
        return (weights[..., None] * values).sum(-2)
    rows = torch.arange(weights.numel(), dtype=torch.int32, device=weights.device)
    return sum_table_rows(values.reshape(-1, values.shape[-1]), rows, weights)


def sum_table_rows(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Σₖ weights[..., k] table[rows[..., k]], with `rows` flattened.

    With few terms, `embedding_bag` does this in one pass, three to six times faster on a CPU than
    a matrix product or a multiply and sum. It has no second derivative.
    """
    if table.requires_grad or weights.requires_grad:
        return sum_weighted(weights, table.index_select(0, rows).view(*weights.shape, -1))
    starts = torch.arange(0, rows.shape[0], weights.shape[-1], dtype=rows.dtype, device=rows.device)
    total = torch.embedding_bag(table, rows, starts, per_sample_weights=weights.reshape(-1))[0]
    return total.view(*weights.shape[:-1], -1)


def cache_tensors[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Cache a function of hashable arguments, whose tensors autograd can use in any later call."""
    return cast(Callable[P, R], lru_cache(512)(torch.inference_mode(False)(function)))


def get_constant(values: tuple, like: Tensor) -> Tensor:
    """`values` with the dtype and device of `like`, converted only once. Do not modify it."""
    return _convert_constant(values, like.dtype, like.device)


@cache_tensors
def _convert_constant(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def split_range(total: int, size: int) -> list[slice]:
    """Split range(total) into nearly equal slices of at most `size`, and at least one item."""
    count = -(-total // max(size, 1))
    return [slice(total * i // count, total * (i + 1) // count) for i in range(count)]
