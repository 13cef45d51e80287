"""Split a survey into batches of similar supernovae, and process them in threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations

import numpy as np
import torch

from bayesn_core.model.flux import find_distinct_tables
from bayesn_core.model.quadrature import MIN_TOLERANCE, choose_order, locate_redshift
from bayesn_core.model.trained_model import Model
from bayesn_core.survey.containers import Survey
from bayesn_core.tensor_ops import split_range

MAX_THREADS = 4  # more would only wait for the interpreter's lock
TOLERANCE_SIGMAS = 0.5  # the worst quadrature error allowed, in errors of the most precise point
TOLERANCE_MARGIN = 4  # a band gets fewer nodes than the others only if it is this much within
MIN_LENGTH = 24  # a shorter light curve costs as much as one of this many observations
OBSERVATION_COST = 4  # what an observation costs besides its nodes, in nodes
BATCH_COST = 0.5  # the overhead of a batch's calls, as a fraction of `max_nodes`
MAX_COST_FRACTION, MIN_SPLIT_SIZE = 0.6, 64  # a batch above both is halved, for a second thread
MAX_TOLERANCE_LEVEL = 5  # the tolerance is at most 2⁵ times `MIN_TOLERANCE`: 24 mmag


def choose_orders(survey: Survey, model: Model) -> np.ndarray:
    """For each supernova, the largest of `choose_band_orders`."""
    return np.maximum.reduceat(choose_band_orders(survey, model), survey.starts)


def choose_band_orders(survey: Survey, model: Model) -> np.ndarray:
    """The wavelength nodes that each observation's band needs, given its supernova's precision.

    The tolerance bounds the error at the worst phase for an extreme supernova. Typical errors are
    tens of times smaller, and move posterior means by about 0.01 σ.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        snr_max = np.fmax.reduceat(np.abs(survey.flux) / survey.flux_err, survey.starts)
        level = np.nan_to_num(np.log2(TOLERANCE_SIGMAS / MIN_TOLERANCE / snr_max))
    level = level.clip(0, MAX_TOLERANCE_LEVEL).astype(int)
    block = locate_redshift(survey.meta["z_helio"].to_numpy(float))[0]
    level_count = MAX_TOLERANCE_LEVEL + 1
    keys = (block * level_count + level)[survey.supernova_index]
    pairs, pair_index = find_distinct_tables(survey.bands, survey.band, keys)

    def choose_at_tolerance(factor: float) -> np.ndarray:
        orders = [
            choose_order(model, band, key // level_count, factor * 2 ** (key % level_count))
            for band, key in pairs
        ]
        return np.array(orders)[pair_index]

    largest = np.maximum.reduceat(choose_at_tolerance(MIN_TOLERANCE), survey.starts)
    # If every band only just met the tolerance, their errors would add up.
    ample = choose_at_tolerance(MIN_TOLERANCE / TOLERANCE_MARGIN)
    return np.minimum(ample, largest[survey.supernova_index])


def plan_batches(
    order: np.ndarray,
    length: np.ndarray,
    max_nodes: int,
    has_band_orders: bool = False,
    is_threaded: bool = True,
) -> list[np.ndarray]:
    """The indices in each batch, costliest first. The plan does not depend on the machine.

    Args:
        order, length: each supernova's wavelength nodes and observations. A batch is padded to the
            largest of each, so it holds similar ones.
        max_nodes: about the largest sum of order × length in a batch.
        has_band_orders: whether each band keeps its own order in a batch. Otherwise a batch has one
            order, so that a supernova's result is independent of the rest.
        is_threaded: whether the batches run concurrently, so that none should be most of the work.
    """
    length = length.clip(min=MIN_LENGTH)

    def estimate_cost(indices: np.ndarray) -> float:
        padded = len(indices) * length[indices].max() * (order[indices].max() + OBSERVATION_COST)
        return padded + BATCH_COST * max_nodes

    # Each doubling of the length starts a new group. Then groups merge while that saves time.
    group_keys = order * 64 + np.ceil(np.log2(length / MIN_LENGTH)).astype(int)
    groups = [np.flatnonzero(group_keys == key) for key in np.unique(group_keys)]
    while len(groups) > 1:
        costs = list(map(estimate_cost, groups))
        savings = {
            (i, j): costs[i] + costs[j] - estimate_cost(np.concatenate([first, second]))
            for (i, first), (j, second) in combinations(enumerate(groups), 2)
            if has_band_orders or order[first[0]] == order[second[0]]
        }
        if max(savings.values(), default=0) <= 0:
            break
        i, j = max(savings, key=savings.__getitem__)
        groups[i] = np.concatenate([groups[i], groups.pop(j)])

    batches, max_cost = [], MAX_COST_FRACTION * sum(map(estimate_cost, groups))
    for group in groups:
        indices = group[np.lexsort((length[group], order[group]))]
        # Most of a supernova's bands need under half of its largest order.
        node_count = max(order[group].max() / (2 if has_band_orders else 1), 4)
        size = int(max_nodes / (node_count * length[group].mean()))
        if is_threaded and len(group) > MIN_SPLIT_SIZE and estimate_cost(group) > max_cost:
            size = min(size, -(-len(group) // 2))
        batches += [indices[part] for part in split_range(len(group), size)]
    return sorted(batches, key=estimate_cost, reverse=True)


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`function` of each item in order, on as many threads as torch would have used.

    `items` are consumed only a little ahead of the results. A nested call runs in its own thread.
    """
    with limit_torch_threads() as core_count:
        if core_count == 1 or (isinstance(items, Sequence) and len(items) <= 1):
            yield from map(function, items)
            return
        size = min(core_count, MAX_THREADS)
        pool = ThreadPoolExecutor(size, initializer=_THREAD_LIMIT.limit_current_thread)
        try:
            yield from pool.map(function, items, buffersize=2 * size)
        finally:
            pool.shutdown(cancel_futures=True)


class _ThreadLimit:
    """torch's thread count is per thread, but setting it also sets that of every later thread.

    So the user's count is read only when no fit is running, and every fit restores that value.
    """

    def __init__(self) -> None:
        self.lock, self.local = threading.Lock(), threading.local()
        self.active_count = self.user_thread_count = 0

    def limit_current_thread(self) -> None:
        torch.get_num_threads()  # torch initialises a thread on first use, overwriting its count
        torch.set_num_threads(1)
        self.local.is_limited = True


_THREAD_LIMIT = _ThreadLimit()


@contextmanager
def limit_torch_threads() -> Iterator[int]:
    """Run torch on one core in this thread, and yield the number of cores that it had.

    The operations are too small to share: beside a busy process, torch's threads run many times
    slower than one.
    """
    state = _THREAD_LIMIT
    if getattr(state.local, "is_limited", False):
        yield 1
        return
    with state.lock:
        if state.active_count == 0:
            state.user_thread_count = torch.get_num_threads()
        state.active_count += 1
        state.limit_current_thread()
    try:
        yield state.user_thread_count
    finally:
        with state.lock:
            torch.set_num_threads(state.user_thread_count)
            state.local.is_limited = False
            state.active_count -= 1
