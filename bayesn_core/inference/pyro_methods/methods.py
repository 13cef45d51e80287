"""The inference methods that run on the Pyro model, in the form that `run_method` schedules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bayesn_core.inference.batch import Batch
from bayesn_core.inference.fast.method import DRAW_CONFIGS, sample_fast
from bayesn_core.inference.preparation import prepare_batch
from bayesn_core.inference.pyro_methods.av_transforms import AV_PARAMETERISATIONS
from bayesn_core.inference.pyro_methods.model import (
    SITE_NAMES,
    build_fixed_peak_flux,
    supernova_model,
)
from bayesn_core.inference.pyro_methods.nuts import WHITENING_DRAW_COUNT, sample_nuts
from bayesn_core.inference.pyro_methods.posterior import Draws, Posterior, Sites, isolate_pyro_state
from bayesn_core.inference.pyro_methods.variational import (
    compute_width_error,
    fit_guide,
    sample_guide,
)
from bayesn_core.inference.runner import InferenceMethod
from bayesn_core.inference.samples import Attempts, WeightedSamples
from bayesn_core.model.parameters import T0_PRIOR_DAYS, compute_rv
from bayesn_core.stats.importance import MAX_KHAT


@dataclass(frozen=True)
class FastFit:
    """What the Pyro methods take from the fast method's fit of the same batch."""

    batch: Batch  # after `prepare_batch`
    summary: dict[str, Tensor]  # (B,) each: its result's columns
    draws: dict[str, Tensor]  # (B, S, ...) each, if any were requested

    @classmethod
    def from_batch(cls, batch: Batch, draw_count: int = 0) -> FastFit:
        """Fit `batch`, and keep `draw_count` draws of each parameter."""
        batch = prepare_batch(batch)
        summary = {"t0_limit": torch.full_like(batch.reference_mjd, T0_PRIOR_DAYS)}
        draws: dict[str, Tensor] = {}
        for samples in sample_fast(batch, DRAW_CONFIGS):
            _set_rows(summary, samples.rows, samples.compute_summary(), len(batch))
            if draw_count:
                _set_rows(draws, samples.rows, samples.resample(draw_count), len(batch))
        return cls(batch, summary, draws)

    @property
    def t0_limit(self) -> Tensor:
        """The half-width (B,) of the peak's prior, which the fast method may have widened."""
        return self.summary["t0_limit"]

    def build_posterior(self, dtype: torch.dtype = torch.float32) -> Posterior:
        """BayeSN's posterior on the selected epochs, with fluxes computed in `dtype`."""
        batch = self.batch.double() if dtype == torch.float64 else self.batch
        av = AV_PARAMETERISATIONS[batch.settings.av_prior]

        def build_model(index: Tensor) -> Callable[[], None]:
            subset = batch[index]
            flux = build_fixed_peak_flux(subset) if batch.settings.fix_t0 else None
            return partial(supernova_model, subset, av.sample_av, self.t0_limit[index], flux)

        return Posterior(build_model, torch.arange(len(batch), device=batch.snr.device), av)

    def convert_to_sites(self) -> Sites:
        """`draws` as values (S, B, ...) of the Pyro model's sites."""
        sites = {name: values.transpose(0, 1) for name, values in self.draws.items()}
        shift = (sites["t0"] - self.batch.reference_mjd) / self.batch.time_dilation
        sites["shift"] = shift.clamp(-0.999 * self.t0_limit, 0.999 * self.t0_limit)
        if "RV" in sites:
            scores = torch.linspace(-5, 6, 11_001, dtype=shift.dtype, device=shift.device)
            edges = compute_rv(self.batch.model, scores[:-1])
            sites["r"] = scores[torch.bucketize(sites["RV"].contiguous(), edges)]
        return sites

    def convert_to_samples(self, draws: Draws) -> WeightedSamples:
        """A Pyro method's draws as equally weighted samples."""
        batch, checks = self.batch[draws.rows], dict(draws.checks)
        parameter_names = {site: name for name, site in SITE_NAMES.items()}
        coordinates = {parameter_names.get(site, site): x for site, x in draws.sites.items()}
        coordinates["Ds"] = coordinates["Ds"] - batch.flux_model.Ds_centre
        u = batch.layout.pack_coordinates(coordinates).to(batch.snr).transpose(0, 1)
        shift = coordinates["t0"].T.to(u) if "t0" in coordinates else u.new_zeros(len(u), 1)
        weights = u.new_full((len(u), shift.shape[1], u.shape[1] // shift.shape[1]), 1 / u.shape[1])
        # These methods cannot detect a second peak outside the prior; the fast method can.
        if "peak_found" in self.summary:
            checks["peak_found"] = self.summary["peak_found"][draws.rows]
        u = u.unflatten(1, weights.shape[1:]).mT
        return WeightedSamples(draws.rows, batch, u, shift, weights, checks)

    def add_width_error(self, samples: WeightedSamples) -> WeightedSamples:
        """`samples`, with the check `width_error` against the importance-sampled errors.

        k-hat is not sufficient: a guide in log A_V can pass it with half the true error in A_V.
        """
        summary = samples.compute_summary()
        keys = [key for key in summary if key.endswith("_err")]
        errors = torch.stack([summary[key].double() for key in keys])
        reference = torch.stack([self.summary[key][samples.rows] for key in keys])
        is_reliable = self.summary["khat"][samples.rows] < MAX_KHAT
        width_error = compute_width_error(errors, reference, is_reliable)
        return replace(samples, checks=samples.checks | {"width_error": width_error})


def _run_gaussian_method(method: str, batch: Batch) -> Attempts:
    fast_fit = FastFit.from_batch(batch)
    with isolate_pyro_state(_derive_seed(batch), batch.snr.device):
        posterior = fast_fit.build_posterior()
        guide = fit_guide(method, posterior, fast_fit.build_posterior(torch.float64))
        samples = [fast_fit.convert_to_samples(draws) for draws in sample_guide(posterior, guide)]
    return map(fast_fit.add_width_error, samples)


def _run_nuts(batch: Batch) -> Attempts:
    fast_fit = FastFit.from_batch(batch, WHITENING_DRAW_COUNT)
    with isolate_pyro_state(_derive_seed(batch), batch.snr.device):
        attempts = sample_nuts(fast_fit.build_posterior(), fast_fit.convert_to_sites())
        return iter([fast_fit.convert_to_samples(draws) for draws in attempts])


def _derive_seed(batch: Batch) -> int:
    """A function of the `seed` option and the first supernova's name."""
    return int(batch.noise[0, :2].double() @ batch.reference_mjd.new_tensor([2.0**32, 2.0**16]))


def _set_rows(
    columns: dict[str, Tensor], rows: Tensor, values: dict[str, Tensor], row_count: int
) -> None:
    for key, value in values.items():
        if key not in columns:
            columns[key] = value.new_zeros(row_count, *value.shape[1:], dtype=torch.float64)
        columns[key][rows] = value.double()


# Pyro keeps its handlers in one global stack, so batches cannot run concurrently.
PYRO_METHODS = {
    name: InferenceMethod(partial(_run_gaussian_method, name), batch_scale=2.5, uses_pyro=True)
    for name in ("laplace", "svi", "laplace-svi")
} | {"nuts": InferenceMethod(_run_nuts, batch_scale=0.75, uses_pyro=True)}
