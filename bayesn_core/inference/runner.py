"""Run an inference method over a validated survey, batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from threading import RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from bayesn_core.errors import InputError
from bayesn_core.inference.batch import Batch, is_in_phase_range
from bayesn_core.inference.preparation import prepare_batch
from bayesn_core.inference.samples import WeightedSamples
from bayesn_core.model.trained_model import Model
from bayesn_core.settings import Settings, get_phase_range
from bayesn_core.survey.batching import choose_orders, map_in_threads, plan_batches
from bayesn_core.survey.containers import Survey

# Observations × wavelength nodes × dimensions in one batch.
MAX_BATCH_ELEMENTS = {"cpu": 1_600_000, "cuda": 100_000_000}
MAX_REUSED_BYTES = 31 * 2**20  # just under glibc's limit
_GPU_LOCK = RLock()


@dataclass(frozen=True)
class InferenceMethod:
    """A function from a prepared batch to samples, and how to schedule it."""

    sample: Callable[[Any], Iterator[Any]]  # `Batch` to `Attempts`, unless `pack` is given
    batch_scale: float = 1.0  # its batches' size, relative to `MAX_BATCH_ELEMENTS`
    uses_pyro: bool = False  # Pyro needs autograd, and its global state allows no threads
    stores_draws: bool = True  # whether results keep draws, because it is too slow to run again
    keeps_reference: bool = False  # whether the epochs are those about each given t0
    pack: Callable[[Survey, Model, Settings], Any] | None = None  # replaces packing and preparation
    choose_orders: Callable[[Survey, Model], np.ndarray] = choose_orders


def run_method[Key: Hashable](
    survey: Survey,
    model: Model,
    settings: Settings,
    method: InferenceMethod,
    measure: Callable[[WeightedSamples], Mapping[Key, Tensor]],
    progress: bool = False,
) -> dict[Key, np.ndarray]:
    """What `measure` takes from each supernova's last samples. Those with a `problem` get NaN."""
    indices = np.flatnonzero(survey.meta["problem"].to_numpy(object) == "")
    columns: dict[Key, np.ndarray] = {}
    if len(indices) == 0:
        return columns
    valid = survey if len(indices) == len(survey) else survey.take(indices)
    device_type = get_device_type(settings.device)
    _raise_malloc_thresholds()

    def fit_batch(rows: np.ndarray) -> list[tuple[np.ndarray, dict[Key, np.ndarray]]]:
        subset = valid if len(batches) == 1 and (np.diff(rows) > 0).all() else valid.take(rows)
        # One batch fills a GPU, so concurrent fits would only multiply the memory.
        lock = _GPU_LOCK if device_type == "cuda" else nullcontext()
        with lock, torch.inference_mode(not method.uses_pyro):
            attempts = method.sample(_pack_batch(subset, model, settings, method))
            return [
                (indices[rows[samples.rows.cpu().numpy()]], _to_numpy(measure(samples)))
                for samples in attempts
            ]

    max_nodes = int(MAX_BATCH_ELEMENTS[device_type] * method.batch_scale / (model.n_nu + 4))
    lengths = _estimate_epoch_counts(valid, model, settings)
    orders = method.choose_orders(valid, model)
    is_threaded = not method.uses_pyro and device_type == "cpu"
    batches = plan_batches(orders, lengths, max_nodes, method.pack is None, is_threaded)
    outputs: Iterator = (map_in_threads if is_threaded else map)(fit_batch, batches)
    with tqdm(total=len(valid), unit=" SN", delay=1, leave=False, disable=not progress) as bar:
        for attempts, batch_rows in zip(outputs, batches, strict=True):
            for rows, values in attempts:
                store_rows(columns, len(survey), rows, values)
            bar.update(len(batch_rows))
    return columns


def store_rows[Key](
    columns: dict[Key, np.ndarray],
    row_count: int,
    rows: np.ndarray,
    values: Mapping[Key, np.ndarray],
) -> None:
    """Write `values` into `rows` of `columns`, which are created and widened with NaN as needed."""
    for key, value in values.items():
        if key not in columns:
            columns[key] = np.full((row_count, *value.shape[1:]), np.nan)
        if value.ndim != 2:
            columns[key][rows] = value
            continue
        if (missing := value.shape[1] - columns[key].shape[1]) > 0:
            columns[key] = np.pad(columns[key], [(0, 0), (0, missing)], constant_values=np.nan)
        columns[key][rows, : value.shape[1]] = value


def get_device_type(device: str) -> str:
    """Either "cpu" or "cuda", once `device` is known to exist."""
    device_type, _, index = device.partition(":")
    if device == "cpu":
        return device
    if device_type != "cuda" or not (index or "0").isdigit():
        raise InputError(f"`device` must be cpu, cuda or cuda:N; got {device!r}.")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"torch finds no GPU {device!r} on this machine: set `device` to cpu.")
    return device_type


@cache
def _raise_malloc_thresholds() -> None:
    """Free one large block, so that glibc reuses smaller ones: see M_MMAP_THRESHOLD in mallopt(3).

    Otherwise it maps new pages for each large tensor, which takes nearly a tenth of a fit's time.
    """
    torch.empty(MAX_REUSED_BYTES, dtype=torch.uint8, device="cpu")


def _pack_batch(survey: Survey, model: Model, settings: Settings, method: InferenceMethod) -> Any:
    if method.pack is not None:
        return method.pack(survey, model, settings)
    return prepare_batch(Batch.from_survey(survey, model, settings), method.keeps_reference)


def _to_numpy[Key](tensors: Mapping[Key, Tensor]) -> dict[Key, np.ndarray]:
    return {key: tensor.detach().cpu().numpy() for key, tensor in tensors.items()}


def _estimate_epoch_counts(survey: Survey, model: Model, settings: Settings) -> np.ndarray:
    """Roughly how many epochs each fit will use."""
    t0, t0_guess, z = (survey.meta[key].to_numpy(float) for key in ("t0", "t0_guess", "z_helio"))
    index = survey.supernova_index
    phase = (survey.mjd - np.where(np.isfinite(t0), t0, t0_guess)[index]) / (1 + z)[index]
    counts = survey.count_observations(is_in_phase_range(phase, get_phase_range(model, settings)))
    # Without a useful guess, assume the worst. Far epochs are padded too, though at little cost.
    return np.where(counts > 0, np.maximum(counts, survey.counts // 8), survey.counts)
