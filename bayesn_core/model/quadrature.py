"""Band integrals on a few wavelengths.

A flux is ∫ Hsiao(t, λ/(1+z)) g(λ) T(λ) λ dλ / (1+z), where g holds everything that is smooth in
λ: the splines, and both kinds of dust. Replace g by its polynomial through the K Gauss nodes λₖ
of the filter. Then flux = Σₖ wₖ(t, z) g(λₖ), and the weights wₖ carry all the spectral lines.
They depend on no model and no parameter, so they are tabulated by day and by ln(1 + z).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from bayesn_core.model.bandpass import MAX_WAVELENGTH, Bandpass
from bayesn_core.model.parameters import Parameters
from bayesn_core.model.sed import FIRST_PHASE, compute_surfaces, interpolate_template
from bayesn_core.model.splines import compute_spline_basis
from bayesn_core.model.trained_model import Model

STEP = 0.001  # in ln λ, and so in ln(1 + z): a redshift slides the template by whole steps
BLOCK = 64  # redshift steps tabulated at a time
ORDERS = (2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24)
MIN_TOLERANCE = 7e-4  # relative error in flux: 0.76 mmag
_LATTICE = np.exp(np.arange(np.log(50), np.log(MAX_WAVELENGTH) + 2 * STEP, STEP))  # Å


def locate_redshift(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each redshift's block of the tables, and its fractional row within that block."""
    block, row = np.divmod(np.log1p(z) / STEP, BLOCK)
    return block.astype(int), row


@lru_cache(256)
def compute_gauss_nodes(band: Bandpass, order: int) -> np.ndarray:
    """The wavelengths (Å) of the Gauss rule for the weight T(λ) λ, by Lanczos iteration."""
    wave, weight = band.photons
    vectors = np.sqrt(weight.clip(min=0) / weight.clip(min=0).sum())[None]
    for _ in range(order - 1):
        next_vector = (wave - band.centre) * vectors[-1]
        for _ in range(2):  # once leaves rounding errors that grow
            next_vector -= vectors @ next_vector @ vectors
        vectors = np.vstack([vectors, next_vector / np.linalg.norm(next_vector)])
    return np.linalg.eigvalsh(vectors * wave @ vectors.T)


@lru_cache(512)
def tabulate_weights(band: Bandpass, order: int, block: int) -> np.ndarray:
    """wₖ in FLUXCAL, of shape (BLOCK + 1 redshifts, 105 days, order)."""
    span, photons = _bin_photons(band)
    steps = block * BLOCK + np.arange(BLOCK + 1)
    windows = sliding_window_view(_tabulate_template(), len(photons), axis=1).swapaxes(0, 1)
    spectra = windows[span.start - steps[-1] : span.start - steps[0] + 1][::-1]
    weights = spectra @ (photons[:, None] * _compute_lagrange_basis(band, order))
    return weights * band.calibration * np.exp(-STEP * steps)[:, None, None]


@lru_cache(16_384)
def choose_order(model: Model, band: Bandpass, block: int, tolerance: float = MIN_TOLERANCE) -> int:
    """The fewest nodes whose relative error is below `tolerance` in this `block` of redshifts."""
    measure_error = _build_error_function(model, band, block)
    return next((order for order in ORDERS if measure_error(order) < tolerance), ORDERS[-1])


@lru_cache(256)
def _build_error_function(model: Model, band: Bandpass, block: int) -> Callable[[int], float]:
    """From an order to its worst error against the full integral, over varied supernovae."""
    span, photons = _bin_photons(band)
    low, high = np.log1p(np.maximum(model.get_redshift_range(band), 0)) / STEP
    steps = np.clip((block + np.array([0, 0.5, 1])) * BLOCK, low, high).round().astype(int)
    days = np.arange(model.phase_knots[0], model.phase_knots[-1] + 1, 5).clip(-10, 60).astype(int)
    spectra = _tabulate_template()[days - FIRST_PHASE]
    photon_spectra = np.array([spectra[:, span.start - n : span.stop - n] * photons for n in steps])

    trials = np.random.default_rng(0).standard_normal((8, model.n_nu + 1))
    nu, theta = torch.from_numpy(trials[:, 1:]), torch.from_numpy(np.linspace(-2.0, 2.5, 8))
    features = Parameters(
        0 * theta, theta, torch.from_numpy(trials[:, 0]).abs(), nu
    ).compute_features()
    basis = compute_spline_basis(model.phase_knots, torch.from_numpy(days.astype(float)))

    def integrate_bands(wave: np.ndarray, weights: np.ndarray) -> np.ndarray:
        mean, slopes = compute_surfaces(
            model, torch.from_numpy(np.exp(-STEP * steps)[:, None] * wave), False
        )
        warp = torch.exp(basis @ (mean[..., None] + slopes @ features.T))
        return np.einsum("zdw,zwds->zds", weights, warp.numpy())

    exact = integrate_bands(_LATTICE[span], photon_spectra)

    @cache
    def measure_error(order: int) -> float:
        approximate = integrate_bands(
            compute_gauss_nodes(band, order), photon_spectra @ _compute_lagrange_basis(band, order)
        )
        return float(np.abs(approximate / exact - 1).max())

    return measure_error


@cache
def _tabulate_template() -> np.ndarray:
    return interpolate_template(_LATTICE)


@lru_cache(256)
def _bin_photons(band: Bandpass) -> tuple[slice, np.ndarray]:
    """The band's photon weights, shared linearly between the lattice's points."""
    wave, weight = band.photons
    index, fraction = np.divmod(np.log(wave / _LATTICE[0]) / STEP, 1)
    first = int(index[0])
    index = index.astype(int) - first
    shares = np.concatenate([weight * (1 - fraction), weight * fraction])
    photons = np.bincount(np.concatenate([index, index + 1]), shares)
    return slice(first, first + len(photons)), photons


def _compute_lagrange_basis(band: Bandpass, order: int) -> np.ndarray:
    """The polynomials that are 1 at one node and 0 at the rest, on the band's lattice points."""
    nodes, is_other = compute_gauss_nodes(band, order), ~np.eye(order, dtype=bool)
    offsets = _LATTICE[_bin_photons(band)[0], None, None] - nodes
    gaps = np.where(is_other, nodes[:, None] - nodes, 1)
    return np.where(is_other, offsets / gaps, 1).prod(-1)
