"""The peak time is the one non-Gaussian dimension: solve on a grid, and weigh by evidence."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from bayesn_core.inference.batch import Batch
from bayesn_core.inference.fast.gauss_newton import Gaussians, run_gauss_newton
from bayesn_core.inference.fast.proposal import Proposal
from bayesn_core.stats.importance import compute_moments, invert_histogram_cdf, make_midpoints
from bayesn_core.tensor_ops import TensorBatch, cache_tensors

LOG_EVIDENCE_CUTOFF = 8.0  # nodes this far below the best are not refined
MAX_BOUNDARY_MASS = 0.003  # the largest share of the evidence within one node of a grid's end
TEMPERING = 0.64  # peaks are proposed from evidence^TEMPERING, which is a quarter wider
CELL_COUNT = 192  # cells on which the evidence is interpolated


@dataclass(frozen=True)
class GridChecks(TensorBatch):
    """What a grid says of the peak's posterior (B,). k-hat cannot detect a misplaced grid."""

    mean: Tensor
    width: Tensor
    is_resolved: Tensor  # the nodes are close enough, and reach the tails or the prior's limits
    is_bounded: Tensor  # the posterior does not reach the prior's limits


def make_even_grid(low: Tensor, high: Tensor, node_count: int) -> Tensor:
    """`node_count` peaks (B, T) from `low` to `high` (B,)."""
    fraction = torch.linspace(0, 1, node_count, dtype=low.dtype, device=low.device)
    return torch.lerp(low[:, None], high[:, None], fraction)


def refine_grid(batch: Batch, grid: Gaussians, limit: Tensor, step_count: int) -> Gaussians:
    """Solve on as many new nodes, which span the old ones that matter and one more at each end."""
    shift, node_count = grid.shift, grid.shift.shape[1]
    matters = grid.log_evidence >= grid.log_evidence.amax(1, keepdim=True) - LOG_EVIDENCE_CUTOFF
    spacing = shift[:, 1] - shift[:, 0]
    low = (shift.where(matters, torch.inf).amin(1) - spacing).maximum(-limit)
    high = (shift.where(matters, -torch.inf).amax(1) + spacing).minimum(limit)
    nodes = make_even_grid(low, high, node_count)
    position = (nodes - shift[:, :1]) / spacing[:, None]
    start = compute_lagrange_weights(position, node_count) @ grid.mean
    return run_gauss_newton(batch, nodes, step_count, start)


def compute_peak_density(shift: Tensor, log_evidence: Tensor) -> tuple[Tensor, Tensor]:
    """The centres of `CELL_COUNT` cells across an even grid, and their log probabilities."""
    fraction, interpolation = _tabulate_cells(shift.shape[1], shift.dtype, shift.device)
    relative = (log_evidence - log_evidence.amax(1, keepdim=True)).clamp(min=-1e6)
    cells = torch.lerp(shift[:, :1], shift[:, -1:], fraction)
    return cells, (relative @ interpolation.T).log_softmax(1)


def check_grid(grid: Gaussians, limit: Tensor) -> GridChecks:
    """Test a grid within a prior that reaches `limit` (B,) days on either side."""
    cells, log_mass = compute_peak_density(grid.shift, grid.log_evidence)
    mass, node_count = log_mass.exp(), grid.shift.shape[1]
    mean, width = compute_moments(cells, mass)
    spacing = grid.shift[:, 1] - grid.shift[:, 0]
    is_heavy = mass[:, :: CELL_COUNT - 1] * (CELL_COUNT / node_count) > MAX_BOUNDARY_MASS
    is_at_limit = grid.shift[:, :: node_count - 1].abs() > limit[:, None] - 1e-3
    # Nodes that are further apart than this may span a second mode.
    is_resolved = (spacing < 2.2 * width + 0.3) & ~(is_heavy & ~is_at_limit).any(1)
    is_resolved &= grid.log_evidence.amax(1) > -1e29
    return GridChecks(mean, width, is_resolved, ~(is_heavy & is_at_limit).any(1))


def build_proposal(grid: Gaussians, block_count: int, margin: int = 0) -> Proposal:
    """Place `block_count` blocks of samples at even quantiles of the tempered evidence.

    Their Gaussians are interpolated between the grid's, which saves a factorisation for each.
    The last `margin` nodes at each end give only their means, which saves their inverses.
    """
    node_count = grid.shift.shape[1]
    if node_count == 1:
        return Proposal(grid.shift, torch.ones_like(grid.shift), *grid.compute_centre_and_scale())
    mass = (TEMPERING * compute_peak_density(grid.shift, grid.log_evidence)[1]).softmax(1)
    levels = make_midpoints(block_count, mass).repeat(len(mass), 1)
    fraction, cell_mass = invert_histogram_cdf(mass, levels)

    low, high, position = grid.shift[:, :1], grid.shift[:, -1:], fraction * (node_count - 1)
    inner = slice(margin, node_count - margin)
    centre, scale = grid.compute_centre_and_scale(inner)
    weights = compute_lagrange_weights(position - margin, node_count - 2 * margin)
    # Failed nodes carry no evidence, but their NaNs would spread through the product.
    scale = (weights @ scale.mT.flatten(2).nan_to_num_(0, 0, 0)).unflatten(2, scale.shape[2:]).mT
    days = (high - low) / (CELL_COUNT * cell_mass * block_count)
    truncation = (grid.mean[:, inner] - centre).nan_to_num_(0, 0, 0)
    centre = compute_lagrange_weights(position, node_count) @ grid.mean - weights @ truncation
    return Proposal(torch.lerp(low, high, fraction), days, centre, scale)


def compute_lagrange_weights(position: Tensor, node_count: int) -> Tensor:
    """Weights (..., nodes) of the polynomial through the nearest four of the nodes 0, 1, 2, …."""
    size = min(node_count, 4)
    position = position.nan_to_num().clamp(0, node_count - 1)[..., None]
    first = (position.floor() - 1).clamp(0, node_count - size)
    powers, coefficients = _tabulate_lagrange(size, position.dtype, position.device)
    weights = (position - first).pow(powers) @ coefficients
    index = (first + powers).long()
    return weights.new_zeros(*weights.shape[:-1], node_count).scatter_(-1, index, weights)


@cache_tensors
def _tabulate_lagrange(
    size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The powers 0 to `size` − 1, and their coefficients in each node's polynomial."""
    powers = torch.arange(size, dtype=torch.float64, device=device)
    return powers.to(dtype), torch.linalg.vander(powers).inverse().to(dtype)


@cache_tensors
def _tabulate_cells(
    node_count: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    fraction = make_midpoints(CELL_COUNT, torch.empty(0, dtype=dtype, device=device))
    return fraction, compute_lagrange_weights(fraction * (node_count - 1), node_count)
