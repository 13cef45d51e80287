"""Weighted posterior samples: what every method returns, and the numbers that summarise them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from bayesn_core.constants import PERCENTILES
from bayesn_core.inference.batch import Batch
from bayesn_core.stats.importance import compute_covariance, compute_quantiles, resample_systematic
from bayesn_core.tensor_ops import get_constant

COVARIANCE_NAMES = ("Ds", "theta", "AV")  # the table has a column for each pair of these


@dataclass(frozen=True)
class WeightedSamples:
    """S samples at each of T peak times, for some rows of a batch."""

    rows: Tensor  # (B,): indices in the batch that the method was given
    batch: Batch  # those rows, with only the epochs that were fitted
    u: Tensor  # (B, T, D, S)
    shift: Tensor  # (B, T): rest-frame days after the reference time
    weights: Tensor  # (B, T, S), summing to 1 for each supernova
    checks: dict[str, Tensor]  # (B,) each: khat, ess, and whatever else the method measures
    cell: Tensor | None = None  # (B, T): the span of days that each peak time stands for
    has_nu: bool = True  # without ν in u, the samples can be summarised but not resampled

    def compute_summary(self) -> dict[str, Tensor]:
        """A result's columns, and the batch's diagnostics, each with one row per supernova."""
        batch, weights = self.batch, self.weights.flatten(1)
        layout = batch.layout if self.has_nu else batch.layout.scalar_layout
        scalars = {
            spec.name: spec.compute_value(self.u[:, :, layout.indices[spec.name]])
            for spec in layout.packed_specs
            if spec.size is None
        }
        scalars["t0"] = self.shift[..., None].expand_as(self.weights)
        values = torch.stack(list(scalars.values()), 1).flatten(2)
        mean, covariance = compute_covariance(values, weights)
        index = {name: i for i, name in enumerate(scalars)}

        columns = {name: mean[:, i] for name, i in index.items()}
        columns |= {f"{name}_err": covariance[:, i, i].sqrt() for name, i in index.items()}
        columns["Ds"] = columns["Ds"] + batch.flux_model.Ds_centre
        columns["t0"] = batch.reference_mjd + columns["t0"] * batch.time_dilation
        columns["t0_err"] = columns["t0_err"] * batch.time_dilation
        for first, second in combinations(COVARIANCE_NAMES, 2):
            columns[f"cov_{first}_{second}"] = covariance[:, index[first], index[second]]
        levels = get_constant(PERCENTILES, weights) / 100
        quantiles = compute_quantiles(values[:, index["AV"]], weights, levels)
        columns |= {f"AV_q{p:02}": quantiles[:, i] for i, p in enumerate(PERCENTILES)}
        columns |= {"n_obs": batch.n_obs, "t0_epochs": batch.reference_mjd}
        return columns | (batch.estimate.diagnostics if batch.estimate else {}) | self.checks

    def resample(self, count: int) -> dict[str, Tensor]:
        """`count` equally weighted draws (B, count) of each parameter, by name."""
        batch, generator = self.batch, torch.Generator().manual_seed(self.batch.settings.seed)
        index = resample_systematic(self.weights.flatten(1), count, generator, batch.noise[:, :1]).T
        block, sample = index // self.u.shape[-1], index % self.u.shape[-1]
        rows = torch.arange(len(batch), device=index.device)
        shift = self.shift[rows, block]
        if self.cell is not None:
            jitter = torch.rand(count, 1, generator=generator, dtype=torch.float32, device="cpu")
            shift = shift + (jitter.to(shift) - 0.5) * self.cell[rows, block]
        parameters = batch.unpack_parameters(self.u[rows, block, :, sample])
        draws = {name: values for name, values in vars(parameters).items() if values is not None}
        draws["t0"] = batch.reference_mjd + shift * batch.time_dilation
        return {name: values.transpose(0, 1) for name, values in draws.items()}


# A method yields samples for every row at least once. Later samples replace earlier ones.
type Attempts = Iterator[WeightedSamples]
