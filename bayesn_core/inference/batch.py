"""A batch of light curves as padded tensors.

Shapes: B supernovae, N observations, T trial peak times, D coordinates of the packed vector u
(see `ParameterLayout`), F features of the flux model, and S samples.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bayesn_core.model.dust import RV_POWERS, compute_rv_powers
from bayesn_core.model.flux import FluxDesign, FluxModel
from bayesn_core.model.parameters import (
    ParameterLayout,
    Parameters,
    compute_rv,
    declare_parameters,
    transform_rv,
)
from bayesn_core.model.trained_model import Model
from bayesn_core.settings import Settings, get_phase_range
from bayesn_core.survey.batching import choose_band_orders
from bayesn_core.survey.containers import Survey
from bayesn_core.tensor_ops import TensorBatch, get_constant

MAX_TEMPORARY_ELEMENTS = {"cpu": 1_000_000, "cuda": 400_000_000}


def is_in_phase_range[Array: (Tensor, np.ndarray)](
    phase: Array, phase_range: tuple[float, float]
) -> Array:
    """Whether each `phase` is within the open interval `phase_range`."""
    return (phase > phase_range[0]) & (phase < phase_range[1])


@dataclass(frozen=True)
class PointEstimate(TensorBatch):
    """What `prepare_batch` found for each supernova: a start for samplers, and diagnostics."""

    shift: Tensor  # (B,): the peak, in rest-frame days after the reference time
    shift_err: Tensor  # (B,)
    u: Tensor  # (B, D)
    u_slope: Tensor  # (B, D): du/dshift along the posterior's ridge
    diagnostics: dict[str, Tensor]


@dataclass(frozen=True)
class Batch(TensorBatch):
    """Observations (B, N) in order of time. Padding has `inv_err` zero."""

    settings: Settings
    flux_model: FluxModel
    mjd: Tensor
    snr: Tensor  # flux / error
    inv_err: Tensor
    time_dilation: Tensor  # (B,): 1 + z
    reference_mjd: Tensor  # (B,): phases and trial peaks are counted from it; NaN if unknown
    is_user_t0: Tensor  # (B,): whether `reference_mjd` is the user's t0
    noise: Tensor  # (B, D + 2 or more): uniform numbers that depend only on the seed and the name
    estimate: PointEstimate | None = None

    @classmethod
    def from_survey(
        cls,
        survey: Survey,
        model: Model,
        settings: Settings,
        is_clamped: bool = False,
        order: int | None = None,
    ) -> Batch:
        """Pack a validated `survey`, in which every supernova has a usable observation.

        `is_clamped` holds W level beyond the knots of `model`, instead of continuing it linearly.
        `order` replaces the number of wavelength nodes that the data's precision calls for.
        """
        rows, is_real = survey.get_padded_rows(np.arange(len(survey)))
        inv_err = is_real / survey.flux_err[rows]
        z, mwebv, t0, t0_guess = (
            survey.meta[key].to_numpy(float) for key in ("z_helio", "mwebv", "t0", "t0_guess")
        )
        flux_model = FluxModel.tabulate(
            model,
            survey.bands,
            survey.band[rows],
            z,
            mwebv,
            free_rv=model.sigma_RV > 0,
            order=order or choose_band_orders(survey, model)[rows],
            is_clamped=is_clamped,
            dtype=torch.float32,
            device=settings.device,
        )
        byte_count = 2 * (declare_parameters(model).size + 2)
        keys = (f"{settings.seed} {name}".encode() for name in survey.names)
        digests = b"".join(hashlib.shake_128(key).digest(byte_count) for key in keys)
        noise = (np.frombuffer(digests, "<u2").reshape(len(z), -1) + 0.5) / 2**16
        arrays = {
            "mjd": survey.mjd[rows],
            "snr": (survey.flux[rows] * inv_err).clip(-1e30, 1e30).astype("f4"),
            "inv_err": inv_err.clip(max=1e30).astype("f4"),
            "time_dilation": 1 + z,
            "reference_mjd": np.where(np.isfinite(t0), t0, t0_guess),
            "is_user_t0": np.isfinite(t0),
            "noise": noise.astype("f4"),
        }
        tensors = {key: torch.as_tensor(x, device=settings.device) for key, x in arrays.items()}
        return cls(settings, flux_model, **tensors, estimate=None)

    def __len__(self) -> int:
        return len(self.mjd)

    @property
    def model(self) -> Model:
        return self.flux_model.model

    @property
    def layout(self) -> ParameterLayout:
        settings = self.settings
        return declare_parameters(self.model, settings.theta, settings.AV, settings.fix_t0)

    @property
    def free_rv(self) -> bool:
        return self.model.sigma_RV > 0

    @property
    def n_dim(self) -> int:
        return self.layout.size

    @property
    def is_real(self) -> Tensor:
        """(B, N): false for padding, and for observations that were left out."""
        return self.inv_err > 0

    @property
    def n_obs(self) -> Tensor:
        return self.is_real.sum(1)

    @property
    def flux(self) -> Tensor:
        """FLUXCAL (B, N), and zero for padding."""
        return (self.snr / self.inv_err).nan_to_num(0)

    @property
    def days(self) -> Tensor:
        """Rest-frame days since `reference_mjd`, in double precision."""
        return (self.mjd - self.reference_mjd[:, None]) / self.time_dilation[:, None]

    def scale_weights(self, factor: Tensor) -> Batch:
        """Divide every error by `factor` (B, N). A factor of zero leaves the observation out."""
        return replace(self, snr=self.snr * factor, inv_err=self.inv_err * factor)

    def select_epochs(
        self, reference_mjd: Tensor, phase_range: tuple[float, float] | None = None
    ) -> Batch:
        """The observations within `phase_range` (default: the fit's) of `reference_mjd` (B,)."""
        moved = replace(self, reference_mjd=reference_mjd)
        return moved.gather_observations(*moved.find_epochs(phase_range))

    def find_epochs(self, phase_range: tuple[float, float] | None = None) -> tuple[Tensor, Tensor]:
        """The columns (B, n) of the observations within `phase_range`, and which are real."""
        phase_range = phase_range or get_phase_range(self.model, self.settings)
        cumulative = (is_in_phase_range(self.days, phase_range) & self.is_real).cumsum(1)
        counts = cumulative[:, -1:]
        ranks = torch.arange(1, max(int(counts.max()), 1) + 1, device=counts.device)
        columns = torch.searchsorted(cumulative, ranks.expand(len(self), -1).contiguous())
        return columns.clamp(max=cumulative.shape[1] - 1), ranks <= counts

    def gather_observations(self, columns: Tensor, is_real: Tensor) -> Batch:
        """The observations at `columns` (B, n), with padding where `is_real` is false."""
        return replace(
            self,
            flux_model=replace(self.flux_model, slot=self.flux_model.slot.gather(1, columns)),
            mjd=self.mjd.gather(1, columns).where(is_real, self.reference_mjd[:, None]),
            snr=self.snr.gather(1, columns) * is_real,
            inv_err=self.inv_err.gather(1, columns) * is_real,
        )

    def sum_by_band(self, values: Tensor) -> Tensor:
        """Σ `values` (B, N) over each supernova's observations in each of its bands: (B, slots)."""
        totals = values.new_zeros(len(self), self.flux_model.slot_count)
        return totals.scatter_add_(1, self.flux_model.slot, values)

    def build_design(self, shift: Tensor, origin: Tensor | None = None) -> FluxDesign:
        """The model in units of the errors, for peaks `shift` (B, T) days after the reference.

        `origin` is that of `FluxModel.build_design`.
        """
        phase = self.days.to(shift.dtype)[:, None] - shift[..., None]
        return self.flux_model.build_design(phase, origin, self.inv_err[:, None])

    def unpack_parameters(self, u: Tensor) -> Parameters:
        """The physical values at u (..., B, D)."""
        parameters = self.layout.unpack_parameters(u)
        return replace(parameters, Ds=parameters.Ds + self.flux_model.Ds_centre)

    def compute_features(self, u: Tensor, dim: int = -1) -> Tensor:
        """`Parameters.compute_features` for u whose coordinates run along `dim`, without copies."""
        u = self._apply_fixed_values(u, dim)
        if not self.free_rv:
            return u
        linear, score, AV = u.tensor_split([-2, -1], dim)
        powers = compute_rv_powers(compute_rv(self.model, score.squeeze(dim)), dim)
        return torch.cat([linear, powers * AV], dim)

    def linearise_flux(self, u: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """Flux over error (B, T, N) at peaks `shift` (B, T), and its Jacobian in u (B, T, D).

        For u (B, 1, D), every peak shares it, and the Jacobian (B, 1, N, D) is at the first.
        """
        features, layout = self._apply_fixed_values(u, -1), self.layout
        if self.free_rv:
            features, dust_derivative = self._linearise_dust(features)
        design = self.build_design(shift, features)
        flux = design.compute_origin_flux()
        if u.shape[1] < shift.shape[1]:
            design = design.select_shifts(slice(1))
        jacobian = design.compute_origin_jacobian()
        if self.free_rv:
            dust = jacobian[..., -len(RV_POWERS) :]
            dust[..., :2] = dust @ dust_derivative
            jacobian = jacobian[..., : layout.size]
        for spec in layout.fixed_specs:
            jacobian[..., layout.indices[spec.name]] = 0
        return flux, jacobian

    def _linearise_dust(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and the derivative (..., 6, 2) of the dust's in u's last coordinates."""
        linear, score, AV = u.tensor_split([-2, -1], -1)
        RV, rv_slope = transform_rv(self.model, score)
        exponents = get_constant(RV_POWERS, u)
        dust = (powers := compute_rv_powers(RV[..., 0])) * AV
        derivative = torch.stack([dust * exponents * (rv_slope / RV), powers], -1)
        return torch.cat([linear, dust], -1), derivative

    def _apply_fixed_values(self, u: Tensor, dim: int) -> Tensor:
        layout = self.layout
        for spec in layout.fixed_specs:
            index = torch.tensor([layout.indices[spec.name]], device=u.device)
            u = u.index_fill(dim, index, spec.fixed_value or 0.0)
        return u
