"""Batches that mix node counts and lengths give the same numbers as uniform ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import bayesn_core as bc
from bayesn_core.inference.batch import MAX_TEMPORARY_ELEMENTS, Batch
from bayesn_core.inference.likelihood import Likelihood
from bayesn_core.survey.batching import choose_band_orders, plan_batches
from bayesn_core.survey.simulation import CADENCES
from bayesn_core.tensor_ops import get_constant

INFRARED = replace(
    CADENCES["foundation"], bands=("B_CSP", "V_CSP", "i_CSP", "Y_RC", "H_RC"), depth=22.5, visits=20
)


@pytest.fixture(scope="module")
def infrared_survey():
    """Light curves of different lengths, of which the second has no B band."""
    survey = bc.simulate(6, "W22", INFRARED)
    is_kept = np.random.default_rng(0).random(len(survey.mjd)) > survey.supernova_index / 10
    return survey.where(is_kept & ((survey.supernova_index != 1) | (survey.band != 0)))


def test_infrared_bands_get_fewer_nodes_than_the_b_band(infrared_survey):
    orders = choose_band_orders(infrared_survey, bc.load_model("W22"))
    names = np.array([band.name for band in infrared_survey.bands])[infrared_survey.band]
    assert 2 * orders[names == "Y_RC"].max() < orders[names == "B_CSP"].min()


@pytest.mark.parametrize("max_elements", [1, 10**6])
def test_chunked_chi2_matches_the_whole_design(infrared_survey, max_elements, monkeypatch):
    monkeypatch.setitem(MAX_TEMPORARY_ELEMENTS, "cpu", max_elements)
    monkeypatch.setattr("bayesn_core.inference.likelihood.MIN_CHUNK_COLUMNS", 7)
    batch = Batch.from_survey(infrared_survey, bc.load_model("W22"), bc.Settings()).double()
    generator = torch.Generator().manual_seed(0)
    features = 0.3 * torch.randn(6, 2, batch.n_dim, 64, generator=generator).double()
    shift = torch.randn(6, 2, generator=generator).double()
    residual = batch.build_design(shift).compute_flux(features) - batch.snr[:, None, :, None]
    likelihood = Likelihood.from_batch(batch, shift)
    chi2 = [likelihood.compute_chi2(features[rows], rows) for rows in likelihood.split_rows(64)]
    np.testing.assert_allclose(torch.cat(chi2), residual.square().sum(2), rtol=1e-10)


def test_band_orders_match_the_highest_order_and_ignore_the_batch(infrared_survey, monkeypatch):
    table = bc.fit(infrared_survey, "W22").table
    alone = bc.fit(infrared_survey.take([1]), "W22").row()
    assert abs(alone["Ds"] - table["Ds"][1]) < 0.002 * alone["Ds_err"]
    monkeypatch.setattr("bayesn_core.survey.batching.choose_order", lambda *arguments: 24)
    precise = bc.fit(infrared_survey, "W22").table
    for key in ("Ds", "theta", "AV", "t0"):
        assert 0 < ((table[key] - precise[key]) / precise[f"{key}_err"]).abs().max() < 0.1


@pytest.mark.parametrize("has_band_orders", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_plan_is_a_partition_with_little_padding(seed, has_band_orders):
    rng = np.random.default_rng(seed)
    order = rng.choice([2, 3, 5, 14], 3000, p=[0.8, 0.15, 0.04, 0.01])
    length = rng.lognormal(3.7, 0.7, 3000).astype(int) + 24
    length[0] = 9000
    batches = plan_batches(order, length, 80_000, has_band_orders)
    assert sorted(np.concatenate(batches)) == list(range(3000))
    assert has_band_orders or all(len(set(order[rows])) == 1 for rows in batches)
    assert sum(len(rows) * length[rows].max() for rows in batches) < 2 * length.sum()


def test_rare_orders_share_a_batch_and_only_threads_split_one():
    order, length = np.repeat([2, 3, 4], [200, 2, 1]), np.full(203, 30)
    assert len(plan_batches(order, length, 80_000, True, is_threaded=False)) == 1
    assert len(plan_batches(order, length, 80_000, True)) == 2
    assert len(plan_batches(order, length, 80_000, False, is_threaded=False)) == 3


def test_tensor_cached_during_a_fit_supports_autograd():
    with torch.inference_mode():
        constant = get_constant((1.25, -7.5), torch.empty(0))
    x = torch.ones(2, requires_grad=True)
    (x * constant).sum().backward()
    assert x.grad.tolist() == [1.25, -7.5]
