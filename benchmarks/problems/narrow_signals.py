"""Signals whose position or frequency has many local maxima, most beside random intercepts."""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

import marglik as ml
from benchmarks.problems.problem import log_normal

ROWS_PER_GROUP = 4
AMPLITUDE_SD = 3.0
SPAN = 100


@dataclass(frozen=True)
class SignalProblem:
    model: ml.Model
    log_z: float

    def compute_reference(self):
        """Return log Z and its standard error."""
        return self.log_z, 0.0


def build_flare(group_count, width, amplitude, seed=0, true_position=None):
    """A Gaussian flare at an unknown time, and a trend. It peaks at one of the observations."""
    rng = np.random.default_rng(seed)
    times = rng.uniform(0, SPAN, ROWS_PER_GROUP * group_count)
    times[0] = true_position or times[0]

    def compute_design(position):
        distances = (times - position[:, None]) / width
        flare = np.exp(-(distances**2) / 2)
        trend = np.broadcast_to(times / SPAN - 0.5, flare.shape)
        return np.dstack([flare, trend]), np.dstack([flare * distances / width, 0 * trend])

    return build_signal(compute_design, (0, SPAN), times[0], [amplitude, 0], rng)


def build_sinusoid(group_count, max_frequency, amplitude, seed=0):
    """A sinusoid of unknown angular frequency and phase, at irregular times."""
    rng = np.random.default_rng(seed)
    times = rng.uniform(0, SPAN, ROWS_PER_GROUP * group_count)

    def compute_design(frequency):
        sine, cosine = np.sin(np.outer(frequency, times)), np.cos(np.outer(frequency, times))
        return np.dstack([sine, cosine]), np.dstack([times * cosine, -times * sine])

    bounds, phase = (0.05, max_frequency), rng.uniform(0, 2 * np.pi)
    coefficients = amplitude * np.array([np.cos(phase), np.sin(phase)])
    return build_signal(compute_design, bounds, rng.uniform(*bounds), coefficients, rng)


def build_signal(compute_design, bounds, true_position, coefficients, rng):
    """`compute_design` returns two columns for each position, and their derivatives by it."""
    signal = compute_design(np.array([true_position]))[0][0] @ coefficients
    group_count = len(signal) // ROWS_PER_GROUP
    y = rng.normal(signal + rng.normal(0, 0.7, group_count).repeat(ROWS_PER_GROUP))

    def compute_residuals(design, a, b, effects):
        signal = np.matvec(design, np.column_stack([a, b]))
        return y - signal - effects.repeat(ROWS_PER_GROUP, axis=1)

    def compute_log_likelihood(position, a, b, tau, z):
        residuals = compute_residuals(compute_design(position)[0], a, b, tau[:, None] * z)
        return -(np.vecdot(residuals, residuals) + len(y) * np.log(2 * np.pi)) / 2

    def compute_gradient(position, a, b, tau, z):
        design, slopes = compute_design(position)
        residuals = compute_residuals(design, a, b, tau[:, None] * z)
        by_effect = residuals.reshape(*z.shape, -1).sum(axis=2)
        by_a, by_b = np.vecmat(residuals, design).T
        return {
            "position": np.vecdot(np.vecmat(residuals, slopes), np.column_stack([a, b])),
            "a": by_a,
            "b": by_b,
            "tau": np.vecdot(by_effect, z),
            "z": tau[:, None] * by_effect,
        }

    prior = {"position": stats.uniform(bounds[0], bounds[1] - bounds[0])}
    prior |= dict.fromkeys("ab", stats.norm(0, AMPLITUDE_SD))
    prior |= {"tau": stats.halfnorm(), "z": stats.norm(np.zeros(group_count))}
    model = ml.Model(compute_log_likelihood, prior, gradient=compute_gradient, vectorized=True)
    positions = np.interp(np.arange(10_000) + 0.5, [0, 10_000], bounds)
    return SignalProblem(model, integrate_on_grid(compute_design(positions)[0], y))


def integrate_on_grid(designs, y):
    """Return log Z: the linear parameters in closed form, and the position and tau on a grid."""
    columns = np.dstack([designs, np.broadcast_to(y, designs.shape[:2])])
    sums = columns.reshape(len(columns), -1, ROWS_PER_GROUP, 3).sum(axis=2)
    total, between, terms = columns.mT @ columns, sums.mT @ sums, []
    for tau in np.arange(0.025, 4, 0.05):
        products = total - between * tau**2 / (1 + ROWS_PER_GROUP * tau**2)
        precision, scores = products[:, :2, :2] + np.eye(2) / AMPLITUDE_SD**2, products[:, :2, 2:]
        squares = products[:, 2, 2] - (scores.mT @ np.linalg.solve(precision, scores))[:, 0, 0]
        log_determinant = np.log(np.linalg.det(precision * AMPLITUDE_SD**2))
        log_determinant += sums.shape[1] * np.log1p(ROWS_PER_GROUP * tau**2)
        log_mean = special.logsumexp(-(squares + log_determinant) / 2, b=1 / len(designs))
        terms.append(log_mean + stats.halfnorm.logpdf(tau))
    return float(special.logsumexp(terms, b=0.05) - len(y) * np.log(2 * np.pi) / 2)


