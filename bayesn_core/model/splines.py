"""Natural cubic splines as matrices."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bayesn_core.tensor_ops import cache_tensors


def compute_spline_basis(knots: tuple[float, ...], x: Tensor) -> Tensor:
    """J of shape (*x.shape, knots), such that J @ y is the natural cubic spline through y at x.

    The spline is a + b x + Σⱼ cⱼ |x − knotⱼ|³ with Σ cⱼ = Σ cⱼ knotⱼ = 0, which is linear outside
    the knots. This form needs no search for x's interval, and has a gradient in x.
    """
    centres, solution = _solve_coefficients(knots, x.dtype, x.device)
    unit = ((x - knots[0]) / (knots[-1] - knots[0])).reshape(1, -1)
    terms = torch.cat([(unit - centres).abs().pow(3), unit, torch.ones_like(unit)])
    return (terms.T @ solution).view(*x.shape, len(knots))


@cache_tensors
def _solve_coefficients(
    knots: tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    n = len(knots)
    centres = (np.array(knots) - knots[0]) / (knots[-1] - knots[0])
    linear = np.column_stack([centres, np.ones(n)])
    cubes = np.abs(centres[:, None] - centres) ** 3
    solution = np.linalg.inv(np.block([[cubes, linear], [linear.T, np.zeros((2, 2))]]))[:, :n]
    return [torch.tensor(part, dtype=dtype, device=device) for part in (centres[:, None], solution)]
