"""The fast path's components against the Pyro model, autograd, SciPy and ArviZ."""

import numpy as np
import pyro
import pytest
import torch
from arviz_stats.base import array_stats
from scipy import stats

import bayesn_core as bc
from bayesn_core.inference.batch import Batch
from bayesn_core.inference.fast.gauss_newton import run_gauss_newton
from bayesn_core.inference.fast.proposal import Proposal, importance_sample
from bayesn_core.inference.likelihood import Likelihood
from bayesn_core.inference.linearisation import linearise_with_shift
from bayesn_core.inference.pyro_methods.model import supernova_model
from bayesn_core.model.parameters import compute_rv, declare_parameters, transform_rv
from bayesn_core.model.trained_model import replace_dust
from bayesn_core.stats import truncated_normal
from bayesn_core.stats.importance import compute_quantiles, resample_systematic, smooth_weights

OPTIONS = [
    {},
    {"fix_t0": True},
    {"sigma_RV": 0.6},
    {"theta": 0.5, "AV": 0.0},
    {"theta": 0.5, "AV": 0.2, "sigma_RV": 0.6},
]


def make_batch_and_points(options, point_count):
    settings = bc.Settings(**options)
    model = replace_dust(bc.load_model("T21"), None, settings.sigma_RV)
    batch = Batch.from_survey(bc.simulate(3, "T21"), model, settings).double()
    generator = torch.Generator().manual_seed(0)
    u = 0.3 * torch.randn(3, point_count, batch.n_dim, generator=generator, dtype=torch.float64)
    u[..., batch.layout.indices["AV"]].abs_()
    shift = torch.randn(3, point_count, generator=generator, dtype=torch.float64)
    return batch, u, shift * (not settings.fix_t0)


