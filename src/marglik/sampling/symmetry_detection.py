"""Find exchangeable components and sign flips from ties in the log density.

At a point where all components are equal, perturbing the same column of any of them has the same
effect. That gives the orbits of the columns; perturbing pairs shows which belong together.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special
from scipy.sparse.csgraph import connected_components

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices, Mask, as_array
from marglik.results.layout import Layout
from marglik.runtime.evaluator import Evaluator
from marglik.sampling.reparameterization import shift_periodic
from marglik.sampling.symmetry import ComponentGroup, Symmetry, SymmetryCoordinates

MAX_COLUMN_COUNT = 150
# Symmetric images count as separate modes if the log density drops this much between them.
MIN_BARRIER = 3.0
_MAX_PRIOR_DISTANCE = 0.2  # Kolmogorov distance between priors that may be equal
_MAX_FLIP_COUNT = 8
_MAX_ARRAY_COUNT = 6


@dataclass(frozen=True, slots=True)
class _Probe:
    """Evaluates the model in symmetry coordinates."""

    evaluator: Evaluator
    coordinates: SymmetryCoordinates
    prior_values: Array
    best_values: Array  # at the best points known
    simplexes: tuple[Indices, ...]  # columns that sum to one

    def __call__(self, values: Array) -> Array:
        values = values.reshape(-1, values.shape[-1]).copy()
        for columns in self.simplexes:
            values[:, columns] /= values[:, columns].sum(axis=-1, keepdims=True)
        return self._evaluate(self.coordinates.to_points(values))

    def _evaluate(self, points: Array) -> Array:
        try:
            return self.evaluator(points, remote=np.ones(len(points), dtype=bool)).log_density
        except InputError:
            # A valid likelihood may be singular where components coincide.
            return np.full(len(points), np.nan)

    def has_barrier(self, columns: Indices, image_values: Array) -> bool:
        """Whether the density drops between a best point and its image in `columns`."""
        images = self.best_values.copy()
        images[:, columns] = image_values
        start, end = map(self.coordinates.to_points, (self.best_values, images))
        midpoints, axes = (start + end) / 2, list(self.evaluator.target.periodic_axes)
        differences = (special.ndtr(end[:, axes]) - special.ndtr(start[:, axes]) + 0.5) % 1 - 0.5
        midpoints[:, axes] = shift_periodic(start[:, axes], differences / 2).clip(-7, 7)
        # The probit's Jacobian would make the cut of a periodic axis look like a barrier.
        best, middle = (
            self._evaluate(p) + np.square(p[:, axes]).sum(axis=1) / 2 for p in (start, midpoints)
        )
        return bool(np.any(np.isfinite(best) & ~(middle > best - MIN_BARRIER)))

    def has_permutation_barrier(self, orbits: Sequence[Indices]) -> bool:
        shifted = np.concatenate([np.roll(orbit, 1) for orbit in orbits])
        return self.has_barrier(np.concatenate(orbits), self.best_values[:, shifted])

    def has_flip_barrier(self, columns: Indices, centers: Array) -> bool:
        return self.has_barrier(columns, 2 * centers[columns] - self.best_values[:, columns])

    def is_symmetric(self, group: ComponentGroup, rng: np.random.Generator) -> bool:
        values = np.tile(np.vstack([self.best_values, self.prior_values[:3]]), (4, 1))
        before, after = self(np.stack([values, group.sample_images(values, rng)])).reshape(2, -1)
        is_equal = np.isclose(before, after, rtol=1e-6, atol=1e-6)
        return bool(is_equal.all() and np.isfinite(before).any())


def _are_tied(first: Array, second: Array, base: float) -> Mask:
    return np.asarray(np.abs(first - second) <= 1e-4 * np.abs(first - base) + 1e-11 * abs(base))


def _list_connected_sets(is_linked: Mask) -> list[Indices]:
    count, labels = connected_components(is_linked, directed=False)
    return [np.flatnonzero(labels == label) for label in range(count)]


def _find_simplexes(layout: Layout, values: Array) -> tuple[Indices, ...]:
    columns = layout.unpack(np.arange(float(layout.size)))
    return tuple(
        columns[name].astype(np.intp)
        for name, part in layout.unpack(values).items()
        if part.ndim > 1 and np.allclose(part.sum(axis=-1), 1)
    )


def _group_by_prior(prior_values: Array) -> list[Indices]:
    levels = np.linspace(0.1, 0.9, 9)
    quantiles, ordered = np.quantile(prior_values, levels, axis=0), np.sort(prior_values, axis=0)
    ranks = np.array([np.searchsorted(column, quantiles) for column in ordered.T]) / len(ordered)
    return _list_connected_sets(np.abs(ranks - levels[:, None]).max(axis=1) < _MAX_PRIOR_DISTANCE)


def _find_tied_components(probe: _Probe, rng: np.random.Generator) -> Iterator[Indices]:
    """Yield candidate components, shape (k, m), from ties at a point where all are equal."""
    size = probe.prior_values.shape[1]
    base, steps, classes = np.empty(size), np.zeros((size, size)), np.empty(size, dtype=np.intp)
    for index, columns in enumerate(_group_by_prior(probe.prior_values)):
        levels = rng.uniform([0.55, 0.75], [0.65, 0.85])
        low, high = np.quantile(probe.prior_values[:, columns], levels)
        base[columns], steps[columns, columns], classes[columns] = low, high - low, index
    if np.bincount(classes).max() == 1:
        return
    center, *rest = probe(np.vstack([base, base + steps]))
    effects = np.array(rest)
    is_tied = _are_tied(effects[:, None], effects, center) & (classes[:, None] == classes)
    orbits = [orbit for orbit in _list_connected_sets(is_tied) if len(orbit) > 1]
    if not orbits or not probe.has_permutation_barrier(orbits):
        return

    def match(first: Indices, second: Indices) -> Indices | None:
        """Order `second` so that each column interacts specially with that of `first`."""
        if len(first) != len(second):
            return None
        pairs = probe(base + steps[first][:, None] + steps[second]).reshape(len(first), -1)
        tie_counts = _are_tied(pairs[:, :, None], pairs[:, None], center).sum(axis=2)
        partners = np.arange(2) if len(first) == 2 else tie_counts.argmin(axis=1)
        is_matched = (tie_counts.min(axis=1) == 1).all() and len(set(partners)) == len(first)
        return second[partners] if is_matched else None

    while orbits:
        linked = [orbits.pop(0)]
        for first in linked:  # grows during the loop: a breadth-first search
            matches = [match(first, second) for second in orbits]
            linked += [matched for matched in matches if matched is not None]
            orbits = [o for o, matched in zip(orbits, matches, strict=True) if matched is None]
        yield np.column_stack(linked)


def _list_array_components(layout: Layout) -> Iterator[Indices]:
    """Yield candidate components from the arrays that share an axis length, most arrays first."""
    arrays = [a.astype(np.intp) for a in layout.unpack(np.arange(float(layout.size))).values()]
    for length in sorted({length for shape in layout.shapes for length in shape} - {1}):
        parts = [
            np.moveaxis(array, array.shape.index(length), 0).reshape(length, -1)
            for array in arrays
            if length in array.shape
        ][:_MAX_ARRAY_COUNT]
        for count in range(len(parts), 0, -1):
            yield from map(np.hstack, itertools.combinations(parts, count))


def _find_flips(probe: _Probe, rng: np.random.Generator) -> tuple[list[Indices], Array]:
    """Return sets of columns that may be reflected together, and each column's center."""
    low, high = np.quantile(probe.prior_values, [0.1, 0.9], axis=0)
    middle = probe.coordinates.to_values(np.zeros((1, probe.coordinates.target.ndim)))[0]
    centers = np.where(np.abs(low + high) < 0.3 * (high - low), 0.0, middle)
    is_candidate = np.abs(low + high - 2 * centers) < 0.3 * (high - low)
    for columns in probe.simplexes:
        is_candidate[columns] = False
    if not is_candidate.any():
        return [], centers
    base = np.where(is_candidate, centers, probe.best_values[0])
    steps = np.diag(rng.uniform(0.1, 0.2, len(base)) * (high - low))
    columns = np.flatnonzero(is_candidate)
    center, *rest = probe(base + np.vstack([0 * base, steps[columns], -steps[columns]]))
    up, down = np.reshape(rest, (2, -1))
    columns = columns[_are_tied(up, down, center)]
    if not columns.size or not probe.has_flip_barrier(columns, centers):
        return [], centers
    first, second = (columns[indices] for indices in np.triu_indices(len(columns), 1))
    same, opposite = probe(base + steps[first] + [steps[second], -steps[second]]).reshape(2, -1)
    is_linked = np.zeros((len(base),) * 2, dtype=bool)
    is_linked[first, second] = ~_are_tied(same, opposite, center)
    return [
        columns[rows] for rows in _list_connected_sets(is_linked[np.ix_(columns, columns)])
    ], centers