def build_sparse_line(width, seed=0, form="separate"):
    """A line of either sign at one of 40 observations, on a trend. The model has no gradient.

    The position's prior is uniform if `form` is "separate", and otherwise normal.
    """
    rng = np.random.default_rng(seed)
    times = rng.uniform(0, SPAN, 40)
    trend = np.column_stack([np.ones_like(times), 2 * times / SPAN - 1])

    def compute_profile(position):
        return np.exp(-(((times - position[:, None]) / width) ** 2) / 2)

    y = trend @ rng.normal(size=2) + rng.choice([-9, 9]) * compute_profile(times[:1])[0]
    y += rng.normal(size=len(y))

    def compute_log_likelihood(position, amplitude, slopes):
        residuals = y - amplitude[:, None] * compute_profile(position) - slopes @ trend.T
        return -(np.vecdot(residuals, residuals) + len(y) * np.log(2 * np.pi)) / 2

    def compute_flat_log_likelihood(x):
        return compute_log_likelihood(x[:, 0], x[:, 1], x[:, 2:])

    if form == "separate":
        position_prior = stats.uniform(0, SPAN)
        prior = {"position": position_prior, "amplitude": stats.norm(0, AMPLITUDE_SD)}
        prior["slopes"] = stats.norm(np.zeros(2))
        model = ml.Model(compute_log_likelihood, prior, vectorized=True)
    else:
        means, sds = [SPAN / 2, 0, 0, 0], [SPAN / 4, AMPLITUDE_SD, 1, 1]
        position_prior = stats.norm(means[0], sds[0])
        model = build_normal_prior_model(compute_flat_log_likelihood, means, sds, form)
    covariance, count = np.eye(len(y)) + trend @ trend.T, round(6 * SPAN / width)
    profiles = compute_profile(position_prior.ppf((np.arange(count) + 0.5) / count))
    pulls = profiles @ np.linalg.inv(covariance)
    precisions = np.vecdot(pulls, profiles) + AMPLITUDE_SD**-2
    log_factors = ((pulls @ y) ** 2 / precisions - np.log(precisions * AMPLITUDE_SD**2)) / 2
    log_z = stats.multivariate_normal.logpdf(y, cov=covariance)
    return SignalProblem(model, float(log_z + special.logsumexp(log_factors, b=1 / count)))


def build_period_search(probit, seed=0, form="separate"):
    """A sinusoid whose frequency lies `probit` standard deviations from its prior's mean."""
    rng = np.random.default_rng(seed)
    times, means, sds = rng.uniform(0, 1000, 50), [20, 0, 0], [3, 2, 2]
    y = rng.normal(1.8 * np.sin((means[0] + sds[0] * probit) * times + rng.uniform(0, 2 * np.pi)))

    def compute_design(frequency):
        phases = np.outer(frequency, times)
        return np.dstack([np.sin(phases), np.cos(phases)])

    def compute_log_likelihood(x):
        return log_normal(y - np.matvec(compute_design(x[:, 0]), x[:, 1:]))

    frequencies, spacing = np.linspace(5, 35, 100_000, retstep=True)
    designs = compute_design(frequencies)
    precisions, scores = designs.mT @ designs + np.eye(2) / sds[1] ** 2, designs.mT @ y[:, None]
    log_factors = (scores.mT @ np.linalg.solve(precisions, scores))[:, 0, 0] / 2
    log_factors -= np.log(np.linalg.det(precisions * sds[1] ** 2)) / 2
    log_factors += stats.norm.logpdf(frequencies, means[0], sds[0])
    log_z = float(log_normal(y) + special.logsumexp(log_factors, b=spacing))
    return SignalProblem(build_normal_prior_model(compute_log_likelihood, means, sds, form), log_z)


def build_normal_prior_model(compute_log_likelihood, means, sds, form):
    """The prior is "separate" distributions, a "log_prior" function, or in one "log_density"."""

    def compute_log_prior(x):
        return log_normal(x - means, np.array(sds))

    if form == "log_density":
        return ml.Model.from_log_density(
            lambda x: compute_log_likelihood(x) + compute_log_prior(x),
            len(means),
            normalized=True,
            vectorized=True,
        )
    if form == "log_prior":
        prior = ml.LogPrior(compute_log_prior, len(means))
    else:
        prior = list(map(stats.norm, means, sds, strict=True))
    return ml.Model(compute_log_likelihood, prior, vectorized=True)