@pytest.mark.parametrize("draw_count", [1, 64])  # few and many draws are multiplied differently
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_fast_density_matches_pyro_model(options, draw_count):
    batch, u, shift = make_batch_and_points(options, 4)
    if "theta" in options:  # a fixed parameter is no variable of the Pyro model
        u[..., [batch.layout.indices[name] for name in ("theta", "AV")]] = 0
    draws = u[..., None].expand(-1, -1, -1, draw_count)
    chi2 = Likelihood.from_batch(batch, shift).compute_chi2(batch.compute_features(draws, -2))
    fast = (batch.layout.compute_log_prior(draws) - 0.5 * chi2)[..., -1].sum(0)

    expected = []
    for point, peak in zip(u.unbind(1), shift.unbind(1), strict=True):
        values = vars(batch.unpack_parameters(point)) | {"r": point[:, -2], "shift": peak}
        model = pyro.condition(supernova_model, values)
        expected.append(pyro.poutine.trace(model).get_trace(batch).log_prob_sum())
    np.testing.assert_allclose(fast.diff(), torch.stack(expected).diff(), rtol=1e-9)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_jacobian_matches_autograd(options):
    batch, u, shift = make_batch_and_points(options, 1)
    design = batch.build_design(shift)
    actual = batch.linearise_flux(u, shift)[1]
    automatic = torch.autograd.functional.jacobian(
        lambda u: design.compute_flux(batch.compute_features(u)[..., None]).sum((0, 1, 3)), u
    )
    np.testing.assert_allclose(actual, automatic.permute(1, 2, 0, 3), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("spread", [0.2, 1.0, 3.0])
def test_psis_matches_arviz(spread):
    log_weights = spread * np.random.default_rng(1).standard_normal((5, 512))
    weights, khat = smooth_weights(torch.tensor(log_weights))
    expected, expected_khat = array_stats.psislw(-log_weights)
    np.testing.assert_allclose(khat, expected_khat, atol=1e-6)
    np.testing.assert_allclose(weights, np.exp(expected), rtol=1e-5)


def test_quantiles_match_numpy():
    rng = np.random.default_rng(2)
    values, weights = rng.exponential(size=(3, 4096)), rng.dirichlet(np.ones(4096), 3)
    levels = np.array([0.05, 0.16, 0.5, 0.84, 0.95])
    expected = np.quantile(values, levels, 1, weights=weights, method="inverted_cdf").T
    actual = compute_quantiles(*map(torch.tensor, (values, weights, levels)))
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_systematic_resampling_matches_weights_to_one_draw():
    weights = torch.tensor(np.random.default_rng(0).dirichlet(np.ones(20)))
    counts = resample_systematic(weights, 1000, torch.Generator()).bincount(minlength=20)
    np.testing.assert_allclose(counts, 1000 * weights, atol=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_truncated_normal_matches_scipy(dtype):
    cut = np.array([-30, -3, 0, 2, 9.9, 10.1, 25, 200.0])
    tensor, expected = torch.tensor(cut, dtype=dtype), stats.truncnorm(cut, np.inf)
    log_mass = stats.norm.logsf(cut)
    for actual, values in (
        (truncated_normal.compute_inverse_mills_ratio(tensor), expected.mean()),
        (truncated_normal.compute_log_mass(tensor), log_mass),
        (truncated_normal.compute_log_mills_ratio(tensor), log_mass - stats.norm.logpdf(cut)),
    ):
        np.testing.assert_allclose(actual, values, rtol=1e-5, atol=3e-4)
    excess = truncated_normal.compute_excess(tensor, torch.full_like(tensor, 0.3))
    np.testing.assert_allclose(excess, expected.isf(0.3) - cut, rtol=0.01)


def test_rv_transform_matches_truncated_normal():
    model = replace_dust(bc.load_model("T21"), 2.0, 0.8)
    score = torch.linspace(-3, 4, 15, dtype=torch.float64, requires_grad=True)
    expected = stats.truncnorm.ppf(stats.norm.cdf(score.detach()), -1, np.inf, 2.0, 0.8)
    (slope,) = torch.autograd.grad(compute_rv(model, score).sum(), score)
    np.testing.assert_allclose(transform_rv(model, score.detach()), [expected, slope], rtol=1e-8)


def test_rv_transform_is_accurate_in_single_precision_and_unbounded():
    model = replace_dust(bc.load_model("T21"), 2.5, 0.1)
    score = torch.linspace(-12, 12, 97)
    RV, slope = transform_rv(model, score)  # the truncation is 13 σ away
    np.testing.assert_allclose(RV, 2.5 + 0.1 * score, atol=1e-3)
    np.testing.assert_allclose(slope, 0.1, rtol=0.03)


def test_layout_packs_unpacks_and_samples_every_parameter():
    model = bc.load_model("G26")
    layout, rng = declare_parameters(model), np.random.default_rng(0)
    coordinates = {"nu": torch.rand(2, model.n_nu), "Ds": torch.rand(2), "AV": torch.rand(2)}
    parameters = layout.unpack_parameters(layout.pack_coordinates(coordinates))
    for name, expected in (coordinates | {"theta": torch.zeros(2)}).items():
        assert torch.equal(getattr(parameters, name), expected)
    draws = {spec.name: spec.sample_prior(rng, 20_000) for spec in layout.specs}
    u = torch.arange(layout.size)
    scalars = u[list(layout.locate_coordinates(layout.scalar_layout))]
    assert all(scalars[i] == u[layout.indices[x]] for x, i in layout.scalar_layout.indices.items())
    assert draws["AV"].mean() == pytest.approx(model.tau, rel=0.03)
    assert draws["RV"].std() == pytest.approx(model.sigma_RV, rel=0.03)
    assert np.abs(draws["t0"]).max() == pytest.approx(9, abs=0.01)


def test_shift_derivative_matches_finite_differences():
    batch, u, shift = make_batch_and_points({}, 1)
    v, step = torch.cat([shift, u[:, 0]], 1), torch.eye(1 + batch.n_dim)[0] / 2
    late, early = (linearise_with_shift(batch, v + x, False)[0] for x in (step, -step))
    np.testing.assert_allclose(
        linearise_with_shift(batch, v, True)[1][..., 0], late - early, atol=1e-9
    )


def test_evidence_differences_match_importance_sampling():
    batch, _, _ = make_batch_and_points({}, 1)
    grid = run_gauss_newton(batch, torch.tensor([[-0.5, 0.0, 0.5]] * 3).double(), 8)
    proposal = Proposal(grid.shift, torch.ones_like(grid.shift), *grid.compute_centre_and_scale())
    exact = importance_sample(batch, proposal, 3072)[1].logsumexp(2)
    np.testing.assert_allclose(grid.log_evidence.diff(), exact.diff(), atol=0.05)
