"""Gauss-Newton for the truncated Gaussian that approximates a posterior at a given peak time."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from bayesn_core.inference.batch import Batch
from bayesn_core.inference.linearisation import (
    GaussianPrior,
    compute_damping,
    linearise_about_data,
    solve_linear,
)
from bayesn_core.tensor_ops import TensorBatch


@dataclass(frozen=True)
class Gaussians(TensorBatch):
    """One Gaussian in u, truncated at A_V = 0, for each of T trial peaks."""

    shift: Tensor  # (B, T): the peaks, in rest-frame days after the reference time
    log_evidence: Tensor  # (B, T), up to a constant
    mean: Tensor  # (B, T, D), after truncation
    cholesky: Tensor  # (B, T, D, D): L, where L Lᵀ is the precision
    inverse_mills_ratio: Tensor  # (B, T): how far truncation raises A_V's mean, in its σ

    def compute_centre_and_scale(self, nodes: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """m and upper-triangular R at `nodes`: u = m + R z for normal z, before truncation."""
        identity = torch.eye(self.mean.shape[-1], dtype=self.mean.dtype, device=self.mean.device)
        scale = solve_triangular(self.cholesky[:, nodes].mT, identity, upper=True, left=False)
        truncation = scale[..., -1] * self.inverse_mills_ratio[:, nodes, None]
        return self.mean[:, nodes] - truncation, scale


def run_gauss_newton(
    batch: Batch, shift: Tensor, steps: int, start: Tensor | None = None
) -> Gaussians:
    """Linearise the fluxes at the truncated mean, solve for the next mean, and repeat.

    Args:
        batch: the light curves.
        shift: the trial peaks (B, T), in rest-frame days after the reference time.
        steps: the number of linearisations.
        start: u (B, T, D) for the first. Without it, the first step is a fit in magnitudes.
    """
    data, prior = batch.snr[:, None], GaussianPrior.from_batch(batch, shift)
    u = prior.get_mean().expand(*shift.shape, -1) if start is None else start

    for step in range(steps):
        flux, jacobian = batch.linearise_flux(u, shift)
        if is_cold := start is None and step == 0:
            level = data.clamp(min=1) * batch.is_real[:, None]
            flux, jacobian = linearise_about_data(flux, jacobian, level)
        solution = solve_linear(jacobian, data - flux, u, prior)
        mean = u + solution.step
        u = mean if is_cold else u + solution.step / compute_damping(flux, solution.flux_change)

    chi2 = (data - flux - solution.flux_change).square().sum(-1)
    log_evidence = prior.compute_log_density(mean) - 0.5 * chi2 + solution.compute_log_volume()
    log_evidence = log_evidence.where(solution.is_valid & log_evidence.isfinite(), -1e30)
    return Gaussians(
        shift, log_evidence, u.nan_to_num(0, 0, 0), solution.cholesky, solution.inverse_mills_ratio
    )
