"""Applied models with unimodal posteriors and simulated data, for `benchmarks.small_budget`.

Each function returns a list of priors and a log-likelihood of an array of shape (n, d).
"""

import numpy as np
from scipy import integrate, special, stats


def make_uniform(low, high):
    return stats.uniform(low, high - low)


def make_lognormal(median, log_sd=1.0):
    return stats.lognorm(log_sd, scale=median)


def split_columns(x):
    """Return each parameter with shape (n, 1), which broadcasts against the data."""
    return x.T[..., None]


def sum_normal_log_density(y, mean, sd):
    return (-0.5 * ((y - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))).sum(axis=1)


def sum_poisson_log_mass(counts, rate):
    return (special.xlogy(counts, rate) - rate - special.gammaln(counts + 1)).sum(axis=1)


def simulate_design(rng, row_count, column_count):
    """Return an intercept and predictors with correlation 0.5."""
    design = (rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))) / 2**0.5
    design[:, 0] = 1
    return design


def build_oxygen_demand(rng):
    """A curved ridge that ends at a prior bound."""
    days = np.arange(1.0, 8)
    y = 20 * -np.expm1(-0.25 * days) + 1.5 * rng.normal(size=7)

    def log_likelihood(x):
        limit, rate = split_columns(x)
        return sum_normal_log_density(y, limit * -np.expm1(-rate * days), 1.5)

    return [make_uniform(0, 60), make_uniform(0, 3)], log_likelihood


def build_enzyme_kinetics(rng):
    substrate = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
    y = 210 * substrate / (0.07 + substrate) + 10 * rng.normal(size=12)

    def log_likelihood(x):
        max_rate, constant, sd = split_columns(x)
        return sum_normal_log_density(y, max_rate * substrate / (constant + substrate), sd)

    return [make_uniform(0, 500), make_lognormal(0.2), stats.halfnorm(0, 30)], log_likelihood


def build_supernovae(rng):
    """Distance moduli in a flat universe with a constant dark-energy equation of state."""
    grid = np.linspace(0, 1.2, 41)

    def compute_moduli(matter, w, offset):
        rate = np.sqrt(matter * (1 + grid) ** 3 + (1 - matter) * (1 + grid) ** (3 + 3 * w))
        return (
            5 * np.log10((1 + grid[1:]) * integrate.cumulative_trapezoid(1 / rate, grid)) + offset
        )

    y = compute_moduli(0.3, -1, 0) + 0.04 * rng.normal(size=40)
    prior = [make_uniform(0, 1), make_uniform(-3, 0), stats.norm(0, 1)]
    return prior, lambda x: sum_normal_log_density(y, compute_moduli(*split_columns(x)), 0.04)


def build_damped_oscillator(rng):
    times = np.linspace(0, 6, 60)

    def compute_signal(amplitude, damping, frequency, phase, offset):
        return amplitude * np.exp(-damping * times) * np.cos(frequency * times + phase) + offset

    y = compute_signal(2, 0.4, 2.2, 0.3, 0.5) + 0.2 * rng.normal(size=60)

    def log_likelihood(x):
        *parameters, sd = split_columns(x)
        return sum_normal_log_density(y, compute_signal(*parameters), sd)

    prior = [make_uniform(0, 5), make_lognormal(0.5), make_uniform(1, 4), make_uniform(-1.5, 1.5)]
    return [*prior, stats.norm(0, 2), stats.expon(0, 0.5)], log_likelihood


def build_logistic_regression(rng):
    design = simulate_design(rng, 100, 8)
    signs = np.where(rng.random(100) < special.expit(design @ rng.normal(size=8)), 1, -1)
    return [stats.norm(0, 2.5)] * 8, lambda x: special.log_expit(x @ design.T * signs).sum(axis=1)


def build_linear_regression(rng):
    design = simulate_design(rng, 50, 11)
    y = design @ rng.normal(size=11) + 0.5 * rng.normal(size=50)
    prior = [stats.norm(0, 5)] * 11 + [stats.halfcauchy(0, 2)]
    return prior, lambda x: sum_normal_log_density(y, x[:, :-1] @ design.T, x[:, -1:])


def build_emission_line(rng):
    """Photon counts from a power law and one line."""
    energy = np.linspace(1, 10, 80)

    def compute_rate(norm, index, height, center, width):
        return norm * energy**-index + height * np.exp(-0.5 * ((energy - center) / width) ** 2)

    counts = rng.poisson(compute_rate(200, 1.5, 25, 6.4, 0.4))
    prior = [stats.loguniform(10, 1000), make_uniform(0, 3), make_uniform(0, 100)]
    prior += [stats.norm(6.5, 0.4), make_lognormal(0.3, 0.5)]
    return prior, lambda x: sum_poisson_log_mass(counts, compute_rate(*split_columns(x)))


