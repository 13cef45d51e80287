"""The linearised fit, which every Gauss-Newton iteration solves."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from bayesn_core.inference.batch import Batch
from bayesn_core.model.parameters import T0_PRIOR_DAYS, ParameterLayout
from bayesn_core.stats.truncated_normal import compute_inverse_mills_ratio, compute_log_mills_ratio
from bayesn_core.tensor_ops import TensorBatch, cache_tensors, get_constant

HALF_STEP_DAYS = 0.5  # a difference over one whole day smooths the template's daily corners
MAX_STEP_DAYS = 6.0
AV_CURVATURE_SCALES = 4.0  # in units of τ: see `GaussianPrior`


@dataclass(frozen=True)
class GaussianPrior:
    """log p(v) = −Σ (precision v² / 2 + rate v) over the coordinates v, of which A_V is the last.

    The exponential prior has no curvature. A little, centred on the current estimate, keeps the
    Gaussian proper where the data do not constrain the dust, and does not move the solution.
    """

    precision: Tensor
    rate: Tensor
    curvature: Tensor

    @classmethod
    def from_batch(cls, batch: Batch, like: Tensor, has_shift: bool = False) -> GaussianPrior:
        """The prior on u or, if `has_shift`, on (shift, u) with a wide normal on the shift."""
        return _build_prior(batch.layout, has_shift, like.dtype, like.device)

    def compute_log_density(self, v: Tensor) -> Tensor:
        return -(torch.addcmul(self.rate, v, self.precision, value=0.5) * v).sum(-1)

    def get_mean(self) -> Tensor:
        return self.rate.reciprocal().nan_to_num(posinf=0)


@cache_tensors
def _build_prior(
    layout: ParameterLayout, has_shift: bool, dtype: torch.dtype, device: torch.device
) -> GaussianPrior:
    precision, rate = layout.get_prior_terms(torch.empty(0, dtype=dtype, device=device))
    if has_shift:
        precision, rate = pad(precision, (1, 0), value=T0_PRIOR_DAYS**-2), pad(rate, (1, 0))
    return GaussianPrior(precision, rate, precision + (rate / AV_CURVATURE_SCALES).square())


@dataclass(frozen=True)
class LinearSolution(TensorBatch):
    """The Gaussian, truncated at A_V = 0, that is the posterior of a linear model."""

    step: Tensor  # (..., D): from the point of linearisation to the truncated mean
    flux_change: Tensor  # (..., N): the Jacobian times `step`
    cholesky: Tensor  # (..., D, D): L, where L Lᵀ is the precision
    cut: Tensor  # (...): A_V = 0, in standard deviations above the untruncated mean
    inverse_mills_ratio: Tensor  # (...): how far truncation raises the mean of A_V, likewise
    is_valid: Tensor  # (...): whether the precision was positive definite

    def compute_log_volume(self) -> Tensor:
        """The log evidence less the log posterior density at the mean, up to a constant."""
        cut, ratio = self.cut, self.inverse_mills_ratio
        truncation = compute_log_mills_ratio(cut.clamp(min=-8)) - 0.5 * (
            (cut.clamp(min=-8) - ratio) * (cut.clamp(min=-8) + ratio)
        )
        return truncation - self.cholesky.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def solve_linear(
    jacobian: Tensor, residual: Tensor, v: Tensor, prior: GaussianPrior
) -> LinearSolution:
    """Solve for `jacobian` (..., N, D) and data less model (..., N), linearised at `v` (..., D)."""
    hessian = jacobian.mT @ jacobian
    hessian.diagonal(dim1=-2, dim2=-1).add_(prior.curvature)
    cholesky, failure = torch.linalg.cholesky_ex(hessian)
    gradient = (residual[..., None, :] @ jacobian)[..., 0, :]
    gradient -= torch.addcmul(prior.rate, prior.precision, v)
    white = solve_triangular(cholesky, gradient[..., None], upper=False)
    cut = -(v[..., -1] * cholesky[..., -1, -1] + white[..., -1, 0])
    ratio = compute_inverse_mills_ratio(cut)
    white[..., -1, 0] += ratio
    step = solve_triangular(cholesky.mT, white, upper=True).mT
    flux_change = (step @ jacobian.mT)[..., 0, :]
    return LinearSolution(step[..., 0, :], flux_change, cholesky, cut, ratio, failure == 0)


def linearise_about_data(flux: Tensor, jacobian: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    """Linearise exp(log flux) about the data's `level`, instead of about the model's `flux`.

    That is a fit in magnitudes, which are nearly linear in u. So one step from the prior's mean
    arrives close to the solution, whatever the distance and the dust.
    """
    ratio = (level / flux.clamp(min=1e-20)).clamp(min=1e-20)
    return level * (1 - ratio.log()), jacobian.mul_(ratio[..., None])


def compute_damping(flux: Tensor, flux_change: Tensor) -> Tensor:
    """The divisor (..., 1) of a step: the exponential overshoots, so no flux may over double."""
    return (flux_change / (flux.abs() + 0.05)).amax(-1, keepdim=True).clamp(min=1)


def linearise_with_shift(batch: Batch, v: Tensor, is_shift_free: bool) -> tuple[Tensor, Tensor]:
    """Flux over error (B, N) and its Jacobian (B, N, 1 + D) at v = (shift, u), of shape (B, 1 + D).

    Unless `is_shift_free`, the first column is zero.
    """
    offsets = (0.0, HALF_STEP_DAYS, -HALF_STEP_DAYS) if is_shift_free else (0.0,)
    fluxes, jacobian = batch.linearise_flux(v[:, None, 1:], v[:, :1] + get_constant(offsets, v))
    flux, *neighbours = fluxes.unbind(1)
    by_shift = torch.sub(*neighbours) / (2 * HALF_STEP_DAYS) if neighbours else 0 * flux
    return flux, torch.cat([by_shift[..., None], jacobian[:, 0]], -1)


def take_damped_step(v: Tensor, flux: Tensor, solution: LinearSolution) -> Tensor:
    """The next v = (shift, u), with the step limited in flux and in time."""
    damping = compute_damping(flux, solution.flux_change)
    damping = damping.maximum(solution.step[:, :1].abs() / MAX_STEP_DAYS)
    return v + (solution.step / damping).nan_to_num(0, 0, 0)
