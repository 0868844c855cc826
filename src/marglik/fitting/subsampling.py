"""Small weighted samples that approximate a large one, for repeated likelihood evaluations."""

import numpy as np

from marglik.families.summaries.observations import Observations, concatenate_observations
from marglik.numerics.arrays import Array


def thin_observations(sample: Observations, size: int) -> Observations:
    """About `size` of the rows of each kind, the extremes among them."""
    return concatenate_observations(
        [_thin_rows(rows, size) for rows in _split_by_censoring(sample)]
    )


def bin_observations(sample: Observations, size: int) -> Observations:
    """Two rows for each of about `size` bins of each kind, with the bin's mean and variance."""
    parts = []
    for rows in _split_by_censoring(sample):
        if len(rows) <= 2 * size:
            parts.append(rows)
        elif rows.upper is None:
            parts.append(Observations(*_compute_two_point_bins(rows.values, rows.weights, size)))
        elif np.isinf(rows.upper[0]):
            low, weights = _compute_two_point_bins(rows.values, rows.weights, size)
            parts.append(Observations(low, weights, np.full_like(low, np.inf)))
        elif np.isinf(rows.values[0]):
            high, weights = _compute_two_point_bins(rows.upper, rows.weights, size)
            parts.append(Observations(np.full_like(high, -np.inf), weights, high))
        else:  # intervals have no total order to bin them by
            parts.append(_thin_rows(rows, 2 * size))
    return concatenate_observations(parts)


def _split_by_censoring(sample: Observations) -> list[Observations]:
    """The exact, left-, right- and interval-censored rows separately, so that no type is lost."""
    low, high, counts = sample.intervals
    censored, left, right = Observations(low, counts, high), np.isinf(low), np.isinf(high)
    groups = [sample.exact, *(censored.take(rows) for rows in (left, right, ~(left | right)))]
    return [rows for rows in groups if len(rows)]


def _thin_rows(sample: Observations, size: int) -> Observations:
    if len(sample) <= size:
        return sample
    # Random rows, not every k-th, which could alias with a periodic row order.
    probabilities = None if sample.weights is None else sample.weights / sample.n
    rows = np.random.default_rng(0).choice(len(sample), 8 * size, p=probabilities)
    rows = rows[np.argsort(sample.take(rows).impute_censored().values)][4::8]
    upper_ends = sample.values if sample.upper is None else sample.upper
    selected = sample.take(np.append(rows, [upper_ends.argmin(), sample.values.argmax()]))
    weights = np.append(np.full(size, (sample.n - 2) / size), [1.0, 1.0])
    return Observations(selected.values, weights, selected.upper)


def _compute_two_point_bins(x: Array, weights: Array | None, size: int) -> tuple[Array, Array]:
    """Values and their weights. The bins narrow toward both ends, down to single values."""
    if weights is None:
        x, weights = np.sort(x), np.ones(len(x))
    else:
        order = np.argsort(x)
        x, weights = x[order], weights[order]
    max_logit = np.log(len(x)) + 1
    ranks = len(x) / (1 + np.exp(np.linspace(max_logit, -max_logit, size)))
    starts = np.unique(ranks.astype(np.intp))
    totals, lengths = np.add.reduceat(weights, starts), np.diff([*starts, len(x)])
    means = np.add.reduceat(weights * x, starts) / totals
    squares = np.add.reduceat(weights * (x - np.repeat(means, lengths)) ** 2, starts)
    nodes = means + np.outer([-1, 1], np.sqrt(squares / totals))
    return np.clip(nodes, x[0], x[-1]).ravel(), np.tile(totals / 2, 2)
