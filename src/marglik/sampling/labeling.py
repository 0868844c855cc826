"""Restrict a symmetric posterior to one labeling of its components.

Each label in turn selects one of the remaining components, with a probability proportional to a
normal density: a Plackett-Luce distribution h over the symmetric images of a point. The images'
probabilities sum to one, so the posterior times h, times the number of images, has the same
integral as the posterior. It is smooth, and costs k² terms for k components, not k!.
"""

from dataclasses import dataclass, replace

import numpy as np

from marglik.numerics.arrays import Array, Indices, Mask, as_array
from marglik.numerics.weights import logsumexp
from marglik.sampling.symmetry import ComponentGroup, Symmetry

_FIT_ITERATIONS = 4


@dataclass(frozen=True, slots=True, eq=False)
class _GroupLabels:
    """A diagonal normal for each label of a group."""

    group: ComponentGroup
    is_logarithmic: Mask  # (m,)
    means: Array  # (k, m)
    scales: Array  # (k, m)

    @property
    def selection_order(self) -> Indices:
        """The best localized label selects first, and a diffuse one takes the remainder."""
        return np.argsort(np.log(self.scales).sum(axis=1), kind="stable")

    def compute_features(self, values: Array) -> Array:
        features = self.group.compute_reflections(values)
        features[..., self.is_logarithmic] = np.log(features[..., self.is_logarithmic])
        return np.clip(np.nan_to_num(features), -1e100, 1e100)

    def compute_scores(self, features: Array, label: int) -> Array:
        standardized = (features - self.means[label]) / self.scales[label]
        return as_array(-0.5 * np.einsum("...i,...i->...", standardized, standardized))

    def compute_log_probability(self, values: Array) -> Array:
        """Return the log probability that every label keeps its own, unreflected component."""
        features, order = self.compute_features(values), self.selection_order
        total = np.zeros(len(values))
        for position, label in enumerate(order):
            scores = self.compute_scores(features[:, order[position:]], label)
            total += scores[:, 0, 0] - logsumexp(scores.transpose(1, 2, 0).reshape(-1, len(values)))
        return total

    def relabel(self, values: Array, rng: np.random.Generator | None) -> Array:
        features, rows = self.compute_features(values), np.arange(len(values))
        sources, flip_indices = np.empty((2, len(values), self.group.size), dtype=np.intp)
        is_taken = np.zeros(sources.shape, dtype=bool)
        for label in self.selection_order:
            scores = np.maximum(self.compute_scores(features, label), -1e300)
            if rng is not None:
                scores += rng.gumbel(size=scores.shape)
            scores[is_taken] = -np.inf
            selected = scores.reshape(len(values), -1).argmax(axis=1)
            sources[:, label], flip_indices[:, label] = np.divmod(selected, len(self.group.flips))
            is_taken[rows, sources[:, label]] = True
        return self.group.apply(values, sources, flip_indices)

    def fit(self, values: Array) -> _GroupLabels:
        features = self.compute_features(values)[:, :, 0]
        means = np.median(features, axis=0)
        deviations = 1.25 * np.abs(features - means).mean(axis=0)
        return replace(self, means=means, scales=deviations + 1e-12 * np.abs(means) + 1e-100)


def _sort_labels(labels: _GroupLabels, values: Array) -> Array:
    """Order the components by their best separated column, each in its positive reflection."""
    group = labels.group
    reflections = group.compute_reflections(np.median(values, axis=0)[None])[0]
    separation = np.abs(reflections[:, 0] - group.centers) / labels.scales * group.flips.any(axis=0)
    flip_indices = reflections[np.arange(group.size), :, separation.argmax(axis=1)].argmax(axis=1)
    values = group.apply(values, np.arange(group.size)[None], flip_indices[None])
    labels = labels.fit(values)
    gaps = np.abs(labels.means[:, None] - labels.means) / (labels.scales[:, None] + labels.scales)
    sources = np.argsort(labels.means[:, np.log1p(gaps).sum(axis=(0, 1)).argmax()])
    return group.apply(values, sources[None], np.zeros((1, group.size), dtype=np.intp))


def _fit_group_labels(group: ComponentGroup, values: Array, reference_row: int) -> _GroupLabels:
    pooled = values[:, group.columns].reshape(-1, group.columns.shape[1])
    low, high = np.quantile(pooled, [0.1, 0.9], axis=0)
    is_logarithmic = (pooled.min(axis=0) > 0) & ~group.flips.any(axis=0)
    is_logarithmic &= np.median(pooled, axis=0) < low + 0.3 * (high - low)
    labels = _GroupLabels(group, is_logarithmic, pooled[:0], pooled[:0])
    features = labels.compute_features(values)
    spread = np.abs(features - np.median(features, axis=(0, 1, 2))).mean(axis=(0, 1, 2)) + 1e-100
    scales = np.tile(spread, (group.size, 1))
    labels = replace(labels, means=features[reference_row, :, 0], scales=scales)
    for _ in range(_FIT_ITERATIONS):
        values = labels.relabel(values, None)
        labels = labels.fit(values)
    return labels.fit(_sort_labels(labels, values))


@dataclass(frozen=True, slots=True, eq=False)
class Labeling:
    """A distribution over the symmetric images of each point, concentrated on one labeling."""

    symmetry: Symmetry
    groups: tuple[_GroupLabels, ...]

    @classmethod
    @np.errstate(all="ignore")
    def fit(cls, symmetry: Symmetry, points: Array, reference_row: int) -> Labeling:
        """Align `points`, starting from the labels of one of them (Stephens, 2000)."""
        values = symmetry.coordinates.to_values(points)
        return cls(
            symmetry, tuple(_fit_group_labels(g, values, reference_row) for g in symmetry.groups)
        )

    @np.errstate(all="ignore")
    def compute_log_weight(self, points: Array) -> Array:
        """Return the log of the density of this labeling over the symmetric density."""
        log_weight = np.full(len(points), sum(np.log(float(g.group.order)) for g in self.groups))
        if len(points):
            values = self.symmetry.coordinates.to_values(points)
            log_weight += sum(labels.compute_log_probability(values) for labels in self.groups)
        return np.where(np.isnan(log_weight), -np.inf, log_weight)

    @np.errstate(all="ignore")
    def relabel(self, points: Array, rng: np.random.Generator | None = None) -> Array:
        """Return the likeliest image of each point or, given `rng`, a sampled one."""
        if not len(points):
            return points
        values = original = self.symmetry.coordinates.to_values(points)
        for labels in self.groups:
            values = labels.relabel(values, rng)
        images = self.symmetry.coordinates.to_points(values)
        is_changed = (values != original).any(axis=1) & np.isfinite(images).all(axis=1)
        return np.where(is_changed[:, None], images, points)
