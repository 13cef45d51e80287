"""The forward model tabulated against redshift, once for all supernovae that share a band."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from bayesn_core.model.bandpass import Bandpass
from bayesn_core.model.flux import FluxModel
from bayesn_core.model.quadrature import BLOCK, STEP, compute_gauss_nodes, tabulate_weights
from bayesn_core.model.sed import compute_dimming, compute_surfaces
from bayesn_core.model.trained_model import Model
from bayesn_core.survey.containers import Survey
from bayesn_core.tensor_ops import sum_table_rows

REFERENCE_DS = 40.0  # mag: the distance modulus of the tabulated fluxes
ROW_STRIDE = 2  # quadrature steps in ln(1 + z) between rows
NODE_SPACING = 0.09  # in ln λ, between a band's wavelength nodes
MIN_ORDER, MAX_ORDER = 4, 16


@dataclass(frozen=True, eq=False)
class RedshiftFluxTable:
    """The arrays of a `FluxModel` without Milky Way dust, for each band and each of R redshifts."""

    model: Model
    centre: Tensor  # (bands,): observed Å
    wave: Tensor  # (bands, K): the nodes, in observed Å
    weights: Tensor  # (bands, R, days, K)
    knot_mean: Tensor  # (bands, R, phase knots, K)
    knot_slopes: Tensor  # (bands, R, phase knots, K, F)

    def compute_log_transmission(self, band: Tensor, mwebv: Tensor) -> Tensor:
        """The Milky Way's log transmission (B, slots, K) in bands (B, slots), for E(B−V) (B,)."""
        per_unit_reddening = compute_dimming(
            self.model, self.wave, self.wave.new_ones(()), -self.model.M0
        ).log()
        return (per_unit_reddening[band] * mwebv[:, None, None]).float()

    def build_flux_model(
        self, band: Tensor, slot: Tensor, z: Tensor, log_transmission: Tensor
    ) -> FluxModel:
        """The forward model for `band` (B, slots) and `slot` (B, N) at redshifts `z` (B,)."""
        row_count = self.weights.shape[1]
        position = z.log1p() / (STEP * ROW_STRIDE)
        lower_row = position.floor().clamp(0, row_count - 2)
        fraction = (position - lower_row).float()[:, None].expand(band.shape)
        first_row = band * row_count + lower_row.long()[:, None]
        rows = torch.stack([first_row, first_row + 1], -1).flatten()
        row_weights = torch.stack([1 - fraction, fraction], -1)
        weights, knot_mean, knot_slopes = (
            sum_table_rows(table.flatten(2).flatten(0, 1), rows, row_weights).unflatten(
                2, table.shape[2:]
            )
            for table in (self.weights, self.knot_mean, self.knot_slopes)
        )
        knot_mean += log_transmission[:, :, None]
        return FluxModel(
            self.model,
            slot,
            weights.flatten(1, 2),
            knot_mean.flatten(1, 2),
            knot_slopes.flatten(1, 2),
            torch.full_like(z, REFERENCE_DS),
            self.centre[band] / (1 + z[:, None]),
            torch.full_like(band, self.wave.shape[1]),
            is_clamped=True,
        )


def choose_table_orders(survey: Survey, model: Model) -> np.ndarray:
    """Each supernova's wavelength nodes per band. They suit its widest band at every redshift."""
    log_widths = np.array([math.log(band.limits[1] / band.limits[0]) for band in survey.bands])
    orders = np.ceil(log_widths / NODE_SPACING).astype(int).clip(MIN_ORDER, MAX_ORDER)
    return np.maximum.reduceat(orders[survey.band], survey.starts)


@lru_cache(8)
def tabulate_fluxes(
    model: Model, bands: tuple[Bandpass, ...], order: int, block_count: int, device: str
) -> RedshiftFluxTable:
    """The table for `bands` with `order` nodes each, over `block_count` quadrature blocks in z."""
    wave = torch.tensor(np.array([compute_gauss_nodes(band, order) for band in bands]))
    weights = np.array(
        [
            np.concatenate(
                [tabulate_weights(band, order, n)[:BLOCK:ROW_STRIDE] for n in range(block_count)]
            )
            for band in bands
        ]
    )
    dimming = compute_dimming(model, wave, wave.new_zeros(()), REFERENCE_DS)
    time_dilation = torch.exp(STEP * ROW_STRIDE * torch.arange(weights.shape[1]).double())
    rest_wave = wave[:, None] / time_dilation[:, None]
    knot_mean, knot_slopes = compute_surfaces(model, rest_wave, model.sigma_RV > 0)
    tables = (
        torch.tensor(weights) * dimming[:, None, None],
        knot_mean.transpose(2, 3),
        knot_slopes.transpose(2, 3),
    )
    centre = torch.tensor([band.centre for band in bands], dtype=torch.float64, device=device)
    return RedshiftFluxTable(
        model, centre, wave.to(device), *(x.to(device, torch.float32).contiguous() for x in tables)
    )
