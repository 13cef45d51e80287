"""Outliers and the error model, from the linearised fit of the selected epochs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from bayesn_core.constants import GAMMA
from bayesn_core.inference.batch import MAX_TEMPORARY_ELEMENTS, Batch
from bayesn_core.inference.linearisation import (
    GaussianPrior,
    linearise_with_shift,
    solve_linear,
    take_damped_step,
)
from bayesn_core.inference.peak_search import MAX_FINAL_STEP_DAYS
from bayesn_core.tensor_ops import TensorBatch, compute_masked_median, find_rows, split_range

FALSE_REJECTION_RATE = 0.002  # the probability that a light curve with right errors loses a point
LOW_LEVERAGE = 0.25  # below this, several points may be rejected in one iteration
READMISSION_RATIO = 0.8  # of the threshold, so that a marginal point does not alternate
MAX_ITERATIONS = 9
ERROR_MODEL_ITERATION = 4  # the error model is fitted by then, even if outliers are still changing
MAX_STEP_CHI2 = 25.0  # a step that changes χ² by more is followed by another linearisation
MAX_SPIKE_GAP_DAYS = 16.0
# The error models that are compared: a floor in magnitudes, or a factor on every error.
ERROR_FLOORS = (0.003, 0.006, 0.01, 0.015, 0.022, 0.033, 0.05, 0.075, 0.11, 0.17, 0.3)
ERROR_SCALES = (1.3, 1.6, 2.0, 2.5, 3.2, 4.0, 6.0)
ERROR_MODEL_LOG_ODDS = 4.5  # by which one must beat the quoted errors
MAX_TESTED_PROBABILITY = 0.02  # a fit that is more probable than this cannot reach those odds


@dataclass(frozen=True)
class RobustFit(TensorBatch):
    """The best fit of each light curve, and the corrections to its data."""

    v: Tensor  # (B, 1 + D): the shift of the peak, and u
    shift_covariance: Tensor  # (B, 1 + D): of the shift with each element of v
    shift_step: Tensor  # (B,): the last change of the shift
    is_outlier: Tensor  # (B, N)
    error_floor: Tensor  # (B,): magnitudes
    error_scale: Tensor  # (B,)
    chi2: Tensor  # (B,)
    cost: Tensor  # (B,): χ² plus the squares of the parameters with normal priors
    probability: Tensor  # (B,): of a higher cost, under the model
    has_error_model: Tensor  # (B,): whether the error model was fitted with these outliers

    def compute_weights(self, snr: Tensor) -> Tensor:
        """The quoted errors over the corrected ones (B, N), and zero for outliers."""
        return _compute_error_ratio(snr, self.error_floor, self.error_scale) * ~self.is_outlier


def find_spikes(batch: Batch) -> Tensor:
    """Points (B, N) far above or below both neighbours in their band, judged without a model.

    They are hidden from the peak search. The fit then decides whether they are outliers.
    """
    band, order = batch.flux_model.slot.where(batch.is_real, -1).sort(dim=1, stable=True)
    flux, inv_err, mjd = (x.gather(1, order) for x in (batch.flux, batch.inv_err, batch.mjd))
    high, low = flux + 2 / inv_err, flux - 2 / inv_err
    gaps = (mjd.diff() / batch.time_dilation[:, None]).to(flux).where(band.diff() == 0, torch.inf)
    gap = gaps[:, :-1].maximum(gaps[:, 1:])
    max_ratio = 1.25 + (gap / 8).square()  # what a real peak can reach in that time
    ceiling, base = high[:, :-2].maximum(high[:, 2:]), low[:, :-2].minimum(low[:, 2:])
    is_high = low[:, 1:-1] - 1 / inv_err[:, 1:-1] > max_ratio * ceiling.clamp(min=0)
    is_low = high[:, 1:-1] + 1 / inv_err[:, 1:-1] < base.minimum(base / max_ratio)
    is_spike = pad((is_high | is_low) & (gap < MAX_SPIKE_GAP_DAYS), (1, 1))[:, : band.shape[1]]
    return torch.zeros_like(is_spike).scatter_(1, order, is_spike)


def fit_robustly(epochs: Batch, v: Tensor, is_spike: Tensor) -> RobustFit:
    """Refine v = (shift, u), while rejecting outliers and fitting the error model.

    Without `settings.robust` the data are left as they are. `is_spike` (B, N) gives the points that
    start as outliers.
    """
    zeros = torch.zeros_like(v[:, 0])
    fit = RobustFit(v, v, zeros, is_spike, zeros, zeros + 1, zeros, zeros, zeros, zeros > 0)
    fit, is_pending = _run_iteration(epochs, fit, 0)
    rows = find_rows(is_pending)
    for iteration in range(1, MAX_ITERATIONS):
        if len(rows) == 0:
            break
        update, is_pending = _run_iteration(epochs[rows], fit[rows], iteration)
        fit.set_rows(rows, update)
        rows = rows[is_pending]
    return fit


def _run_iteration(epochs: Batch, fit: RobustFit, iteration: int) -> tuple[RobustFit, Tensor]:
    """One linearisation, and whether each supernova needs another."""
    flux, jacobian = linearise_with_shift(epochs, fit.v, not epochs.settings.fix_t0)
    # The precision of a bright supernova is too ill-conditioned for single precision.
    raw_jacobian, raw_residual, v = jacobian.double(), (epochs.snr - flux).double(), fit.v.double()
    error_ratio = _compute_error_ratio(epochs.snr, fit.error_floor, fit.error_scale)
    is_used = epochs.is_real & ~fit.is_outlier
    weights = error_ratio * is_used
    prior = GaussianPrior.from_batch(epochs, v, has_shift=True)
    jacobian, residual = raw_jacobian * weights[..., None], raw_residual * weights
    solution = solve_linear(jacobian, residual, v, prior)
    chi2 = (residual - solution.flux_change).square().sum(1)
    cost = chi2 + (prior.precision * (v + solution.step).square()).sum(1)

    # Without the bound and the prior on A_V, the least cost is χ²-distributed.
    identity = torch.eye(v.shape[1], dtype=v.dtype, device=v.device)
    whitener = solve_triangular(solution.cholesky.mT, identity, upper=True, left=False)
    white_jacobian = raw_jacobian @ whitener
    white = (residual * weights)[:, None] @ white_jacobian - (prior.precision * v)[
        :, None
    ] @ whitener
    least_cost = residual.square().sum(1) + (prior.precision * v.square()).sum(1)
    least_cost -= white.square().sum((1, 2))
    is_wide = prior.precision < 0.5  # the data, not the prior, decide these coordinates
    variance = whitener[:, is_wide].square().sum(2)
    dof = is_used.sum(1) - (1 - prior.curvature[is_wide] * variance).sum(1)
    probability = torch.special.gammaincc(dof.clamp(min=0.5) / 2, least_cost.clamp(min=0) / 2)

    # A step that reverses the last one is halved, or the two would alternate without end.
    is_reversed = solution.step[:, :1] * fit.shift_step[:, None] < -(MAX_FINAL_STEP_DAYS**2)
    next_v = take_damped_step(v, flux * weights, solution).lerp(v, is_reversed.to(v) / 2)
    shift_covariance = (whitener[:, :1] @ whitener.mT)[:, 0]
    is_outlier, floor, scale = fit.is_outlier, fit.error_floor, fit.error_scale
    has_error_model = fit.has_error_model
    is_pending = solution.flux_change.square().sum(1) > MAX_STEP_CHI2 * (1 + least_cost / dof.abs())
    is_pending |= solution.step[:, 0].abs() > shift_covariance[:, 0].sqrt().clamp(
        min=MAX_FINAL_STEP_DAYS
    )
    if epochs.settings.robust and iteration < MAX_ITERATIONS - 1:
        fitted_residual = (raw_residual - (white @ white_jacobian.mT)[:, 0]) * error_ratio
        leverage = white_jacobian.square().sum(2) * error_ratio.square()
        is_outlier = _update_outliers(fitted_residual, leverage, is_used, epochs.is_real)
        is_changed = (is_outlier != fit.is_outlier).any(1)
        is_ready = (~is_changed | (iteration == ERROR_MODEL_ITERATION)) & ~has_error_model
        # An error model that was chosen far from the solution is chosen again.
        has_error_model = ~is_changed & ~(has_error_model & is_pending)
        is_improbable = (probability < MAX_TESTED_PROBABILITY) | (floor > 0) | (scale > 1)
        if len(rows := find_rows(is_ready & is_improbable)):
            floor, scale = floor.clone(), scale.clone()
            linear_model = raw_jacobian[rows], raw_residual[rows]
            floor[rows], scale[rows] = _fit_error_model(
                linear_model, flux[rows], is_used[rows], v[rows], prior
            )
        is_rescaled = (floor != fit.error_floor) | (scale != fit.error_scale)
        # A step under the wrong errors can end far from the solution, so it is not taken.
        next_v = next_v.where(~(is_changed | is_rescaled)[:, None], v)
        is_pending |= is_changed | is_rescaled

    shift_step = next_v[:, 0] - v[:, 0]
    update = RobustFit(
        next_v,
        shift_covariance,
        shift_step,
        is_outlier,
        floor,
        scale,
        chi2,
        cost,
        probability,
        has_error_model,
    )
    return update.map(lambda x: x.to(flux.dtype) if x.is_floating_point() else x), is_pending


def _update_outliers(
    residual: Tensor, leverage: Tensor, is_used: Tensor, is_real: Tensor
) -> Tensor:
    """The outliers (B, N), judged by each point's residual from the fit to all the others.

    The threshold rises with the typical residual, so that errors that are too small are not
    mistaken for outliers. A point that is in the fit can mask others, so only the worst leaves.
    """
    variance = torch.where(is_used, 1 - leverage, 1 + leverage).clamp(min=1e-3)
    score = (residual.abs() * variance.rsqrt()).nan_to_num() * is_real
    count = is_real.sum(1, keepdim=True).to(score).clamp(min=1)
    threshold = -torch.special.ndtri(FALSE_REJECTION_RATE / 2 / count)
    threshold = threshold * (1.4826 * compute_masked_median(score, is_used)).clamp(min=1)
    worst = (score * is_used).amax(1, keepdim=True)
    is_worst = (score == worst) | ((score > worst / 2) & (leverage < LOW_LEVERAGE))
    return torch.where(
        is_used, (score > threshold) & is_worst, score > READMISSION_RATIO * threshold
    )


def _fit_error_model(
    linear_model: tuple[Tensor, Tensor],
    snr: Tensor,
    is_used: Tensor,
    v: Tensor,
    prior: GaussianPrior,
) -> tuple[Tensor, Tensor]:
    """The floor and the scale (B,) with the highest evidence, given a Jacobian and residuals.

    `snr` is the model's: errors that depend on the data would favour a floor for any noise.
    """
    floors = snr.new_tensor([0.0, *ERROR_FLOORS, *[0.0] * len(ERROR_SCALES)])
    scales = snr.new_tensor([1.0, *[1.0] * len(ERROR_FLOORS), *ERROR_SCALES])
    jacobian, residual = linear_model
    # With the target as a last column, the factor's last diagonal element gives the least cost.
    columns = torch.cat([jacobian, residual[..., None]], -1) * is_used[..., None]
    prior_rows = torch.cat(
        [
            prior.curvature.sqrt().diag().expand(len(v), -1, -1),
            -(prior.precision.sqrt() * v)[..., None],
        ],
        -1,
    )
    prior_gram = prior_rows.mT @ prior_rows
    ratio = _compute_error_ratio(snr[:, None], floors, scales).double()
    log_evidence = (ratio.log() * is_used[:, None]).sum(2)
    max_rows = MAX_TEMPORARY_ELEMENTS[v.device.type] // (len(floors) * columns[0].numel())
    for rows in split_range(len(v), max_rows):
        weighted = columns[rows, None] * ratio[rows, ..., None]
        factor = torch.linalg.cholesky_ex(weighted.mT @ weighted + prior_gram[rows, None])[0]
        diagonal = factor.diagonal(dim1=-2, dim2=-1)
        log_evidence[rows] -= diagonal[..., :-1].log().sum(-1) + diagonal[..., -1].square() / 2
    log_evidence[:, 0] += ERROR_MODEL_LOG_ODDS
    best = log_evidence.nan_to_num(-torch.inf).argmax(1)
    return floors[best], scales[best]


def _compute_error_ratio(snr: Tensor, floor: Tensor, scale: Tensor) -> Tensor:
    """The quoted error over hypot(`scale` × that error, `floor` magnitudes)."""
    return (scale[..., None].square() + (GAMMA * floor[..., None] * snr).square()).rsqrt()
