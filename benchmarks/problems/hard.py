"""Posteriors with tails, ridges, necks, boundaries or several modes.

Each family is written in its own coordinates, and takes an orthogonal matrix that maps them
into the model's: the identity, a permutation or a rotation.
"""

from collections.abc import Callable

import numpy as np
from scipy import special, stats

from benchmarks.problems.problem import Problem, Sampler, box_prior, log_normal, normal_prior
from marglik.numerics.arrays import Array

Density = Callable[[Array], Array]


def _make_bounded_problem(
    density: Density, sample: Sampler, half_width: float, rotation: Array, log_mass: float = 0.0
) -> Problem:
    """A likelihood of known mass, all but 1e-5 of it inside a uniform prior."""
    d = len(rotation)
    return Problem(
        lambda x: density(x @ rotation),
        *box_prior(half_width, d),
        log_mass - d * np.log(2 * half_width),
        lambda n, rng: sample(n, rng) @ rotation.T,
    )


def _make_unbounded_problem(
    density: Density, sample: Sampler, sd: float, rotation: Array, log_z: float
) -> Problem:
    """A likelihood too heavy-tailed for a box, with a normal prior."""

    def posterior(n: int, rng: np.random.Generator) -> Array:
        x = sample(3 * n + 100, rng)
        kept = rng.exponential(size=len(x)) > 0.5 * np.square(x / sd).sum(axis=1)
        return x[kept][:n] @ rotation.T

    return Problem(
        lambda x: density(x @ rotation), *normal_prior(sd, len(rotation)), log_z, posterior
    )


def make_student(d: int, rng: np.random.Generator, rotation: Array) -> Problem:
    """Multivariate Student t with 3 degrees of freedom."""
    scales, sd = np.exp(rng.uniform(-1, 0.5, d)), 20.0
    t = stats.multivariate_t(np.zeros(d), np.diag(scales**2), df=3)
    maximum = t.logpdf(np.zeros(d))
    # It is a normal whose precision is scaled by a gamma variable.
    logs, step = np.linspace(-25, 5, 3001, retstep=True)
    widths = np.sqrt(scales**2 * np.exp(-logs)[:, None] + sd**2)
    log_density = log_normal(0 * widths, widths) + stats.gamma.logpdf(
        np.exp(logs), 1.5, scale=2 / 3
    )
    return _make_unbounded_problem(
        lambda x: maximum - (3 + d) / 2 * np.log1p(np.square(x / scales).sum(axis=1) / 3),
        lambda n, rng: t.rvs(n, random_state=rng),
        sd,
        rotation,
        float(special.logsumexp(log_density + logs) + np.log(step)),
    )


def make_bananas(d: int, rng: np.random.Generator, rotation: Array) -> Problem:
    """Each odd axis follows a parabola in the axis before it."""
    pairs = d // 2
    bend = rng.uniform(0.5, 1, pairs) * rng.choice([-1, 1], pairs)
    scales = np.ones(d)
    scales[1::2] = rng.uniform(0.3, 0.6, pairs)

    def curve(x: Array) -> Array:
        offset = np.zeros_like(x)
        offset[:, 1::2] = bend * (x[:, : 2 * pairs : 2] ** 2 - 1)
        return offset

    def sample(n: int, rng: np.random.Generator) -> Array:
        x = rng.normal(0, scales, (n, d))
        return x + curve(x)

    return _make_bounded_problem(lambda x: log_normal(x - curve(x), scales), sample, 25, rotation)


def make_funnel(d: int, rng: np.random.Generator, rotation: Array) -> Problem:
    """Neal's funnel: the first axis is the log variance of the others."""
    spread, sd = rng.uniform(2.5, 3), 20.0

    def density(x: Array) -> Array:
        width = np.exp(np.clip(x[:, :1], -600, 600) / 2)
        return log_normal(x[:, :1], spread) + log_normal(x[:, 1:], width)

    def sample(n: int, rng: np.random.Generator) -> Array:
        v = rng.normal(0, spread, (n, 1))
        return np.hstack([v, np.exp(v / 2) * rng.standard_normal((n, d - 1))])

    v, step = np.linspace(-30, 30, 3001, retstep=True)
    log_density = stats.norm.logpdf(v, 0, spread) + stats.norm.logpdf(v, 0, sd)
    log_density += (d - 1) * stats.norm.logpdf(0, 0, np.sqrt(np.exp(v) + sd**2))
    return _make_unbounded_problem(
        density, sample, sd, rotation, float(special.logsumexp(log_density) + np.log(step))
    )


