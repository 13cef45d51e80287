"""Selection on peak magnitude, given the redshift.

At a given redshift a peak magnitude is normal (θ, ν, the grey scatter, noise) plus exponential
(dust). The probability that it passes a probit step is then the distribution function of an
exponentially modified Gaussian. Each likelihood is multiplied by the efficiency at the
supernova's own magnitude, and divided by that probability. No supernova rate is needed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from bayesn_core.constants import GAMMA, ZERO_POINT
from bayesn_core.errors import InputError
from bayesn_core.hierarchy.closed_form import Reduction, reorder_features
from bayesn_core.hierarchy.hyperpriors import Prior, Shared, compute_rv_nodes
from bayesn_core.hierarchy.linear import DS_INDEX, DUST_COUNT, LAST_NU_INDEX, LogMillsRatio
from bayesn_core.model.dust import compute_rv_powers
from bayesn_core.model.flux import FluxModel
from bayesn_core.model.trained_model import Model
from bayesn_core.survey.containers import Survey
from bayesn_core.survey.efficiency import Efficiency
from bayesn_core.tensor_ops import TensorBatch

FAINT_END_QUANTILE = 0.98
LIMIT_PRIOR = Prior("normal", 0.0, 1.0, "selection")  # see `Selection.compute_limits`
DEPTH_SLOPE_PRIOR = Prior(
    "normal", 0.5, 0.5, "selection"
)  # 1 if detection is the limit, 0 if spectra are
MIN_DEPTH_COVERAGE, MIN_DEPTH_SCATTER, MAX_DEPTH = 0.9, 0.1, 2.0  # of a survey's members; mag; mag
WIDTH_PRIOR = Prior("log-normal", 0.3, 0.7, "selection", start=1.0)  # mag, within a factor of 2
MIN_BAND_COVERAGE = 0.98  # the fraction of a survey's redshifts at which its band must be valid
MAX_TABLE_BYTES = 10_000_000
EVERY_SURVEY = ""

type Efficiencies = Mapping[str, Efficiency]  # by survey; any other survey's is fitted


@dataclass(frozen=True)
class PeakMagnitudes(TensorBatch):
    """Each supernova's magnitude at maximum in its survey's band, with its slopes."""

    measured: Tensor  # (B,)
    measured_variance: Tensor  # (B,)
    intercept: Tensor  # (B,): the magnitude where every feature is zero
    intrinsic_variance: Tensor  # (B,): from θ, and from ν without the colour
    by_colour: Tensor  # (B,)
    by_dust: Tensor  # (B, 6)

    @classmethod
    def from_features(
        cls, members: Survey, model: Model, band: np.ndarray, x: Tensor, reduction: Reduction
    ) -> PeakMagnitudes:
        """In `members.bands[band]` (B,), from fitted features `x` (B, 1, F)."""
        z, mwebv = (members.meta[key].to_numpy(float) for key in ("z_helio", "mwebv"))
        flux_model = FluxModel.tabulate(model, members.bands, band[:, None], z, mwebv, free_rv=True)
        x = x.double()
        design = flux_model.build_design(x.new_zeros(len(x), 1, 1), x)
        flux, jacobian = design.compute_origin_flux(), design.compute_origin_jacobian()
        slopes = -jacobian[:, 0, 0] / (GAMMA * flux[:, 0])
        measured = ZERO_POINT - flux[:, 0, 0].log() / GAMMA

        cholesky = reduction.cholesky[:, 0]
        by_x = reorder_features(slopes, 1)[:, : -DUST_COUNT - 1]
        by_x = pad(by_x, (cholesky.shape[1] - by_x.shape[1], 0))  # the peak does not change it
        by_colour = slopes[:, LAST_NU_INDEX]
        return cls(
            measured=measured,
            measured_variance=solve_triangular(cholesky, by_x[..., None], upper=False)
            .square()
            .sum((1, 2)),
            intercept=measured - (slopes * x[:, 0]).sum(1),
            intrinsic_variance=slopes[:, :DS_INDEX].square().sum(1) - by_colour**2,
            by_colour=by_colour,
            by_dust=slopes[:, -DUST_COUNT:],
        ).map(Tensor.float)

    def predict(self, prior: Shared, band_offset: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        """Before selection, the normal part's mean and variance, and the dust's mean: (B, K)."""
        nodes, log_weights = compute_rv_nodes(prior)
        powers = (compute_rv_powers(nodes) * log_weights.exp()[..., None]).sum(1)
        dust_mean = self.by_dust @ (powers * prior["tau"][:, None]).to(self.by_dust).T
        by_colour = self.by_colour[:, None]
        if "colour_slope" in prior:
            by_colour = (by_colour + prior["colour_slope"].float()) * prior[
                "colour_scatter"
            ].float()
        own_variance = (self.intrinsic_variance + self.measured_variance)[:, None]
        variance = own_variance + by_colour.square() + prior["width"].square()
        return self.intercept[:, None] + prior["line"] + band_offset, variance, dust_mean


@dataclass(frozen=True, eq=False)
class Selection:
    """Each survey's band, and its efficiency where that is known.

    A fitted limit is m50 + depth_slope × depth, where a light curve's depth is how much lower its
    sky noise is than its survey's median, in magnitudes. That separates deep and shallow fields.
    """

    surveys: pd.Index
    band: np.ndarray  # (surveys,): indices into the members' bands
    efficiencies: tuple[Efficiency | None, ...]
    survey_index: np.ndarray  # (members,)
    depth: np.ndarray  # (members,)
    faint_ends: np.ndarray | None = None  # (surveys, 2): at a depth_slope of 0 and of 1

    @classmethod
    def from_members(cls, members: Survey, model: Model, efficiencies: Efficiencies) -> Selection:
        survey_index, surveys = pd.factorize(members.meta["survey"])
        if unknown := [name for name in efficiencies if name not in (*surveys, EVERY_SURVEY)]:
            raise InputError(
                f"`selection` names the survey {unknown[0]!r}, but the usable supernovae are from "
                f"{', '.join(surveys)}."
            )
        by_survey = tuple(
            efficiencies.get(name, efficiencies.get(EVERY_SURVEY)) for name in surveys
        )
        band, depth = np.zeros(len(surveys), int), np.zeros(len(members))
        for i, efficiency in enumerate(by_survey):
            survey = members.take(np.flatnonzero(survey_index == i))
            band[i] = _choose_band(survey, model, efficiency)
            depth[survey_index == i] = 0 if efficiency else _measure_depths(survey, band[i])
        return cls(surveys, band, by_survey, survey_index, depth)

    def locate_faint_ends(self, magnitudes: np.ndarray) -> Selection:
        """With `faint_ends` set from the members' peak `magnitudes`, which are NaN for outliers."""
        table = pd.DataFrame({0: magnitudes, 1: magnitudes - self.depth})
        quantiles = table.groupby(self.survey_index).quantile(FAINT_END_QUANTILE)
        return replace(self, faint_ends=quantiles.fillna(quantiles.max()).to_numpy(float))

    def declare_priors(self) -> dict[str, Prior]:
        """`<parameter>_<survey>`, for each survey whose efficiency is not known."""
        priors: dict[str, Prior] = {}
        for i, name in enumerate(self.surveys):
            if self.efficiencies[i] is None:
                priors |= {f"limit_{name}": LIMIT_PRIOR, f"width_{name}": WIDTH_PRIOR}
            if self.depth[self.survey_index == i].any():
                priors[f"depth_slope_{name}"] = DEPTH_SLOPE_PRIOR
        return priors

    def compute_limits(self, shared: Shared) -> tuple[Tensor, Tensor, Tensor]:
        """m50, width and depth_slope (surveys, K). They are arbitrary for a known efficiency.

        The data bound m50 from one side only, over about one `width`. In units of the width, that
        bound is smooth, and the exponential term lets a complete survey's m50 recede.
        """
        zero = torch.zeros_like(next(iter(shared.values())))
        limit, width, depth_slope = (
            torch.stack([shared.get(f"{parameter}_{name}", zero) for name in self.surveys])
            for parameter in ("limit", "width", "depth_slope")
        )
        ends = zero.new_tensor(self.faint_ends)
        faint_end = torch.lerp(ends[:, :1], ends[:, 1:], depth_slope)
        return faint_end + 2 * width * limit + 0.3 * limit.exp(), width, depth_slope

    def build_steps(self, shared: Shared, index: Tensor) -> SelectionSteps:
        """The efficiency of each of the members at `index`."""
        centres, heights, known_width = self._known_steps
        survey, is_known = torch.tensor(self.survey_index[index.numpy()]), known_width > 0
        m50, width, depth_slope = (part.float() for part in self.compute_limits(shared))
        depth = width.new_tensor(self.depth[index.numpy(), None])
        fitted = (m50 * ~is_known)[survey] + depth_slope[survey] * depth
        centres = centres[survey, :, None] + fitted[:, None]
        return SelectionSteps(
            centres, (width + known_width)[survey], heights[survey], is_known[survey, 0]
        )

    @cached_property
    def _known_steps(self) -> tuple[Tensor, Tensor, Tensor]:
        """Centres and heights (surveys, J), and widths (surveys, 1): 0, 1 and 0 where fitted."""
        tables = [table or Efficiency(None, (0.0,), (1.0,), 0.0) for table in self.efficiencies]
        count = max(len(table.centres) for table in tables)
        centres = [
            np.pad(table.centres, (0, count - len(table.centres)), "edge") for table in tables
        ]
        heights = [np.pad(table.heights, (0, count - len(table.heights))) for table in tables]
        parts = centres, heights, [[table.width] for table in tables]
        return tuple(torch.tensor(np.array(part, "f4")) for part in parts)  # type: ignore[return-value]


