"""Sample the joint posterior of z, t0 and u, and check the result.

1. Scan the evidence against z on the epochs about the given peak or the brightest night.
2. At the best z, find the peak, and select and correct the epochs, as any other fit does.
3. Scan again on those epochs, which every redshift now shares, and bisect the nodes.
4. Propose blocks of (z, t0) from the scan and u from each block's Gaussian, and weight every draw
   by the exact posterior density.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bayesn_core.inference.batch import MAX_TEMPORARY_ELEMENTS, Batch
from bayesn_core.inference.fast.gauss_newton import run_gauss_newton
from bayesn_core.inference.fast.proposal import Proposal, importance_sample
from bayesn_core.inference.peak_search import MODEL_ERROR, find_brightest_night
from bayesn_core.inference.preparation import prepare_batch
from bayesn_core.inference.redshift.batch import RedshiftBatch
from bayesn_core.inference.redshift.flux_table import choose_table_orders
from bayesn_core.inference.redshift.grid import (
    RedshiftHistogram,
    RedshiftNodes,
    bisect_nodes,
    make_initial_redshifts,
    solve_nodes,
)
from bayesn_core.inference.redshift.samples import RedshiftSamples
from bayesn_core.inference.retry import retry_failed_rows
from bayesn_core.inference.robust import find_spikes
from bayesn_core.inference.runner import InferenceMethod
from bayesn_core.inference.thresholds import find_rejected_fits
from bayesn_core.model.parameters import T0_PRIOR_DAYS
from bayesn_core.stats.importance import (
    MAX_KHAT,
    MIN_ESS,
    compute_ess,
    compute_moments,
    invert_histogram_cdf,
    make_midpoints,
    smooth_weights,
)
from bayesn_core.tensor_ops import split_range

PEAK_PHASES = (-8.0, 12.0)  # the rest-frame days in which a start time's signal is measured
MIN_REFERENCE_SIGNAL = (
    0.6  # Σ (S/N)² about a given peak, relative to that about the brightest night
)
PROPOSAL_TEMPERATURE = 0.64  # z is proposed from this power of its density: a quarter wider
CHUNK_SCALE = 4  # the largest array of a chunk of blocks, relative to `MAX_TEMPORARY_ELEMENTS`
PEAK_WIDENING = 1.25
GOLDEN_FRACTION = (math.sqrt(5) - 1) / 2  # its multiples are evenly spread modulo 1
MAX_MEAN_MISMATCH = 0.35  # between the scan's z and the draws', in standard deviations
MAX_WIDTH_MISMATCH = 0.25  # the same for their standard deviations, as a fraction
MIN_BLOCK_EFFICIENCY = 0.25  # the effective number of blocks over their number


@dataclass(frozen=True)
class RedshiftSamplerConfig:
    """Node, iteration and sample counts for one attempt."""

    node_count: int  # in the scan of the whole prior
    bisection_counts: tuple[int, ...]  # nodes added in each round
    steps: int  # Gauss-Newton iterations from a warm start
    block_count: int
    draws_per_block: int


REDSHIFT_CONFIGS = (
    RedshiftSamplerConfig(20, (4, 4), steps=1, block_count=40, draws_per_block=16),
    RedshiftSamplerConfig(32, (6, 6), steps=3, block_count=96, draws_per_block=16),
)
REDSHIFT_DRAW_CONFIGS = (
    RedshiftSamplerConfig(48, (10, 10, 10), steps=4, block_count=512, draws_per_block=16),
)
PILOT_STEPS, PILOT_BISECTION_COUNT = 3, 4


def sample_with_redshift(
    batch: RedshiftBatch, configs: tuple[RedshiftSamplerConfig, ...] = REDSHIFT_CONFIGS
) -> Iterator[RedshiftSamples]:
    """Fit every supernova, and repeat with the next of `configs` those that fail their checks."""
    batch, pilot = prepare_epochs(batch)

    def run_attempt(
        pending: Tensor, config: RedshiftSamplerConfig
    ) -> Iterator[tuple[RedshiftSamples, Tensor]]:
        # The batch was sized for the memory of the first of `REDSHIFT_CONFIGS`.
        group_size = max(len(batch), 16) * REDSHIFT_CONFIGS[0].block_count // config.block_count
        for group in split_range(len(pending), group_size):
            rows = pending[group]
            part = batch[rows]
            samples = _draw_samples(rows, part, _scan_redshifts(part, pilot[rows], config), config)
            checks = samples.checks
            passed = (checks["khat"] < MAX_KHAT) & (checks["ess"] >= MIN_ESS) & checks["z_resolved"]
            assert part.data.estimate is not None
            is_rejected = find_rejected_fits(part.data.estimate.diagnostics)
            yield samples, rows[~passed & ~is_rejected]

    return retry_failed_rows(
        torch.arange(len(batch), device=batch.band.device), configs, run_attempt
    )


def prepare_epochs(batch: RedshiftBatch) -> tuple[RedshiftBatch, RedshiftNodes]:
    """The epochs that `prepare_batch` selects and corrects at a pilot scan's mode; that scan."""
    data = batch.data
    if data.settings.robust:  # until the errors are fitted, no point may dominate
        data = data.scale_weights(~find_spikes(data) * (1 + (MODEL_ERROR * data.snr) ** 2).rsqrt())
    initial = batch.replace_data(data.select_epochs(_choose_start_time(data)))
    z = make_initial_redshifts(batch, REDSHIFT_CONFIGS[0].node_count)
    pilot = solve_nodes(initial, z, PILOT_STEPS)
    pilot = bisect_nodes(initial, pilot, PILOT_BISECTION_COUNT, PILOT_STEPS - 1)

    mode = RedshiftHistogram.from_nodes(pilot, batch.prior).find_mode()
    epochs = prepare_batch(batch.build_batch(mode, use_distance_prior=False))
    peak = pilot.peak + (initial.data.reference_mjd - epochs.reference_mjd)[:, None].float()
    return batch.replace_data(epochs), replace(pilot, peak=peak)