def build_annual_maxima(rng):
    """The generalized extreme value likelihood is zero in part of the prior."""
    y = stats.genextreme(0.15, 30, 5).rvs(40, random_state=rng)

    def log_likelihood(x):
        location, scale, shape = split_columns(x)
        return stats.genextreme.logpdf(y, shape, location, scale).sum(axis=1)

    return [stats.norm(25, 15), make_lognormal(5), make_uniform(-0.5, 0.5)], log_likelihood


def build_pharmacokinetics(rng):
    """One compartment with first-order absorption."""
    hours = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])

    def compute_concentration(absorption, elimination, volume):
        decay = np.exp(-elimination * hours) * special.exprel((elimination - absorption) * hours)
        return 320 * absorption / volume * hours * decay

    y = compute_concentration(1.5, 0.08, 35) + 0.4 * rng.normal(size=10)

    def log_likelihood(x):
        *parameters, sd = split_columns(x)
        return sum_normal_log_density(y, compute_concentration(*parameters), sd)

    prior = [make_lognormal(1, 0.6), make_lognormal(0.1, 0.6), make_lognormal(30, 0.5)]
    return [*prior, stats.halfnorm(0, 1)], log_likelihood


def build_epidemic(rng):
    """Daily cases in a discrete-time SIR model."""

    def compute_cases(transmission, recovery, infected, reporting):
        susceptible, cases = 1 - infected, []
        for _ in range(30):
            new = susceptible * -np.expm1(-transmission * infected)
            susceptible, infected = susceptible - new, infected * np.exp(-recovery) + new
            cases.append(2000 * reporting * new + 0.1)
        return np.transpose(cases)

    counts = rng.poisson(compute_cases(0.7, 0.3, 0.003, 0.5))
    prior = [make_lognormal(0.6, 0.5), make_lognormal(0.25, 0.4), stats.loguniform(1e-4, 0.05)]
    return [*prior, stats.beta(2, 2)], lambda x: sum_poisson_log_mass(counts, compute_cases(*x.T))


def build_weibull_survival(rng):
    design = simulate_design(rng, 80, 5)
    lifetimes = np.exp(design @ rng.normal(0, 0.5, 5)) * rng.weibull(1.5, 80)
    is_observed, log_times = lifetimes < 2, np.log(np.minimum(lifetimes, 2))

    def log_likelihood(x):
        shape = x[:, -1:]
        z = shape * (log_times - x[:, :-1] @ design.T)
        return (is_observed * (np.log(shape) + z - log_times) - np.exp(z)).sum(axis=1)

    return [stats.norm(0, 2)] * 5 + [stats.gamma(2)], log_likelihood


def build_dose_response(rng):
    """A four-parameter logistic curve whose upper plateau is poorly observed."""
    log_dose = np.repeat(np.linspace(-3, 1.5, 8), 3)

    def compute_response(bottom, top, midpoint, slope):
        return bottom + (top - bottom) * special.expit(slope * (log_dose - midpoint))

    y = compute_response(5, 90, 0, 1.5) + 5 * rng.normal(size=24)

    def log_likelihood(x):
        *parameters, sd = split_columns(x)
        return sum_normal_log_density(y, compute_response(*parameters), sd)

    prior = [stats.norm(0, 20), make_uniform(50, 120), stats.norm(0, 2), make_lognormal(1, 0.7)]
    return [*prior, stats.expon(0, 10)], log_likelihood


def build_meta_analysis(rng):
    """Eight studies with non-centered random effects."""
    sds = rng.uniform(9, 18, 8)
    y = rng.normal(8, np.hypot(5, sds))
    prior = [stats.norm(0, 10), stats.halfnorm(0, 8)] + [stats.norm()] * 8
    return prior, lambda x: sum_normal_log_density(y, x[:, :1] + x[:, 1:2] * x[:, 2:], sds)


def build_poisson_regression(rng):
    design = simulate_design(rng, 120, 15)
    counts = rng.poisson(np.exp(design @ rng.normal(0, 0.25, 15)))
    return [stats.norm()] * 15, lambda x: sum_poisson_log_mass(counts, np.exp(x @ design.T))


TUNING_MODELS = {
    "oxygen_demand": build_oxygen_demand,
    "enzyme_kinetics": build_enzyme_kinetics,
    "supernovae": build_supernovae,
    "emission_line": build_emission_line,
    "damped_oscillator": build_damped_oscillator,
    "logistic_regression": build_logistic_regression,
    "linear_regression": build_linear_regression,
}
HELD_OUT_MODELS = {
    "annual_maxima": build_annual_maxima,
    "pharmacokinetics": build_pharmacokinetics,
    "epidemic": build_epidemic,
    "dose_response": build_dose_response,
    "weibull_survival": build_weibull_survival,
    "meta_analysis": build_meta_analysis,
    "poisson_regression": build_poisson_regression,
}
MODELS = TUNING_MODELS | HELD_OUT_MODELS


def build_model(name):
    """Return the priors and the log-likelihood, with the same data at every call."""
    return MODELS[name](np.random.default_rng(0))
