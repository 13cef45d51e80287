"""The Fitzpatrick (1999) dust law ξ(λ; R_V) = A_λ / A_V, with a gradient in R_V.

Every knot of the law's spline, and its ultraviolet formula, is a polynomial in R_V and 1/R_V. So
ξ(λ; R_V) = Σₚ Cₚ(λ) R_Vᵖ exactly, and the wavelength part can be tabulated before R_V is known.
"""

from __future__ import annotations

import torch
from torch import Tensor

from bayesn_core.model.splines import compute_spline_basis
from bayesn_core.tensor_ops import cache_tensors, get_constant

RV_POWERS = (-2, -1, 0, 1, 2, 3)
MILKY_WAY_RV = 3.1

_KNOTS = (0.0, *(1e4 / wave for wave in (26500, 12200, 6000, 5470, 4670, 4110, 2700, 2600)))  # 1/µm
# A_λ / A_V at the first seven knots, by power of R_V, as in the author's FM_UNRED.
_OPTICAL = (
    (0, 0, 0, 0, 0, 0),
    (0, 0, 0.26469 / 3.1, 0, 0, 0),
    (0, 0, 0.82925 / 3.1, 0, 0, 0),
    (0, -0.422809, 1.00270, 2.13572e-4, 0, 0),
    (0, -5.13540e-2, 1.00216, -7.35778e-5, 0, 0),
    (0, 0.700127, 1.00184, -3.32598e-5, 0, 0),
    (0, 1.19456, 1.01707, -5.46959e-3, 7.97809e-4, -4.45636e-5),
)


def compute_extinction(wave: Tensor, RV: Tensor | float) -> Tensor:
    """A_λ / A_V at wavelengths in Å. `RV` broadcasts against `wave`."""
    RV = torch.as_tensor(RV, dtype=wave.dtype, device=wave.device)
    return (compute_dust_terms(wave) * compute_rv_powers(RV)).sum(-1)


def compute_rv_powers(RV: Tensor, dim: int = -1) -> Tensor:
    """R_Vᵖ for each of `RV_POWERS`, along a new dimension."""
    exponents = get_constant(RV_POWERS, RV).view(-1, *[1] * (RV.ndim - dim % (RV.ndim + 1)))
    return (RV.log2().unsqueeze(dim) * exponents).exp2_()


def compute_dust_terms(wave: Tensor) -> Tensor:
    """Cₚ(λ), of shape (*wave.shape, 6)."""
    x = 1e4 / wave
    optical = compute_spline_basis(_KNOTS, x) @ _tabulate_knots(x.dtype, x.device)
    return torch.where(x[..., None] > _KNOTS[-2], _compute_ultraviolet_terms(x), optical)


@cache_tensors
def _tabulate_knots(dtype: torch.dtype, device: torch.device) -> Tensor:
    optical = torch.tensor(_OPTICAL, dtype=dtype, device=device)
    return torch.cat([optical, _compute_ultraviolet_terms(optical.new_tensor(_KNOTS[-2:]))])


def _compute_ultraviolet_terms(x: Tensor) -> Tensor:
    """ξ = 1 + (c₁ + c₂ x + bump + rise) / R_V; c₂ = 4.717/R_V − 0.824, c₁ = 2.030 − 3.007 c₂."""
    bump = 3.23 * x**2 / ((x**2 - 4.596**2) ** 2 + (0.99 * x) ** 2)
    far = (x - 5.9).clamp(min=0)
    rise = 0.41 * (0.5392 * far**2 + 0.05644 * far**3)
    zero = torch.zeros_like(x)
    inverse = 2.030 - 0.824 * (x - 3.007) + bump + rise
    return torch.stack([4.717 * (x - 3.007), inverse, zero + 1, zero, zero, zero], -1)