@dataclass(frozen=True)
class SelectionSteps(TensorBatch):
    """Each supernova's efficiency, as a sum of J probit steps."""

    centres: Tensor  # (B, J, K)
    width: Tensor  # (B, K)
    heights: Tensor  # (B, J)
    is_known: Tensor  # (B,)

    def compute_log_ratio(
        self, peaks: PeakMagnitudes, mean: Tensor, variance: Tensor, dust_mean: Tensor
    ) -> Tensor:
        """log [efficiency at the measured magnitude / probability of selection]: (B, K)."""
        # A known efficiency may be sharper than the magnitudes are measured.
        step_variance = self.width.square() + (self.is_known * peaks.measured_variance)[:, None]
        own_cut = (peaks.measured[:, None, None] - self.centres) * step_variance.rsqrt()[:, None]
        own = LogMillsRatio.apply(own_cut) - own_cut.square() / 2
        sigma = (variance + step_variance).sqrt()
        cut = (mean[:, None] - self.centres) / sigma[:, None]
        passing = compute_log_passing_density(cut, (sigma / dust_mean)[:, None])
        return self._sum_steps(own) - self._sum_steps(passing)

    def predict_mean(self, mean: Tensor, variance: Tensor, dust_mean: Tensor) -> Tensor:
        """The mean magnitude (B, K) of the selected supernovae, from the slope of its log MGF."""

        def compute_log_mgf(t: float) -> Tensor:
            sigma = (variance + self.width.square()).double().sqrt()
            cut = ((mean + t * variance.double())[:, None] - self.centres) / sigma[:, None]
            rate = 1 / dust_mean.double() - t
            passing = self._sum_steps(compute_log_passing_density(cut, (sigma * rate)[:, None]))
            return passing + t * mean.double() - rate.log()

        return (compute_log_mgf(0.01) - compute_log_mgf(-0.01)) / 0.02

    def _sum_steps(self, log_terms: Tensor) -> Tensor:
        if log_terms.shape[1] == 1:
            return log_terms[:, 0]
        largest = log_terms.detach().amax(1)
        terms = (log_terms - largest[:, None]).clamp(min=-40).exp()
        return (terms * self.heights[..., None]).sum(1).clamp(min=1e-15).log() + largest


