"""χ² of many samples at each trial peak time, in chunks that fit the cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bayesn_core.inference.batch import MAX_TEMPORARY_ELEMENTS, Batch
from bayesn_core.model.flux import FluxDesign
from bayesn_core.tensor_ops import split_range

MIN_CHUNK_COLUMNS = 64
SPLIT_RATIO = 0.6  # observations that need under this fraction of the nodes are evaluated apart


@dataclass(frozen=True)
class Likelihood:
    """A batch at peaks (B, T), with each row's observations in descending order of node count.

    So a chunk skips its padding, and the bands that need few wavelength nodes are given few.
    """

    design: FluxDesign
    snr: Tensor  # (B, 1, N, 1)
    node_counts: np.ndarray  # (B, N), and zero for padding

    @classmethod
    def from_batch(cls, batch: Batch, shift: Tensor) -> Likelihood:
        node_counts = batch.flux_model.order.gather(1, batch.flux_model.slot) * batch.is_real
        node_counts, columns = node_counts.sort(dim=1, descending=True, stable=True)
        batch = batch.gather_observations(columns, node_counts > 0)
        return cls(
            batch.build_design(shift), batch.snr[:, None, :, None], node_counts.cpu().numpy()
        )

    def split_rows(self, block_size: int) -> list[slice]:
        """Chunks of rows, for `block_size` samples at each peak."""
        _, shift_count, _, _ = self.design.weights.shape
        feature_count = self.design.knot_slopes.shape[-1]
        term_count = max(int(self.node_counts.max(0).sum()), 2 * feature_count)
        row_size = shift_count * term_count * max(block_size, feature_count)
        return split_range(len(self.snr), MAX_TEMPORARY_ELEMENTS[self.snr.device.type] // row_size)

    def compute_chi2(self, features: Tensor, rows: slice = slice(None)) -> Tensor:
        """χ² (rows, T, S) for the `features` (rows, T, F, S) of these `rows`."""
        design, total = self.design, torch.zeros_like(features[:, :, 0])
        max_terms = MAX_TEMPORARY_ELEMENTS[total.device.type] // total.numel()
        for columns, order in _split_columns(self.node_counts[rows].max(0), max_terms):
            chunk = FluxDesign(
                design.weights[rows, :, columns, :order],
                design.basis[rows, :, columns],
                design.slot[rows, columns],
                design.knot_slopes[rows, :, :order],
            )
            total += chunk.compute_flux(features).sub_(self.snr[rows, :, columns]).square_().sum(2)
        return total


def _split_columns(node_counts: np.ndarray, max_terms: int) -> Iterator[tuple[slice, int]]:
    """Ranges of the descending `node_counts` (N,) that are alike, and the largest of each."""
    start, end = 0, np.count_nonzero(node_counts)
    while start < end:
        order = int(node_counts[start])
        stop = int(np.count_nonzero(node_counts >= SPLIT_RATIO * order))
        stop = min(stop, start + max(max_terms // order, MIN_CHUNK_COLUMNS))
        yield slice(start, stop), order
        start = stop