def _add_flip(group: ComponentGroup, columns: Indices, centers: Array) -> ComponentGroup | None:
    """Return `group` with the reflection of `columns`, if they lie within one component."""
    is_flipped = np.isin(group.columns, columns)
    component = is_flipped.sum(axis=1).argmax()
    flip = is_flipped[component]
    is_new = not group.flips[:, flip].any() and len(group.flips) < _MAX_FLIP_COUNT
    if flip.sum() < len(columns) or not is_new:
        return None
    return replace(
        group,
        flips=np.vstack([group.flips, group.flips | flip]),
        centers=np.where(flip, centers[group.columns[component]], group.centers),
    )


def _find_permutations(probe: _Probe, rng: np.random.Generator) -> list[ComponentGroup]:
    layout, groups = probe.coordinates.target.layout, list[ComponentGroup]()
    candidates = _find_tied_components(probe, rng)
    if layout.size == probe.prior_values.shape[1]:
        candidates = itertools.chain(candidates, _list_array_components(layout))
    for columns in candidates:
        if any(np.isin(columns, group.columns).any() for group in groups):
            continue
        # One image of the best point rejects nearly every false candidate.
        best, image = probe.best_values[:1], probe.best_values[:1].copy()
        image[:, columns] = best[:, np.roll(columns, 1, axis=0)]
        at_best, at_image = probe(np.vstack([best, image]))
        if not np.isclose(at_best, at_image, rtol=1e-6, atol=1e-6):
            continue
        group = ComponentGroup.from_columns(columns)
        if probe.has_permutation_barrier(list(columns.T)) and probe.is_symmetric(group, rng):
            groups.append(group)
    return groups