def _choose_start_time(data: Batch) -> Tensor:
    """The given peak (B,), unless it is free and much more signal surrounds the brightest night."""
    if data.settings.fix_t0:
        return data.reference_mjd
    brightest_mjd = find_brightest_night(data)[0]
    reference_mjd = data.reference_mjd.where(data.reference_mjd.isfinite(), brightest_mjd)
    reference_signal, brightest_signal = (
        data.select_epochs(mjd, PEAK_PHASES).snr.clamp(min=0).square().sum(1)
        for mjd in (reference_mjd, brightest_mjd)
    )
    return reference_mjd.where(
        reference_signal > MIN_REFERENCE_SIGNAL * brightest_signal, brightest_mjd
    )


def _scan_redshifts(
    batch: RedshiftBatch, pilot: RedshiftNodes, config: RedshiftSamplerConfig
) -> RedshiftNodes:
    is_pilot_enough = config.node_count <= pilot.z.shape[1]
    z = pilot.z if is_pilot_enough else make_initial_redshifts(batch, config.node_count)
    nodes = solve_nodes(batch, z, config.steps, pilot.interpolate_nodes(z))
    for count in config.bisection_counts:
        nodes = bisect_nodes(batch, nodes, count, config.steps)
    return nodes


def _propose_blocks(
    batch: RedshiftBatch, nodes: RedshiftNodes, histogram: RedshiftHistogram, count: int
) -> tuple[RedshiftNodes, Tensor]:
    """`count` blocks at even quantiles of z, and log p(z, t0) − log q(z, t0) (B, count) at each."""
    width = histogram.edges.diff()
    mass = (PROPOSAL_TEMPERATURE * histogram.density.log() + width.log()).softmax(1)
    position, cell_mass = invert_histogram_cdf(
        mass, make_midpoints(count, mass).repeat(len(mass), 1)
    )
    position = position.nan_to_num() * mass.shape[1]
    cell = position.long().clamp(0, mass.shape[1] - 1)
    cell_width = width.gather(1, cell)
    blocks = nodes.interpolate_nodes(
        histogram.edges.gather(1, cell) + (position - cell) * cell_width
    )
    log_ratio = (batch.prior.compute_log_density(blocks.z) - (cell_mass / cell_width).log()).float()
    if batch.data.settings.fix_t0:
        return blocks, log_ratio

    block_index = torch.arange(count, device=mass.device)
    ranks = (batch.data.noise[:, 1:2] + GOLDEN_FRACTION * block_index).frac().argsort(1).argsort(1)
    score = torch.special.ndtri((ranks + 0.5) / count)
    sigma = PEAK_WIDENING * blocks.peak_sigma
    peak = blocks.peak + sigma * score
    is_in_prior = peak.abs() < 2 * T0_PRIOR_DAYS * batch.data.time_dilation[:, None]
    log_ratio = (log_ratio + 0.5 * score**2 + sigma.log()).where(is_in_prior, -math.inf)
    return replace(blocks, peak=peak), log_ratio


