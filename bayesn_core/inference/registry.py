"""The inference methods, by the name that the `method` option gives them."""

from __future__ import annotations

from functools import partial

from bayesn_core.inference.fast.method import DRAW_CONFIGS, sample_fast
from bayesn_core.inference.runner import InferenceMethod

FAST = InferenceMethod(partial(sample_fast, has_nu=False), batch_scale=1.5, stores_draws=False)
# Samples a finished fit again, at length and on the same epochs.
FAST_FOR_DRAWS = InferenceMethod(
    partial(sample_fast, configs=DRAW_CONFIGS), batch_scale=0.125, keeps_reference=True
)


def get_method(name: str) -> InferenceMethod:
    """The method of this `name`, one of `settings.METHODS`."""
    if name == "fast":
        return FAST
    from bayesn_core.inference.pyro_methods.methods import PYRO_METHODS  # Pyro is slow to import

    return PYRO_METHODS[name]
