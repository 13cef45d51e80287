"""Sample the truncated Gaussians, and weigh the samples by the true posterior."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from bayesn_core.inference.batch import Batch
from bayesn_core.inference.likelihood import Likelihood
from bayesn_core.model.parameters import ParameterLayout, compute_rv, transform_rv
from bayesn_core.stats.truncated_normal import (
    compute_excess,
    compute_inverse_mills_ratio,
    compute_log_mass,
)
from bayesn_core.tensor_ops import TensorBatch, get_constant

POOL_SIZE = 16_384  # quasi-random points, of which each supernova takes one run
RV_WIDENING = 1.1  # R_V is proposed this much more widely than its Gaussian says


@dataclass(frozen=True)
class Proposal(TensorBatch):
    """u = centre + scale z with A_V ≥ 0, at each of T peak times that get equal sample counts."""

    shift: Tensor  # (B, T)
    cell: Tensor  # (B, T): 1 / (T q(shift)), the days that each peak time stands for
    centre: Tensor  # (B, T, D)
    scale: Tensor  # (B, T, D, D), upper triangular


def importance_sample(
    batch: Batch, proposal: Proposal, sample_count: int, layout: ParameterLayout | None = None
) -> tuple[Tensor, Tensor]:
    """u (B, T, D, S) with T S = `sample_count`, and log p(data, u, t0) − log q(u, t0) (B, T, S).

    Each supernova takes its own run of Sobol points, flips their signs and rotates A_V's, all by
    its `noise`. So Monte Carlo errors average down over a survey, and ignore the rest of the batch.
    With a `layout`, u holds only the parameters in it.
    """
    centre, scale, noise = proposal.centre, proposal.scale, batch.noise
    block_count, size = centre.shape[1:]
    normals, uniforms, squares = _build_pool(
        batch.settings.seed, size, block_count, sample_count, centre.dtype, centre.device
    )
    run_index = (noise[:, 0] * len(normals)).long()
    uniform = (uniforms[run_index] + noise[:, 1, None, None]).frac()
    signs = (noise[:, None, 2 : 2 + size, None] - 0.5).sign()
    log_volume = scale.diagonal(dim1=-2, dim2=-1).log().sum(-1) + proposal.cell.log()
    log_weights = 0.5 * squares[run_index] + log_volume[..., None]

    # The last coordinates are sampled first, and then the normal scores that give them.
    if batch.free_rv and batch.settings.AV is None:
        rv_score = normals[:, :, -2].index_select(0, run_index).mul_(signs[:, :, -2])
        last_values, last_scores, log_q = _sample_funnel(batch, proposal, rv_score, uniform)
    else:
        last_values, last_scores, log_q = _sample_av(proposal, uniform)
    log_weights -= log_q

    likelihood, block_size = Likelihood.from_batch(batch, proposal.shift), uniform.shape[-1]
    kept = get_constant(batch.layout.locate_coordinates(layout or batch.layout), run_index)
    u, first_own = centre.new_empty(*centre.shape[:2], len(kept), block_size), -last_values.shape[2]
    for rows in likelihood.split_rows(block_size):
        z = normals.index_select(0, run_index[rows]).mul_(signs[rows])
        z[:, :, first_own:] = last_scores[rows]
        chunk = (scale[rows] @ z).add_(centre[rows, :, :, None])
        chunk[:, :, first_own:] = last_values[rows]
        torch.index_select(chunk, 2, kept, out=u[rows])
        chi2 = likelihood.compute_chi2(batch.compute_features(chunk, -2), rows)
        log_weights[rows].add_(batch.layout.compute_log_prior(chunk)).sub_(chi2, alpha=0.5)
    return u, log_weights


def _sample_funnel(
    batch: Batch, proposal: Proposal, rv_score: Tensor, uniform: Tensor
) -> tuple[Tensor, ...]:
    """Sample R_V's coordinate r, and A_V along the funnel that they form.

    The dust law is nearly linear in 1/R_V, and multiplies A_V. So the light curve at (r, A_V) is
    that of the linearised model at r′ = r₀ + c(r) A_V, where c is the change in 1/R_V over its
    slope, over the A_V of linearisation. Sample r from its marginal; then A_V from the Gaussian
    along that line, less its prior on r′; then the rest given (r′, A_V).

    Returns (r, A_V) and the scores of (r′, A_V), each (B, T, 2, S), and the change in log q.
    """
    centre, scale = proposal.centre, proposal.scale
    r_centre, av_centre = centre[..., -2:-1], centre[..., -1:]
    av_scale, coupling = scale[..., -1, -1:], scale[..., -2, -1:]
    r_scale = scale[..., -2, -2:-1]  # at a given A_V
    ratio = compute_inverse_mills_ratio(-av_centre / av_scale)
    r0, av0 = r_centre + coupling * ratio, av_centre + av_scale * ratio
    r_width = RV_WIDENING * r_scale.hypot(coupling)
    r = torch.addcmul(r0, r_width, rv_score)
    rv0, rv_slope = transform_rv(batch.model, r0)
    c = (1 - rv0 / compute_rv(batch.model, r)) * (rv0 / (rv_slope * av0.clamp(min=1e-4)))

    # Along the line, the score of r′ is offset + rate A_V.
    offset = (r0 - r_centre + coupling * av_centre / av_scale) / r_scale
    rate = (c - coupling / av_scale) / r_scale
    av_precision = av_scale.square().reciprocal()
    width = (av_precision + (rate - c) * (rate + c)).maximum(0.1 * av_precision).rsqrt()
    cut = (offset * rate - r0 * c - av_centre * av_precision) * width
    excess = compute_excess(cut, uniform)
    AV = width * excess
    log_q = _compute_log_density(cut, excess) - (width * (r_width / r_scale / av_scale)).log()
    scores = torch.stack([torch.addcmul(offset, rate, AV), (AV - av_centre) / av_scale], 2)
    return torch.stack([r, AV], 2), scores, log_q


def _sample_av(proposal: Proposal, uniform: Tensor) -> tuple[Tensor, ...]:
    """A_V ≥ 0 and its normal score, each (B, T, 1, S), and its log density up to a constant."""
    av_scale = proposal.scale[..., -1, -1:]
    cut = -proposal.centre[..., -1:] / av_scale
    excess = compute_excess(cut, uniform)
    AV, score = av_scale * excess, cut + excess
    return AV[:, :, None], score[:, :, None], _compute_log_density(cut, excess)


def _compute_log_density(cut: Tensor, excess: Tensor) -> Tensor:
    return -0.5 * (cut + excess).square() - compute_log_mass(cut)


@lru_cache(16)
def _build_pool(
    seed: int,
    size: int,
    block_count: int,
    sample_count: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs of normal points (runs, T, D, S), A_V's uniform ones, and |z|² without A_V's."""
    with torch.device("cpu"):
        engine = SobolEngine(size, scramble=True, seed=seed)
        points = engine.draw(POOL_SIZE - POOL_SIZE % sample_count, dtype=torch.float64)
    # Sobol's first dimensions are its most even, and the last parameters matter most.
    points = points.flip(1).view(-1, block_count, sample_count // block_count, size).mT.contiguous()
    z = torch.special.ndtri(points.clamp(1e-9, 1 - 1e-9))
    squares = z[:, :, :-1].square().sum(2)
    return z.to(device, dtype), points[:, :, -1].to(device, dtype), squares.to(device, dtype)