def _make_normal_mixture(weights: Array, centres: Array, scales: Array, rotation: Array) -> Problem:
    def density(x: Array) -> Array:
        terms = log_normal(x - centres[:, None], scales[:, None]) + np.log(weights)[:, None]
        return np.logaddexp.reduce(terms, axis=0)

    def sample(n: int, rng: np.random.Generator) -> Array:
        labels = rng.choice(len(weights), n, p=weights)
        return rng.normal(centres[labels], scales[labels])

    return _make_bounded_problem(density, sample, 10, rotation)


def make_modes(d: int, rng: np.random.Generator, rotation: Array, round_up_to: int = 10) -> Problem:
    """2 to 8 normals, with weights up to 10:1, and widths from 0.2 to 0.5.

    Up to d = `round_up_to` each mode has one width, so the narrowest has a tiny basin. Above that
    such a basin can be out of reach (see `benchmarks.limits`), and each axis has its own width.
    """
    k = rng.integers(2, 9)
    while True:
        centres = rng.uniform(-5, 5, (k, d))
        apart = np.linalg.norm(centres - centres[:, None], axis=2) + 99 * np.eye(k)
        if apart.min() > 3 and np.abs(centres @ rotation.T).max() < 7.5:
            break
    weights = 10 ** rng.uniform(0, 1, k)
    scales = 0.2 * 2.5 ** rng.random((k, 1 if d <= round_up_to else d)) * np.ones(d)
    return _make_normal_mixture(weights / weights.sum(), centres, scales, rotation)


def make_nested_peak(d: int, rng: np.random.Generator, rotation: Array) -> Problem:
    """A peak with 50-95% of the mass, inside one 5 to 10 times as wide."""
    weight, narrow = rng.uniform(0.5, 0.95), 1 / rng.uniform(5, 10)
    centre, direction = rng.uniform(-1, 1, d), rng.standard_normal(d)
    offset = rng.uniform(0, 0.7) * direction / np.linalg.norm(direction)
    return _make_normal_mixture(
        np.array([1 - weight, weight]),
        np.array([centre, centre + offset]),
        np.outer([1, narrow], np.ones(d)),
        rotation,
    )


def make_eggbox(d: int, rng: np.random.Generator, rotation: Array) -> Problem:
    """The 18 whole and part modes of the eggbox on two axes, and normals on the rest."""
    half, scales = 5 * np.pi, rng.uniform(0.5, 1.5, d - 2)

    def box(x: Array) -> Array:
        log_density = (2 + np.sin(x[..., 0] / 2) * np.sin(x[..., 1] / 2)) ** 5
        return np.where(np.abs(x[..., :2]).max(axis=-1) < half, log_density, -np.inf)

    # The square holds 12.5 equal modes' worth of mass; the midpoint rule sums one.
    step = 0.004
    ticks = np.arange(-1 + step / 2, 1, step)
    grid = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
    log_density = box(np.pi + grid)
    maxima = np.pi * np.array([(i, j) for i in range(-5, 6, 2) for j in range(-5, 6, 2)])
    maxima = maxima[np.sin(maxima / 2).prod(axis=1) > 0]

    def sample(n: int, rng: np.random.Generator) -> Array:
        size = 2 * n + 100
        x = rng.choice(maxima, size) + rng.choice(grid, size, p=special.softmax(log_density))
        x += step * rng.uniform(-0.5, 0.5, x.shape)
        return np.hstack([x[np.abs(x).max(axis=1) < half][:n], rng.normal(0, scales, (n, d - 2))])

    aligned = np.count_nonzero(rotation) == d
    return _make_bounded_problem(
        lambda x: box(x) + log_normal(x[:, 2:], scales),
        sample,
        half if aligned else 26,
        rotation,
        float(special.logsumexp(log_density) + np.log(12.5 * step**2)),
    )