def _draw_samples(
    rows: Tensor, batch: RedshiftBatch, nodes: RedshiftNodes, config: RedshiftSamplerConfig
) -> RedshiftSamples:
    histogram = RedshiftHistogram.from_nodes(nodes, batch.prior)
    blocks, log_ratio = _propose_blocks(batch, nodes, histogram, config.block_count)
    block_batch = batch.build_batch(blocks.z)
    # A block's noise is its supernova's, rotated, so that blocks take different Sobol points.
    noise = batch.data.noise[:, None]
    block_index = torch.arange(1, config.block_count + 1, device=noise.device)[:, None]
    block_batch = replace(
        block_batch, noise=(noise + block_index * noise.flip(2)).frac().flatten(0, 1)
    )

    shift = (blocks.peak / (1 + blocks.z)).float().reshape(-1, 1)
    start = blocks.mean.flatten(0, 1)[:, None]
    # A block's largest array has an element for each observation, wavelength node and feature.
    block_size = block_batch.snr.shape[1] * block_batch.flux_model.knot_slopes[0, 0].numel()
    chunk_size = CHUNK_SCALE * MAX_TEMPORARY_ELEMENTS[shift.device.type] // block_size
    chunks = [
        _sample_blocks(block_batch[chunk], shift[chunk], start[chunk], config)
        for chunk in split_range(len(shift), chunk_size)
    ]
    u, log_weights = (
        torch.cat(parts)[:, 0].unflatten(0, blocks.z.shape) for parts in zip(*chunks, strict=True)
    )
    weights, khat = smooth_weights((log_weights + log_ratio[..., None]).flatten(1))

    distance_offset, distance_scale = batch.compute_distance_prior(blocks.z[..., None])
    u[:, :, batch.data.layout.indices["Ds"]].mul_(distance_scale).add_(distance_offset)
    block_weights = weights.view_as(log_weights).sum(2)
    checks = {"khat": khat, "ess": compute_ess(weights)}
    checks |= _check_redshift(histogram, blocks.z, block_weights)
    shift = blocks.peak / batch.data.time_dilation[:, None].float()
    return RedshiftSamples(
        rows, batch.data, u, shift, weights.view_as(log_weights), checks, z=blocks.z
    )


def _sample_blocks(
    blocks: Batch, shift: Tensor, start: Tensor, config: RedshiftSamplerConfig
) -> tuple[Tensor, Tensor]:
    """`importance_sample` from each row's own Gaussian, solved at its `shift` from `start`."""
    gaussians = run_gauss_newton(blocks, shift, max(config.steps // 2, 1), start)
    proposal = Proposal(shift, torch.ones_like(shift), *gaussians.compute_centre_and_scale())
    return importance_sample(blocks, proposal, config.draws_per_block)


def _check_redshift(
    histogram: RedshiftHistogram, z: Tensor, block_weights: Tensor
) -> dict[str, Tensor]:
    """Compare the draws with the scan, which k-hat cannot do: it sees only the proposed z."""
    scan_mean, scan_sigma = compute_moments(histogram.centres, histogram.mass)
    mean, sigma = compute_moments(z, block_weights)
    is_resolved = (
        ((mean - scan_mean).abs() < MAX_MEAN_MISMATCH * scan_sigma)
        & ((sigma / scan_sigma - 1).abs() < MAX_WIDTH_MISMATCH)
        & (compute_ess(block_weights) > MIN_BLOCK_EFFICIENCY * z.shape[1])
    )
    return {
        "z_resolved": is_resolved,
        "z_second_mode_mass": histogram.compute_second_mode_mass(),
        "z_upper_limit": histogram.edges[:, -1],
    }


WITH_REDSHIFT = InferenceMethod(
    sample_with_redshift,
    batch_scale=0.36,
    stores_draws=False,
    pack=RedshiftBatch.from_survey,
    choose_orders=choose_table_orders,
)
WITH_REDSHIFT_FOR_DRAWS = replace(
    WITH_REDSHIFT,
    sample=partial(sample_with_redshift, configs=REDSHIFT_DRAW_CONFIGS),
    batch_scale=0.12,
)
