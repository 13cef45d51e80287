"""Light curves as linear functions of the flux model's features, close to a good fit.

Log flux is nearly linear in the features, and the data constrain the fluxes to a few per cent. So
one Jacobian holds along every direction that the data leave free, a change of R_V included.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bayesn_core.inference.batch import Batch
from bayesn_core.inference.fast.gauss_newton import run_gauss_newton
from bayesn_core.model.dust import RV_POWERS, compute_rv_powers
from bayesn_core.model.parameters import T0_PRIOR_DAYS
from bayesn_core.stats.truncated_normal import (
    TAIL_CUT,
    compute_inverse_mills_ratio,
    compute_log_mills_ratio,
)
from bayesn_core.tensor_ops import TensorBatch

# `Parameters.compute_features` gives (ν, θ, Ds, the products A_V R_Vᵖ). Indices from the end:
DUST_COUNT = len(RV_POWERS)
DS_INDEX = -DUST_COUNT - 1
THETA_INDEX = DS_INDEX - 1
LAST_NU_INDEX = THETA_INDEX - 1
HALF_STEP_DAYS = 0.5  # a difference over one whole day averages over the template's daily corners
GAUSS_NEWTON_STEPS = 4


@dataclass(frozen=True)
class LinearModel(TensorBatch):
    """χ² ≈ |target − jacobian x|² for features x, at each of T peak times."""

    jacobian: Tensor  # (B, T, N, F)
    target: Tensor  # (B, T, N)


def linearise_batch(
    batch: Batch, shift: Tensor, x: Tensor, peak_unit: float | None = None
) -> LinearModel:
    """Linearise about features `x` (B, T, F) and peaks `shift` (B, T).

    With a `peak_unit`, the peak becomes a new first feature, in units of that many days.
    """
    design = batch.build_design(shift, x)
    flux, jacobian = design.compute_origin_flux(), design.compute_origin_jacobian()
    if peak_unit is not None:
        late, early = (
            batch.build_design(shift + step, x).compute_origin_flux()[..., None]
            for step in (HALF_STEP_DAYS, -HALF_STEP_DAYS)
        )
        jacobian = torch.cat([(late - early) * (peak_unit / (2 * HALF_STEP_DAYS)), jacobian], -1)
        x = torch.cat([shift[..., None] / peak_unit, x], -1)
    return LinearModel(jacobian, batch.snr[:, None] - flux + (jacobian @ x[..., None])[..., 0])


def linearise_at_peak(batch: Batch, peak: Tensor) -> tuple[LinearModel, Tensor]:
    """The linear model and its features (B, 1, F) at each fitted `peak` (B,).

    A free peak is in units of `T0_PRIOR_DAYS`, in which N(0, 1) is a wide prior.
    """
    x = fit_features(batch, peak[:, None], batch.model.RV, batch.model.tau)
    peak_unit = None if batch.settings.fix_t0 else T0_PRIOR_DAYS
    return linearise_batch(batch, peak[:, None], x, peak_unit), x


def fit_features(batch: Batch, shift: Tensor, RV: float, tau: float) -> Tensor:
    """The features (B, T, F) that fit a batch whose R_V is free, given this `RV` and `tau`."""
    slopes, powers = batch.flux_model.knot_slopes, compute_rv_powers(shift.new_tensor(RV))
    dust_slope = slopes[..., -DUST_COUNT:] @ powers[:, None]
    flux_model = replace(
        batch.flux_model,
        model=replace(batch.model, RV=RV, sigma_RV=0.0, tau=tau),
        knot_slopes=torch.cat([slopes[..., :-DUST_COUNT], dust_slope], -1),
    )
    fixed = replace(batch, flux_model=flux_model)
    x = fixed.compute_features(run_gauss_newton(fixed, shift, GAUSS_NEWTON_STEPS).mean)
    return torch.cat([x[..., :-1], x[..., -1:] * powers], -1)


def integrate_half_gaussian(slope: Tensor, precision: Tensor) -> Tensor:
    """log ∫₀^∞ exp(slope A − precision A² / 2) dA."""
    width = precision.rsqrt()
    return LogMillsRatio.apply(-slope * width) + width.log()


def compute_half_gaussian_moments(slope: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of A ≥ 0 under the same density, in double precision."""
    cut = -slope.double() * precision.double().rsqrt()
    ratio = compute_inverse_mills_ratio(cut)
    variance = (1 - ratio * (ratio - cut)).clamp(min=0) / precision
    return (ratio - cut) * precision.rsqrt(), variance


class LogMillsRatio(torch.autograd.Function):
    """`compute_log_mills_ratio` with its analytic derivative, which is several times cheaper."""

    @staticmethod
    def forward(ctx: Any, cut: Tensor) -> Tensor:
        value = compute_log_mills_ratio(cut)
        ctx.save_for_backward(cut, value)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        cut, value = ctx.saved_tensors
        # The floor avoids subnormal numbers, which are slow. In the tail the difference cancels.
        slope = cut - (-value).clamp_(min=-30).exp_()
        return gradient * slope.where(cut < TAIL_CUT, -1 / (cut + 2 / cut))