def make_shells(d: int, rng: np.random.Generator, rotation: Array) -> Problem:
    """Two thin spherical shells."""
    radius, width = rng.uniform(1.7, 2.2), rng.uniform(0.08, 0.15)
    centres = np.outer([-3.5, 3.5], np.eye(d)[0])
    radii, step = np.linspace(radius - 10 * width, radius + 10 * width, 4001, retstep=True)
    log_density = stats.norm.logpdf(radii, radius, width) + (d - 1) * np.log(radii)
    log_area = np.log(2) + d / 2 * np.log(np.pi) - special.gammaln(d / 2)

    def density(x: Array) -> Array:
        distance = np.linalg.norm(x - centres[:, None], axis=2, keepdims=True)
        return np.logaddexp.reduce(log_normal(distance - radius, width), axis=0)

    def sample(n: int, rng: np.random.Generator) -> Array:
        x = rng.standard_normal((n, d))
        length = rng.choice(radii, (n, 1), p=special.softmax(log_density))
        return rng.choice(centres, n) + length * x / np.linalg.norm(x, axis=1, keepdims=True)

    log_mass = np.log(2 * step) + log_area + special.logsumexp(log_density)
    return _make_bounded_problem(density, sample, 7, rotation, float(log_mass))


def make_log_gamma(d: int, rng: np.random.Generator, rotation: Array) -> Problem:
    """Half the axes log-gamma and half normal, with two modes on one axis of each kind."""
    skewed, gap = np.arange(d) % 2 == 0, rng.uniform(8, 10)

    def terms(x: Array, is_skewed: Array) -> Array:
        return np.where(is_skewed, x - np.exp(x), -0.5 * (x**2 + np.log(2 * np.pi)))

    def density(x: Array) -> Array:
        split = np.logaddexp(terms(x[:, :2] - gap, skewed[:2]), terms(x[:, :2] + gap, skewed[:2]))
        return split.sum(axis=1) - np.log(4) + terms(x[:, 2:], skewed[2:]).sum(axis=1)

    def sample(n: int, rng: np.random.Generator) -> Array:
        x = np.where(skewed, np.log(rng.exponential(size=(n, d))), rng.standard_normal((n, d)))
        x[:, :2] += rng.choice([-gap, gap], (n, 2))
        return x

    return _make_bounded_problem(density, sample, 30, rotation)


def make_ordered(d: int, rng: np.random.Generator, rotation: Array) -> Problem:
    """Normals, with zero likelihood unless the first five (or all, if fewer) are in order."""
    k = min(d, 5)
    scales = np.concatenate([np.full(k, rng.uniform(0.5, 1.5)), rng.uniform(0.5, 1.5, d - k)])

    def sample(n: int, rng: np.random.Generator) -> Array:
        x = rng.normal(0, scales, (n, d))
        x[:, :k].sort(axis=1)
        return x

    return _make_bounded_problem(
        lambda x: np.where((np.diff(x[:, :k]) > 0).all(axis=1), log_normal(x, scales), -np.inf),
        sample,
        10,
        rotation,
        -float(special.gammaln(k + 1)),
    )


def make_heavy_tails(d: int, rng: np.random.Generator, rotation: Array) -> Problem:
    """One observation of each parameter, with Student t errors of 1 to 3 degrees of freedom.

    The tails lie along the parameters, as they do in practice, so `rotation` is not used.
    """
    half_width = 10 ** rng.uniform(2, 3.5)
    errors = stats.t(rng.uniform(1, 3), rng.uniform(-20, 20, d), rng.uniform(0.5, 2, d))
    low, high = errors.cdf(-half_width), errors.cdf(half_width)
    return _make_bounded_problem(
        lambda x: errors.logpdf(x).sum(axis=1),
        lambda n, rng: errors.ppf(rng.uniform(low, high, (n, d))),
        half_width,
        np.eye(d),
        float(np.log(high - low).sum()),
    )


def make_broad_component(d: int, rng: np.random.Generator, rotation: Array) -> Problem:
    """A normal, with 3-30% of the mass in another that is 5 to 30 times as wide on 1 to 3 axes."""
    weight, scales = 0.03 * 10 ** rng.random(), np.full((2, d), 0.05)
    scales[1, : min(rng.integers(1, 4), d - 1)] *= 5 * 6 ** rng.random()
    centres = np.tile(rng.uniform(-0.5, 0.5, d), (2, 1))
    return _make_normal_mixture(np.array([1 - weight, weight]), centres, scales, rotation)
