"""Weighted EM for normal mixtures, and the connected groups of a mixture's components.

EM is from Dempster, Laird and Rubin (1977). scikit-learn's mixtures do not accept sample weights.
"""

import numpy as np
from scipy.sparse.csgraph import connected_components

from marglik.numerics.arrays import Array, Indices, Mask
from marglik.numerics.weights import compute_kish_ess
from marglik.proposals.affine import Affine, Transport, fit_affine
from marglik.proposals.mixture import Mixture

MAX_CLUSTERS = 32


def merge_duplicate_points(points: Array, weights: Array) -> tuple[Array, Array]:
    """Return the distinct `points` and their normalized total weights."""
    _, first, copies = np.unique(points.sum(axis=1), return_index=True, return_inverse=True)
    return points[first], np.bincount(copies, weights) / weights.sum()


def run_em(mixture: Mixture, points: Array, weights: Array, iterations: int) -> Mixture:
    """Run EM for `iterations` steps, removing components with negligible weight."""
    for _ in range(iterations):
        responsibilities = mixture.compute_responsibilities(points) * weights
        kept = np.flatnonzero(responsibilities.sum(axis=1) > 0.1 / len(points))
        components = []
        for k in kept:
            rows = responsibilities[k] > 1e-6 * responsibilities[k].max()
            components.append(
                fit_affine(points[rows], responsibilities[k, rows], mixture.components[k].frame)
            )
        mixture = Mixture.from_masses(components, responsibilities[kept].sum(axis=1))
    return mixture


def _split_component(
    component: Affine, points: Array, weights: Array, rng: np.random.Generator
) -> Mixture | None:
    """Return two normals if their log-likelihood gain exceeds a penalty for the parameters."""
    size, d = compute_kish_ess(weights), points.shape[1]
    if size < 10 + 2 * d:
        return None
    weights, whitened = weights / weights.sum(), component.whiten(points)
    # Whitening hides a gap between groups, so project on the major axis, the direction of minimum
    # kurtosis, the direction of skewness, and one random point.
    radii = weights * np.square(whitened).sum(axis=1)
    by_kurtosis = np.linalg.eigh((whitened * radii[:, None]).T @ whitened)[1]
    widest = np.linalg.svd(component.factor)[2][0]
    projections = (
        whitened
        @ np.array(
            [
                widest,
                by_kurtosis[:, 0],
                radii @ whitened,
                whitened[rng.choice(len(whitened), p=weights)],
            ]
        ).T
    )
    is_upper = max(
        (_find_two_means_split(column, weights) for column in projections.T),
        key=lambda split: split[0],
    )[1]
    if min(compute_kish_ess(weights * is_upper), compute_kish_ess(weights * ~is_upper)) < 3:
        return None
    halves = [fit_affine(points[rows], weights[rows], component) for rows in (is_upper, ~is_upper)]
    masses = [float(weights @ is_upper), float(weights @ ~is_upper)]
    pair = run_em(Mixture.from_masses(halves, masses), points, weights, 3)
    gain = weights @ (
        pair.log_density(points) - Mixture.from_masses([component]).log_density(points)
    )
    return pair if gain > 0.04 + (3 * d + d * d / 4 + 4) / size else None


def _find_two_means_split(values: Array, weights: Array) -> tuple[float, Mask]:
    """Return the largest variance fraction that a threshold explains, and the values above it."""
    order = np.argsort(values)
    centered = values - weights @ values
    mass, moment = np.cumsum(weights[order])[:-1], np.cumsum((weights * centered)[order])[:-1]
    explained = moment**2 / (mass * (1 - mass) + 1e-3) / (weights @ centered**2 + 1e-300)
    best = np.argmax(explained)
    return float(explained[best]), np.asarray(values > values[order[best]])


def fit_clusters(
    points: Array, weights: Array, start: Mixture, rng: np.random.Generator
) -> Mixture:
    """Refit `start`, and split each component that two normals fit better."""
    points, weights = merge_duplicate_points(points, weights)
    mixture = run_em(start, points, weights, 2)
    components: list[Transport] = []
    mixture_weights = []
    responsibilities = mixture.compute_responsibilities(points)
    for component, mixture_weight, responsibility in zip(
        mixture.components, mixture.weights, responsibilities, strict=True
    ):
        rows = responsibility > 0.01
        may_split = len(mixture.components) < MAX_CLUSTERS
        pair = (
            _split_component(component.frame, points[rows], (responsibility * weights)[rows], rng)
            if may_split
            else None
        )
        components += pair.components if pair else [component]
        mixture_weights += list(mixture_weight * pair.weights) if pair else [mixture_weight]
    return Mixture.from_masses(components, mixture_weights)


def label_connected_components(responsibilities: Array, weights: Array) -> Indices:
    """Label the components so that those with overlapping posterior mass have one label."""
    weighted = responsibilities * weights
    mass = weighted.sum(axis=1)
    overlaps = weighted @ responsibilities.T
    # A very light component links only to its nearest neighbor, so it cannot join two groups.
    np.fill_diagonal(overlaps, 0)
    linked = (overlaps > 0.01 * np.minimum.outer(mass, mass)) & (
        overlaps > 1e-3 * np.maximum.outer(mass, mass)
    )
    smaller_components = np.flatnonzero(overlaps.max(axis=1) > 0.01 * mass)
    linked[smaller_components, overlaps[smaller_components].argmax(axis=1)] = True
    return np.asarray(connected_components(linked, directed=False)[1], dtype=np.intp)
