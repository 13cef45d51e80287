"""The spectral energy distribution: Hsiao's template, and how BayeSN's parameters warp it."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor

from bayesn_core.constants import DATA_DIRECTORY, GAMMA
from bayesn_core.model.dust import (
    MILKY_WAY_RV,
    compute_dust_terms,
    compute_extinction,
)
from bayesn_core.model.parameters import Parameters
from bayesn_core.model.splines import compute_spline_basis
from bayesn_core.model.trained_model import Model
from bayesn_core.tensor_ops import cache_tensors

FIRST_PHASE, LAST_PHASE = -19, 85  # the template's, one day apart


def compute_surfaces(
    model: Model, wave: Tensor, free_rv: bool, dtype: torch.dtype = torch.float64
) -> tuple[Tensor, Tensor]:
    """How log SED departs from the template at these rest wavelengths, at each phase knot.

    Returns its mean, of shape (*wave.shape, phase knots), and its slope in each of
    `Parameters.features`, which adds a last dimension. M0 is left out. Distance and dust do not
    vary with phase, and a spline through equal values is constant.
    """
    dust = compute_dust_terms(wave) if free_rv else compute_extinction(wave, model.RV)[..., None]
    basis = compute_spline_basis(model.wave_knots, wave)
    terms = (-GAMMA * torch.cat([basis, torch.ones_like(wave)[..., None], dust], -1)).to(dtype)
    mean, slopes = _tabulate_coefficients(model, 1 + dust.shape[-1], dtype, wave.device)
    return terms @ mean, torch.tensordot(terms, slopes, 1)


@cache_tensors
def _tabulate_coefficients(
    model: Model, steady_count: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The mean's and the slopes' coefficients, of the wavelength basis and `steady_count` terms."""
    mean = np.pad(model.W0, [(0, steady_count), (0, 0)])
    slopes = np.pad(model.components, [(0, steady_count), (0, 0), (0, steady_count)])
    slopes[-steady_count:, :, -steady_count:] = np.eye(steady_count)[:, None]
    return (
        torch.tensor(mean, dtype=dtype, device=device),
        torch.tensor(slopes, dtype=dtype, device=device),
    )


def compute_dimming(model: Model, wave: Tensor, mwebv: Tensor, Ds: Tensor | float) -> Tensor:
    """The factor from M0, a distance modulus, and Milky Way dust at these observed wavelengths."""
    milky_way = MILKY_WAY_RV * mwebv * compute_extinction(wave, MILKY_WAY_RV)
    return torch.exp(-GAMMA * (model.M0 + Ds + milky_way))


@cache
def _load_template() -> tuple[np.ndarray, np.ndarray]:
    with np.load(DATA_DIRECTORY / "hsiao.npz") as hsiao:
        return hsiao["wave"].astype(float), hsiao["flux"].astype(float)


def interpolate_template(wave: np.ndarray) -> np.ndarray:
    """Hsiao et al.'s (2007) mean spectrum on each day from −19 to 85, of shape (105, wave)."""
    grid, flux = _load_template()
    return np.array([np.interp(wave, grid, day, left=0, right=0) for day in flux])


def locate_template_day(phase: Tensor) -> tuple[Tensor, Tensor]:
    """The template's row at or before each phase, and the fraction of a day since."""
    days = (phase - FIRST_PHASE).clamp(0, LAST_PHASE - FIRST_PHASE)
    row = days.detach().nan_to_num().floor().clamp(max=LAST_PHASE - FIRST_PHASE - 1)
    return row.long(), days - row


def compute_spectrum(
    model: Model,
    parameters: Parameters,
    phase: Tensor,
    wave: Tensor,
    z: float = 0.0,
    mwebv: float = 0.0,
) -> Tensor:
    """Observed flux density in erg/s/cm²/Å, of shape (*parameters' shape, phase, wave).

    `wave` is in observed Å. `phase` is in rest-frame days, and may also have the parameters' shape
    before its own.
    """
    rest = wave / (1 + z)
    row, fraction = locate_template_day(phase)
    days = wave.new_tensor(interpolate_template(rest.cpu().numpy()))
    mean, slopes = compute_surfaces(model, rest, parameters.RV is not None)
    at_knots = mean + torch.einsum("wtf,...f->...wt", slopes, parameters.compute_features())
    warp = torch.exp(compute_spline_basis(model.phase_knots, phase) @ at_knots.mT)
    scale = compute_dimming(model, wave, wave.new_tensor(mwebv), 0.0) / (1 + z)
    return torch.lerp(days[row], days[row + 1], fraction[..., None]) * warp * scale
