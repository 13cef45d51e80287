"""The forward model: from parameters to fluxes, for a batch of supernovae.

Shapes throughout: B supernovae, T trial peak times, N observations, K wavelength nodes per band,
F features (`Parameters.features`) and S draws.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from bayesn_core.model.bandpass import Bandpass
from bayesn_core.model.cosmology import FIDUCIAL
from bayesn_core.model.parameters import Parameters
from bayesn_core.model.quadrature import (
    choose_order,
    compute_gauss_nodes,
    locate_redshift,
    tabulate_weights,
)
from bayesn_core.model.sed import (
    FIRST_PHASE,
    LAST_PHASE,
    compute_dimming,
    compute_surfaces,
    locate_template_day,
)
from bayesn_core.model.splines import compute_spline_basis
from bayesn_core.model.trained_model import Model
from bayesn_core.tensor_ops import (
    TensorBatch,
    cache_tensors,
    get_constant,
    sum_table_rows,
    sum_weighted,
)

DEFAULT_ORDER = 5  # a margin for strong dust, where the precision of the data is not known
DAYS = LAST_PHASE - FIRST_PHASE + 1
LOG2_E = 1 / math.log(2)  # torch's exp2 is four times faster than its exp on AMD processors


@dataclass(frozen=True)
class FluxDesign(TensorBatch):
    """Fluxes at given phases, as Σₖ wₖ exp(aₖ·x). The slopes a are factored.

    x is the features, less the `origin` that `FluxModel.build_design` was given.
    """

    weights: Tensor  # w: (B, T, N, K)
    basis: Tensor  # (B, T, N, phase knots): interpolates in time
    slot: Tensor  # (B, N): which of the supernova's bands each observation is in
    knot_slopes: Tensor  # a at the knots: (B, bands × phase knots, K, F)

    def select_shifts(self, shifts: slice) -> FluxDesign:
        """The design at some of the T trial peaks."""
        return replace(self, weights=self.weights[:, shifts], basis=self.basis[:, shifts])

    def compute_slopes(self) -> Tensor:
        """a, of shape (B, T, N, K, F)."""
        return _interpolate_in_phase(self.basis, self.slot, self.knot_slopes[:, None])

    def compute_flux(self, x: Tensor) -> Tensor:
        """Fluxes (B, T, N, S) for features (B, T or 1, F, S), in the cheaper order."""
        basis = self.basis * LOG2_E
        if x.shape[-1] >= x.shape[-2]:
            slopes = _interpolate_in_phase(basis, self.slot, self.knot_slopes[:, None])
            exponent = slopes.flatten(2, 3) @ x
        else:
            at_knots = torch.einsum("bjkf,btfs->btjks", self.knot_slopes, x)
            exponent = _interpolate_in_phase(basis, self.slot, at_knots)
        return sum_weighted(self.weights, exponent.exp2_().reshape(*self.weights.shape, -1))

    def compute_origin_flux(self) -> Tensor:
        """Fluxes (B, T, N) at x = 0."""
        return self.weights @ get_constant((1.0,) * self.weights.shape[-1], self.weights)

    def compute_origin_jacobian(self) -> Tensor:
        """The derivative (B, T, N, F) of the fluxes in x, at x = 0. It never stores the slopes."""
        *shape, order = self.weights.shape
        supernova_count, row_count, _, feature_count = self.knot_slopes.shape
        knot_count, device = self.basis.shape[-1], self.slot.device
        repeats = torch.arange(math.prod(shape), dtype=torch.int32, device=device)[:, None]
        products = sum_table_rows(
            self.basis.reshape(-1, knot_count),
            repeats.expand(-1, order).flatten(),
            self.weights[..., None],
        )
        index = torch.arange(supernova_count * row_count * order, dtype=torch.int32, device=device)
        band_rows = index.view(-1, knot_count, order).mT.flatten(1)
        rows = _select_band_rows(band_rows, self.slot, 1, shape[1])
        table = self.knot_slopes.reshape(-1, feature_count)
        return sum_table_rows(table, rows, products.flatten(3))


@dataclass(frozen=True)
class FluxModel(TensorBatch):
    """What depends only on each supernova's bands, redshift and Milky Way dust, tabulated once."""

    model: Model
    slot: Tensor  # (B, N): which of the supernova's bands each observation is in
    table: Tensor  # (B, bands × days, K): quadrature weights at Ds = Ds_centre
    knot_mean: Tensor  # (B, bands × phase knots, K)
    knot_slopes: Tensor  # (B, bands × phase knots, K, F)
    Ds_centre: Tensor  # (B,): μ(z_helio), so that single precision suffices for the rest
    rest_wave: Tensor  # (B, bands): each band's central wavelength in the rest frame, in Å
    order: Tensor  # (B, bands): each band's node count; any further nodes have zero weight
    is_clamped: bool = False  # whether W stays level beyond its phase knots

    @property
    def slot_count(self) -> int:
        """The largest number of bands of one supernova."""
        return self.knot_mean.shape[1] // len(self.model.phase_knots)

    @classmethod
    def tabulate(
        cls,
        model: Model,
        bands: tuple[Bandpass, ...],
        band: np.ndarray,
        z: np.ndarray,
        mwebv: np.ndarray,
        *,
        free_rv: bool = False,
        order: int | np.ndarray | None = None,
        is_clamped: bool = False,
        dtype: torch.dtype = torch.float64,
        device: str = "cpu",
    ) -> FluxModel:
        """Tabulate the band integrals of B supernovae.

        Args:
            model: the trained model.
            bands, band: the filter curves, and each observation's index (B, N) among them.
            z, mwebv: each supernova's heliocentric redshift and Milky Way E(B−V).
            free_rv: whether parameters bring their own R_V, instead of the model's.
            order: the wavelength nodes of all bands, or of each observation's (B, N). By default,
                enough for 0.76 mmag.
            is_clamped: hold W level beyond the phase knots, instead of continuing it linearly.
            dtype, device: of the tensors.
        """
        supernova_index = np.arange(len(z))[:, None]
        is_observed = np.zeros((len(z), len(bands)), bool)
        is_observed[supernova_index, band] = True
        slot = (is_observed.cumsum(1) - 1)[supernova_index, band]
        # Spare slots repeat the first band.
        slot_band = np.repeat(band[:, :1], is_observed.sum(1).max(), axis=1)
        slot_band[supernova_index, slot] = band

        block, row = locate_redshift(z)
        if order is None:
            pairs = find_distinct_tables(bands, slot_band, block[:, None])[0]
            order = max(DEFAULT_ORDER, *(choose_order(model, *pair) for pair in pairs))
        orders = np.broadcast_to(order, band.shape)
        slot_order = np.repeat(orders[:, :1], slot_band.shape[1], axis=1)
        slot_order[supernova_index, slot] = orders
        width = int(slot_order.max())
        pairs, pair_index = find_distinct_tables(
            bands, slot_band, block[:, None] * (width + 1) + slot_order
        )
        keys = [(curve, *divmod(key, width + 1)) for curve, key in pairs]

        def to_tensor(values: object, dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        tables = torch.stack([_load_weights(*key, width, dtype, device) for key in keys])
        lower_row = to_tensor(pair_index * tables.shape[1] + row.astype(int)[:, None], torch.long)
        rows = tables.view(-1, DAYS * width)
        fraction = to_tensor(row % 1, dtype)[:, None, None]
        table = embedding(lower_row, rows).lerp_(embedding(lower_row + 1, rows), fraction)

        nodes = [np.resize(compute_gauss_nodes(curve, count), width) for curve, _, count in keys]
        wave = to_tensor(np.array(nodes)[pair_index])
        Ds_centre = to_tensor(FIDUCIAL.distmod(z))
        scale = compute_dimming(
            model, wave, to_tensor(mwebv)[:, None, None], Ds_centre[:, None, None]
        )
        table *= scale.to(dtype).repeat(1, 1, DAYS)
        mean, slopes = compute_surfaces(
            model, wave / to_tensor(1 + z)[:, None, None], free_rv, dtype
        )
        return cls(
            model,
            to_tensor(slot, torch.long),
            table.view(len(z), -1, width),
            mean.transpose(2, 3).flatten(1, 2),
            slopes.transpose(2, 3).flatten(1, 2),
            Ds_centre,
            to_tensor(np.array([curve.centre for curve in bands])[slot_band] / (1 + z[:, None])),
            to_tensor(slot_order, torch.long),
            is_clamped,
        )

    def build_design(
        self, phase: Tensor, origin: Tensor | None = None, scale: Tensor | float = 1.0
    ) -> FluxDesign:
        """The model at rest-frame phases (B, T, N). It has a gradient in them.

        Args:
            phase: the phases.
            origin: the features (B, T or 1, F) about which to expand. By default, zero.
            scale: a factor (B, 1, N) on each flux.
        """
        supernova_count, row_count, order = self.table.shape
        day, fraction = locate_template_day(phase)
        first = torch.arange(0, supernova_count * row_count, row_count, device=phase.device)
        index = day.add_(first.view(-1, 1, 1).add(self.slot[:, None], alpha=DAYS)).int()
        later_weight = fraction * scale
        weights = sum_table_rows(
            self.table.reshape(-1, order),
            torch.stack([index, index + 1], -1).flatten(),
            torch.stack([scale - later_weight, later_weight], -1),
        )

        knots = self.model.phase_knots
        basis = compute_spline_basis(
            knots, phase.clamp(knots[0], knots[-1]) if self.is_clamped else phase
        )
        if origin is None:
            at_knots = self.knot_mean * LOG2_E
        else:
            mean = self.knot_mean.reshape(supernova_count, 1, -1)
            slopes = self.knot_slopes.flatten(1, 2).mT
            at_knots = torch.baddbmm(mean, origin, slopes, beta=LOG2_E, alpha=LOG2_E)
        at_knots = at_knots.reshape(supernova_count, -1, *self.knot_mean.shape[1:])
        warp = _interpolate_in_phase(basis, self.slot, at_knots).exp2_()
        return FluxDesign(weights * warp, basis, self.slot, self.knot_slopes)

    def compute_flux(self, parameters: Parameters, phase: Tensor) -> Tensor:
        """FLUXCAL (..., B, N) for parameters (..., B), at phases (B, N) or (..., B, N)."""
        x = parameters.compute_features(self.Ds_centre).to(phase.dtype)
        shape = (*x.shape[:-1], phase.shape[-1])
        x = x.reshape(-1, *x.shape[-2:]).transpose(0, 1)
        if phase.ndim == 2:
            flux = self.build_design(phase[:, None]).compute_flux(x.mT[:, None])[:, 0].mT
        else:
            phases = phase.expand(shape).reshape(-1, *shape[-2:]).transpose(0, 1)
            flux = self.build_design(phases).compute_flux(x[..., None])[..., 0]
        return flux.transpose(0, 1).reshape(shape)


@cache_tensors
def _load_weights(
    band: Bandpass, block: int, order: int, width: int, dtype: torch.dtype, device: str
) -> Tensor:
    """`tabulate_weights`, padded to `width` nodes, and kept on the device for later batches."""
    weights = torch.tensor(tabulate_weights(band, order, block), dtype=dtype, device=device)
    return pad(weights, (0, width - order))


def _interpolate_in_phase(basis: Tensor, slot: Tensor, at_knots: Tensor) -> Tensor:
    """Interpolate each observation's band: (B, T or 1, bands × knots, ...) to (B, T, N, ...)."""
    supernova_count, table_count, row_count, *rest = at_knots.shape
    total = supernova_count * table_count * row_count
    band_rows = torch.arange(total, dtype=torch.int32, device=slot.device).view(-1, basis.shape[-1])
    table = at_knots.reshape(total, -1)
    if basis.requires_grad or table.requires_grad:
        rows = _select_band_rows(band_rows, slot, table_count, table_count)
        by_observation = table[rows].view(supernova_count, table_count, *basis.shape[2:], -1)
        values = torch.einsum("btnj,btnjw->btnw", basis, by_observation)
    else:
        rows = _select_band_rows(band_rows, slot, table_count, basis.shape[1])
        values = sum_table_rows(table, rows, basis)
    return values.reshape(*basis.shape[:3], *rest)


def _select_band_rows(
    band_rows: Tensor, slot: Tensor, table_count: int, shift_count: int
) -> Tensor:
    """Flattened rows (B, T, N, R) by observation, of `band_rows` (B × tables × bands, R)."""
    total, supernova_count = band_rows.shape[0], slot.shape[0]
    first = torch.arange(0, total, total // (supernova_count * table_count), device=slot.device)
    band = slot[:, None] + first.view(supernova_count, table_count, 1)
    return band_rows.index_select(0, band.expand(-1, shift_count, -1).flatten()).flatten()


def find_distinct_tables(
    bands: tuple[Bandpass, ...], band: np.ndarray, block: np.ndarray
) -> tuple[list[tuple[Bandpass, int]], np.ndarray]:
    """The distinct (band, redshift block) pairs among these, and each element's index in them."""
    key = block * len(bands) + band
    is_present = np.bincount(key.ravel()) > 0
    pairs = [(bands[k % len(bands)], k // len(bands)) for k in np.flatnonzero(is_present).tolist()]
    return pairs, (is_present.cumsum() - 1)[key]
