"""The probability that a light curve is a normal type Ia supernova.

A small neural network reads `measure_shape_features`. It sees neither the distance, the redshift
nor A_V. `data/train_classifier.py` in the repository rebuilds its weights.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch

from bayesn_core.constants import DATA_DIRECTORY
from bayesn_core.inference.shape_features import EARLY_CHI2_COLUMN, LATE_INFORMATION_COLUMNS
from bayesn_core.settings import Settings
from bayesn_core.survey.batching import limit_torch_threads
from bayesn_core.survey.validation import Conditions

WEIGHTS_PATH = DATA_DIRECTORY / "classifier.npz"
PRIOR_P_IA = 0.75  # about the share of type Ia in a magnitude-limited survey
MIN_P_IA = 0.5
# The evidence counts for nothing while the last point precedes the first of these rest-frame
# phases, and in full from the second: many kinds of transient rise alike.
EVIDENCE_PHASES = (0.0, 12.0)
MAX_EARLY_CHI2 = 5.0  # per observation, before the explosion


def compute_p_ia(fit: Mapping[str, np.ndarray], settings: Settings) -> np.ndarray:
    """`p_ia` for each supernova, from its measured columns. It is NaN where nothing was measured.

    A fit with `theta` or `AV` held fixed cannot test the type, and gets `PRIOR_P_IA`.
    """
    if "shape_features" not in fit:
        return np.full_like(fit["Ds"], np.nan)
    log_odds = np.full_like(fit["last_phase"], math.log(PRIOR_P_IA / (1 - PRIOR_P_IA)))
    if settings.theta is None and settings.AV is None:
        log_bayes_factor = evaluate_network(build_inputs(fit), _load_weights())
        log_odds += compute_evidence_weight(fit) * log_bayes_factor
    return (1 + np.tanh(log_odds / 2)) / 2


def compute_evidence_weight(fit: Mapping[str, np.ndarray]) -> np.ndarray:
    """The factor on the log Bayes factor: 0 for a rising light curve, and 1 after its decline.

    It is also 1 for a source that was active before a type Ia could have been.
    """
    features = fit["shape_features"]
    has_late_data = features[:, LATE_INFORMATION_COLUMNS].any(1)
    is_active_early = features[:, EARLY_CHI2_COLUMN] > math.log(MAX_EARLY_CHI2)
    weight = np.interp(fit["last_phase"], EVIDENCE_PHASES, (0.0, 1.0))
    return np.where(has_late_data | is_active_early, 1.0, weight)


def evaluate_type_flags(p_ia: np.ndarray) -> Conditions:
    """The check of the type, by code."""
    message = f"it is probably not a normal type Ia supernova (p_ia is below {MIN_P_IA})"
    return {"not_type_ia": (message, p_ia < MIN_P_IA)}


def build_inputs(fit: Mapping[str, np.ndarray]) -> np.ndarray:
    """The network's inputs (supernovae, 68) from the diagnostics of `prepare_batch`."""
    outlier_fraction = fit["n_outliers"] / (fit["n_obs"] + fit["n_outliers"] + 1)
    is_z_fitted = np.isfinite(fit["z_fit"])
    # The factors make each input of order 1.
    corrections = (np.log(fit["error_scale"]), 10 * fit["error_floor"], 5 * outlier_fraction)
    return np.column_stack([fit["shape_features"], *corrections, is_z_fitted]).astype(np.float32)


def evaluate_network(inputs: np.ndarray, weights: Mapping[str, np.ndarray]) -> np.ndarray:
    """log p(`inputs` | Ia) − log p(`inputs` | other): the mean over an ensemble of networks."""
    # NumPy's BLAS threads would spin after each product, and take a core from concurrent fits.
    with limit_torch_threads():
        hidden = torch.from_numpy(inputs)
        for layer in ("first", "second", "output"):
            weight, bias = (torch.from_numpy(weights[f"{layer}_{x}"]) for x in ("weight", "bias"))
            hidden = (hidden if layer == "first" else hidden.relu()) @ weight + bias
        return hidden.mean(0)[:, 0].double().numpy()


@cache
def _load_weights() -> dict[str, np.ndarray]:
    with np.load(WEIGHTS_PATH) as archive:
        return {name: archive[name].astype(np.float32) for name in archive}