@np.errstate(all="ignore")
def detect_symmetry(
    evaluator: Evaluator,
    best_points: Array,
    declared: Sequence[Indices],
    rng: np.random.Generator,
) -> Symmetry | None:
    """Return the symmetry that makes separate copies of the posterior's modes, if there is one.

    A symmetry that maps a mode to itself, as for independent parameters with equal posteriors,
    is ignored: it causes no label switching.

    Parameters
    ----------
    best_points : ndarray, shape (n, d)
        The highest points known, in the target's coordinates.
    declared : list of ndarray, shape (k, m)
        The parameter columns of components that the user has declared exchangeable.

    Raises
    ------
    InputError
        If a declared symmetry does not hold.
    """
    target = evaluator.target
    if not declared and (target.log_concave or not 1 < target.ndim <= MAX_COLUMN_COUNT):
        return None
    coordinates = SymmetryCoordinates.from_target(target)
    prior_values = as_array(np.nan_to_num(coordinates.to_values(target.sample_prior(1000, rng))))
    simplexes = _find_simplexes(target.layout, prior_values) if coordinates.are_parameters else ()
    best_values = coordinates.to_values(best_points)
    probe = _Probe(evaluator, coordinates, prior_values, best_values, simplexes)
    groups = [ComponentGroup.from_columns(columns) for columns in declared]
    for group in groups:
        if group.columns.max() >= prior_values.shape[1] or not probe.is_symmetric(group, rng):
            names = ", ".join(target.layout.labels[column] for column in group.columns[0])
            raise InputError(
                f"`exchangeable` declares {group.size} components ({names}; ...), but permuting "
                "them changes the log density. List every parameter of a component and give the "
                "components equal priors, or omit `exchangeable`."
            )
    groups = groups or _find_permutations(probe, rng)
    flips, centers = _find_flips(probe, rng)
    for columns in flips:
        index = next((i for i, g in enumerate(groups) if np.isin(g.columns, columns).any()), None)
        group = ComponentGroup.from_columns(columns[None]) if index is None else groups[index]
        extended = _add_flip(group, columns, centers)
        if (
            extended
            and probe.has_flip_barrier(columns, centers)
            and probe.is_symmetric(extended, rng)
        ):
            groups = [other for other in groups if other is not group] + [extended]
    return Symmetry(coordinates, tuple(groups)) if groups else None
