"""The default method: truncated Gaussians, corrected and checked by importance sampling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bayesn_core.inference.batch import Batch
from bayesn_core.inference.fast.gauss_newton import Gaussians, run_gauss_newton
from bayesn_core.inference.fast.grid import build_proposal, check_grid, make_even_grid, refine_grid
from bayesn_core.inference.fast.proposal import importance_sample
from bayesn_core.inference.preparation import prepare_batch
from bayesn_core.inference.retry import retry_failed_rows
from bayesn_core.inference.samples import Attempts, WeightedSamples
from bayesn_core.inference.thresholds import MAX_T0_ERR, find_rejected_fits
from bayesn_core.model.parameters import T0_PRIOR_DAYS
from bayesn_core.stats.importance import (
    MAX_KHAT,
    MIN_ESS,
    compute_ess,
    compute_moments,
    smooth_weights,
)
from bayesn_core.tensor_ops import find_rows, split_range

GRID_SIGMAS = 5.0  # a local grid spans this many of the point estimate's errors on either side
MAX_LOCAL_SHIFT_ERR = 1.6  # rest-frame days; a less certain peak needs a grid across its prior
SKEW_SIGMAS, SKEW_WIDENING = 1.0, 1.15  # move and widen a local grid that missed a tail
MAX_REFINEMENTS = 3


@dataclass(frozen=True)
class SamplerConfig:
    """Sample count, Gauss-Newton iteration count and t0 grid size for one attempt."""

    sample_count: int
    block_count: int  # peak times among which the samples are shared
    node_count: int
    step_count: int
    is_local: bool = False  # the grid spans the point estimate's error, not the whole prior
    is_double: bool = False


SAMPLER_CONFIGS = (
    SamplerConfig(512, block_count=8, node_count=6, step_count=1, is_local=True),
    SamplerConfig(768, block_count=16, node_count=9, step_count=2),
    SamplerConfig(2048, block_count=32, node_count=15, step_count=4),
    SamplerConfig(16_384, block_count=128, node_count=25, step_count=12, is_double=True),
)
# With the peak fixed, over nine samples in ten are effective.
FIXED_PEAK_CONFIGS = (replace(SAMPLER_CONFIGS[0], sample_count=448), *SAMPLER_CONFIGS[2:])
# For draws that users plot: enough peak times that their histogram is smooth.
DRAW_CONFIGS = (SamplerConfig(4096, 128, node_count=13, step_count=4), SAMPLER_CONFIGS[-1])


def sample_fast(
    batch: Batch, configs: tuple[SamplerConfig, ...] | None = None, has_nu: bool = True
) -> Attempts:
    """Sample every supernova, and again with the next of `configs` those that fail their checks.

    Unless `has_nu`, the samples of ν are weighed but not stored.
    """
    batch = prepare_batch(batch)
    assert batch.estimate is not None
    is_fixed, shift_err = batch.settings.fix_t0, batch.estimate.shift_err
    configs = configs or (FIXED_PEAK_CONFIGS if is_fixed else SAMPLER_CONFIGS)
    # More samples cannot make these ok, so they get no retry.
    is_rejected = find_rejected_fits(batch.estimate.diagnostics)
    # The more dimensions, the more uneven the weights. A few more samples avoid a second attempt.
    extra_count = 128 * (batch.n_dim // 40)

    def run_attempt(
        rows: Tensor, config: SamplerConfig
    ) -> Iterator[tuple[WeightedSamples | None, Tensor]]:
        if config.is_local:
            config = replace(config, sample_count=config.sample_count + extra_count)
            if not is_fixed:
                is_local = (shift_err[rows] < MAX_LOCAL_SHIFT_ERR) | is_rejected[rows]
                yield None, rows[~is_local]
                rows = rows[is_local]
        # No attempt may take more memory than the first, for which the batch was sized.
        max_rows = (
            len(batch) * (SAMPLER_CONFIGS[0].sample_count + extra_count) // config.sample_count
        )
        for part in split_range(len(rows), max(max_rows, 512 // batch.snr.shape[1])):
            group = batch if len(rows[part]) == len(batch) else batch[rows[part]]
            samples, has_passed = _sample_group(
                group.double() if config.is_double else group, config, has_nu
            )
            yield (
                replace(samples, rows=rows[part]),
                rows[part][~has_passed & ~is_rejected[rows[part]]],
            )

    all_rows = torch.arange(len(batch), device=shift_err.device)
    return filter(None, retry_failed_rows(all_rows, configs, run_attempt))


def _sample_group(
    batch: Batch, config: SamplerConfig, has_nu: bool
) -> tuple[WeightedSamples, Tensor]:
    """One attempt, and whether each supernova passed the checks that a retry could improve."""
    grid, limit = _solve_grid(batch, config)
    proposal = build_proposal(grid, config.block_count, margin=int(config.is_local))
    layout = batch.layout if has_nu else batch.layout.scalar_layout
    u, log_weights = importance_sample(batch, proposal, config.sample_count, layout)
    weights, khat = smooth_weights(log_weights.flatten(1))
    checks = {"khat": khat, "ess": compute_ess(weights)}
    has_passed = (khat < MAX_KHAT) & (checks["ess"] >= MIN_ESS)
    weights, cell = weights.view_as(log_weights), None
    if not batch.settings.fix_t0:
        expected = check_grid(grid, limit)
        mean, width = compute_moments(proposal.shift, weights.sum(2))
        is_resolved = expected.is_resolved & ((mean - expected.mean).abs() < 0.3 * expected.width)
        is_resolved &= (width / expected.width - 1).abs() < 0.1
        checks |= {"t0_limit": limit, "peak_found": is_resolved & expected.is_bounded}
        has_passed &= is_resolved
        if config.is_local:
            has_passed &= expected.is_bounded
        else:  # no retry could contain or determine these peaks
            has_passed |= ~expected.is_bounded | (width.minimum(expected.width) > MAX_T0_ERR)
        cell = proposal.cell.minimum(grid.shift.diff()[:, :1])
    rows = torch.arange(len(batch), device=u.device)
    samples = WeightedSamples(rows, batch, u, proposal.shift, weights, checks, cell, has_nu)
    return samples, has_passed


def _solve_grid(batch: Batch, config: SamplerConfig) -> tuple[Gaussians, Tensor]:
    """Gaussians on a grid of peaks, and the half-width (B,) of the prior that contains them."""
    estimate = batch.estimate
    assert estimate is not None
    limit = torch.full_like(estimate.shift, T0_PRIOR_DAYS)
    if batch.settings.fix_t0:
        shift = torch.zeros_like(limit[:, None])
        return run_gauss_newton(batch, shift, config.step_count, estimate.u[:, None]), limit
    if not config.is_local:
        return _solve_full_grid(batch, config, limit)
    grid = _solve_local_grid(batch, config, estimate.shift, estimate.shift_err)
    checks = check_grid(grid, limit)
    if len(rows := find_rows(~checks.is_resolved)):
        # A skewed posterior has its long tail on the side of its mean.
        centre = checks.mean + SKEW_SIGMAS * checks.width * (checks.mean - estimate.shift).sign()
        longer = replace(config, step_count=config.step_count + 1)
        width = SKEW_WIDENING * checks.width[rows]
        grid.set_rows(rows, _solve_local_grid(batch[rows], longer, centre[rows], width))
    return grid, limit


def _solve_local_grid(
    batch: Batch, config: SamplerConfig, centre: Tensor, width: Tensor
) -> Gaussians:
    """Nodes within `GRID_SIGMAS` times `width` (B,) of `centre`, started from the estimate."""
    estimate = batch.estimate
    assert estimate is not None
    centre = centre.nan_to_num().clamp(1 - T0_PRIOR_DAYS, T0_PRIOR_DAYS - 1)
    span = GRID_SIGMAS * width.nan_to_num(T0_PRIOR_DAYS).clamp(min=1e-3)
    low, high = (centre - span).clamp(min=-T0_PRIOR_DAYS), (centre + span).clamp(max=T0_PRIOR_DAYS)
    nodes = make_even_grid(low, high, config.node_count)
    offsets = (nodes - estimate.shift[:, None])[..., None]
    start = torch.addcmul(estimate.u[:, None], estimate.u_slope[:, None], offsets)
    return run_gauss_newton(batch, nodes, config.step_count, start)


def _solve_full_grid(
    batch: Batch, config: SamplerConfig, limit: Tensor
) -> tuple[Gaussians, Tensor]:
    """Nodes across the prior, which is doubled or resolved more finely where the checks ask."""
    nodes = make_even_grid(-limit, limit, config.node_count)
    grid = run_gauss_newton(batch, nodes, config.step_count + 1)
    for _ in range(MAX_REFINEMENTS):
        checks = check_grid(grid, limit)
        needs_widening = ~checks.is_bounded & (limit == T0_PRIOR_DAYS)
        if len(rows := find_rows(needs_widening)):
            limit[rows] *= 2
            nodes = make_even_grid(-limit[rows], limit[rows], config.node_count)
            grid.set_rows(rows, run_gauss_newton(batch[rows], nodes, config.step_count + 1))
        if len(rows := find_rows(~checks.is_resolved & ~needs_widening)):
            grid.set_rows(
                rows, refine_grid(batch[rows], grid[rows], limit[rows], config.step_count)
            )
        elif not needs_widening.any():
            break
    return grid, limit