def compute_log_passing_density(cut: Tensor, rate: Tensor) -> Tensor:
    """log [√(2π) P(z + e < −cut)], for standard normal z and exponential e of this `rate`."""
    log_mills = LogMillsRatio.apply(cut)
    log_fraction = (LogMillsRatio.apply(cut + rate) - log_mills).clamp(-40, -1e-4)
    return log_mills - cut.square() / 2 + (-log_fraction.expm1()).log()


def to_efficiencies(selection: Any) -> Efficiencies | None:
    """Convert "fit", "none" (to None), a table's path, an `Efficiency`, or a mapping of them."""
    if selection is None or isinstance(selection, bool):
        selection = "fit" if selection else "none"
    if isinstance(selection, str) and selection in ("fit", "none"):
        return {} if selection == "fit" else None
    if isinstance(selection, Efficiency):
        return {EVERY_SURVEY: selection}
    if isinstance(selection, Mapping) and all(
        isinstance(x, Efficiency) for x in selection.values()
    ):
        return selection
    if isinstance(selection, str | Path) and Path(selection).expanduser().is_file():
        return read_efficiencies(Path(selection).expanduser())
    raise InputError(f"`selection` must be fit, none or a CSV file's path; got {selection!r}.")


def read_efficiencies(path: Path) -> Efficiencies:
    """From a CSV file with the columns magnitude and efficiency, and optionally survey and band."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} is over the {MAX_TABLE_BYTES:,} bytes allowed for `selection`.")
    try:
        table = pd.read_csv(path, dtype=str, comment="#", skipinitialspace=True, compression=None)
        table = table.rename(columns=str.lower).astype({"magnitude": float, "efficiency": float})
    except (KeyError, ValueError):
        raise InputError(f"{path} needs numeric CSV columns magnitude and efficiency.") from None
    labels = table.reindex(columns=["survey", "band"]).astype(object).fillna(EVERY_SURVEY)
    if table.empty or labels.drop_duplicates()["survey"].duplicated().any():
        raise InputError(f"{path} needs at least one row, and one band for each survey.")
    return {
        survey: Efficiency.from_table(band or None, rows["magnitude"], rows["efficiency"])
        for (survey, band), rows in table.groupby([labels["survey"], labels["band"]])
    }


def _choose_band(members: Survey, model: Model, efficiency: Efficiency | None) -> int:
    """The named band; or, of those valid at nearly all redshifts, the most often best measured."""
    codes = np.unique(members.band)
    if efficiency and efficiency.band:
        names = [members.bands[code].name for code in codes]
        if efficiency.band not in names:
            raise InputError(
                f"`selection` names the band {efficiency.band!r}, but survey "
                f"{members.meta['survey'][0]} has only {', '.join(names)}."
            )
        return int(codes[names.index(efficiency.band)])
    z = members.meta["z_helio"].to_numpy(float)[:, None]
    coverage = model.covers_bands(members.bands, codes, z).mean(0)
    snr = pd.Series(members.flux / members.flux_err)
    best_band = members.band[snr.groupby(members.supernova_index).idxmax()]
    is_distant = z[:, 0] >= np.quantile(z, 0.8)  # where the selection acts
    votes = np.bincount(best_band[is_distant], minlength=len(members.bands))[codes]
    return int(codes[np.lexsort([votes, coverage.clip(max=MIN_BAND_COVERAGE)])[-1]])


def _measure_depths(members: Survey, band: int) -> np.ndarray:
    """From the errors of non-detections, which do not depend on the supernova's own brightness."""
    is_sky = (members.band == band) & (members.flux < 3 * members.flux_err)
    by_supernova = pd.Series(members.flux_err[is_sky]).groupby(members.supernova_index[is_sky])
    noise = by_supernova.median().where(by_supernova.size() >= 3).reindex(range(len(members)))
    depth = -2.5 * np.log10(noise / noise.dropna().median()) if noise.count() else noise
    if not (depth.notna().mean() >= MIN_DEPTH_COVERAGE and depth.std() > MIN_DEPTH_SCATTER):
        return np.zeros(len(members))
    return depth.fillna(0).clip(-MAX_DEPTH, MAX_DEPTH).to_numpy()
