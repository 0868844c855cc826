"""Published problems, written as a user would. Their data are not part of this project.

    python -m benchmarks.published DIRECTORY [--seeds N] [--only NAME ...]

DIRECTORY holds radiata_pine.csv, pima.csv, eight_schools.csv, galaxies.csv, turtles.csv and
eprv3_0001.csv.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy import special, stats

import marglik as ml


def read_data(directory, name):
    return np.genfromtxt(directory / f"{name}.csv", delimiter=",", names=True)


def build_pine(directory, column):
    """Williams (1959), with the priors of Friel and Wyse (2012)."""
    data = read_data(directory, "radiata_pine")
    x = data[column] - data[column].mean()

    def log_likelihood(tau, alpha, beta):
        mean = alpha[:, None] + beta[:, None] * x
        return stats.norm.logpdf(data["strength"], mean, tau[:, None] ** -0.5).sum(axis=1)

    prior = {
        "tau": stats.gamma(3, scale=1 / 180_000),
        "alpha": lambda tau: stats.norm(3000, (0.06 * tau) ** -0.5),
        "beta": lambda tau: stats.norm(185, (6 * tau) ** -0.5),
    }
    return ml.Model(log_likelihood, prior, vectorized=True)


def build_pima(directory, n_columns, sd):
    """Smith and others (1988): logistic regression on standardised columns."""
    data = read_data(directory, "pima")
    columns = [stats.zscore(data[c], ddof=1) for c in ("npreg", "glu", "bmi", "ped", "age")]
    x = np.column_stack([np.ones(len(data)), *columns[:n_columns]])
    signed = x * (2 * data["diabetes"][:, None] - 1)
    prior = [stats.norm(0, sd)] * x.shape[1]
    return ml.Model(lambda theta: special.log_expit(signed @ theta).sum(), prior)


def build_schools(directory, centred):
    """Rubin (1981)."""
    data = read_data(directory, "eight_schools")
    prior = {"mu": stats.norm(0, 5), "tau": stats.halfcauchy(scale=5)}

    def log_likelihood(mu, tau, theta):
        effects = theta if centred else mu[:, None] + tau[:, None] * theta
        return stats.norm.logpdf(data["effect"], effects, data["se"]).sum(axis=1)

    prior["theta"] = (lambda mu, tau: stats.norm(mu, tau)) if centred else stats.norm()
    return ml.Model(log_likelihood, prior, shapes={"theta": 8}, vectorized=True)


def build_galaxies(directory, k):
    """Postman and others (1986): a normal mixture with one variance, and no ordering."""
    y = read_data(directory, "galaxies")["velocity_km_s"][:, None] / 1000

    def log_likelihood(mu, variance, w):
        terms = np.log(w) - 0.5 * ((y - mu) ** 2 / variance + np.log(2 * np.pi * variance))
        return np.logaddexp.reduce(terms, axis=1).sum()

    prior = {
        "mu": stats.norm(np.full(k, 20), 10),
        "variance": stats.invgamma(3, scale=20),
        "w": stats.dirichlet(np.ones(k)),
    }
    return ml.Model(log_likelihood, prior)


def build_turtles(directory):
    """Janzen, Tucker and Paukstis (2000): probit regression with an effect for each clutch."""
    data = read_data(directory, "turtles")
    clutch, sign = data["clutch"].astype(int) - 1, 2 * data["survived"] - 1

    def log_likelihood(alpha, variance, b):
        score = alpha[0] + alpha[1] * data["birth_weight_g"] + b[clutch]
        return special.log_ndtr(sign * score).sum()

    prior = {
        "alpha": stats.norm([0, 0], np.sqrt(10)),
        "variance": stats.lomax(1),
        "b": lambda variance: stats.norm(0, np.sqrt(variance)),
    }
    return ml.Model(log_likelihood, prior, shapes={"b": 31})


def compute_true_anomaly(mean_anomaly, e):
    mean_anomaly = mean_anomaly % (2 * np.pi)
    eccentric = mean_anomaly + 0.85 * e * np.sign(np.sin(mean_anomaly))
    for _ in range(30):
        step = (eccentric - e * np.sin(eccentric) - mean_anomaly) / (1 - e * np.cos(eccentric))
        eccentric = eccentric - step
        if np.abs(step).max() < 1e-6:
            break
    return 2 * np.arctan(np.sqrt((1 + e) / (1 - e)) * np.tan(eccentric / 2))


def build_planets(directory, periods=None):
    """Nelson and others (2020), data set 1: radial velocities with no planet, or one."""
    data = read_data(directory, "eprv3_0001")
    t, lag = data["time_d"], data["time_d"] - data["time_d"][:, None]
    star = 3 * np.exp(-0.5 * (np.sin(np.pi * lag / 20) ** 2 / 0.25 + lag**2 / 2500))
    spectrum, axes = np.linalg.eigh(star + np.diag(data["rv_err_m_s"] ** 2))

    def log_likelihood(offset, jitter, **planet):
        residual = data["rv_m_s"] - offset[:, None]
        if planet:
            period, k, e, omega, phase = (value[:, None] for value in planet.values())
            anomaly = compute_true_anomaly(phase + 2 * np.pi * t / period, e)
            residual = residual - k * (np.cos(anomaly + omega) + e * np.cos(omega))
        variance = spectrum + jitter[:, None] ** 2
        return -0.5 * ((residual @ axes) ** 2 / variance + np.log(2 * np.pi * variance)).sum(axis=1)

    prior = {"offset": stats.uniform(-1000, 2000), "jitter": stats.loguniform(1, 100, loc=-1)}
    if periods:
        prior |= {
            "period": stats.loguniform(*periods),
            "k": stats.loguniform(1, 1000, loc=-1),
            "e": stats.truncweibull_min(2, 0, 1 / np.sqrt(0.08), scale=np.sqrt(0.08)),
            "omega": stats.uniform(0, 2 * np.pi),
            "phase": stats.uniform(0, 2 * np.pi),
        }
    return ml.Model(
        log_likelihood, prior, vectorized=True, periodic=["omega", "phase"] if periods else []
    )


@dataclass(frozen=True)
class Published:
    build: Callable[[Path], ml.Model]
    log_z: float
    se: float = 0.0

    def distance(self, z):
        """The error of a result, in combined error bars, less the reference's rounding."""
        rounding = 5e-5 if self.se else 5e-7
        gap = z.log_z - self.log_z
        return np.sign(gap) * max(abs(gap) - rounding, 0) / np.hypot(z.se, self.se)


PUBLISHED = {
    "pine-density": Published(partial(build_pine, column="density"), -310.128286),
    "pine-adjusted": Published(partial(build_pine, column="adjusted_density"), -301.704602),
    "pima-4-wide": Published(partial(build_pima, n_columns=4, sd=10), -257.2323, 0.0006),
    "pima-5-wide": Published(partial(build_pima, n_columns=5, sd=10), -259.8584, 0.0006),
    "pima-4-narrow": Published(partial(build_pima, n_columns=4, sd=1), -247.3039, 0.0006),
    "pima-5-narrow": Published(partial(build_pima, n_columns=5, sd=1), -247.5632, 0.0006),
    "schools-uncentred": Published(partial(build_schools, centred=False), -31.311347),
    "no-planet": Published(build_planets, -488.095978),
    "schools-centred": Published(partial(build_schools, centred=True), -31.311347),
    "galaxies-2": Published(partial(build_galaxies, k=2), -239.7616, 0.0003),
    "galaxies-3": Published(partial(build_galaxies, k=3), -226.8129, 0.0003),
    "turtles": Published(build_turtles, -156.719732),
    "planet-narrow": Published(
        partial(build_planets, periods=(39.8107, 44.6684)), -441.5923, 0.0006
    ),
    "planet-broad": Published(partial(build_planets, periods=(1.25, 1e4)), -445.950, 0.001),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=list(PUBLISHED), choices=list(PUBLISHED))
    options = parser.parse_args()
    print("| problem | seed | log Z | se | error / se | evaluations | CPU s |\n" + "|---" * 7 + "|")
    for name in options.only:
        problem = PUBLISHED[name]
        for seed in range(options.seeds):
            start = time.process_time()
            try:
                z = ml.evidence(problem.build(options.directory), rng=seed, progress=False)
                status = f"{problem.distance(z):+.1f}"
            except ml.UnreliableEstimate as error:
                z, status = error.estimate, "unreliable"
            print(
                f"| {name} | {seed} | {z.log_z:.4f} | {z.se:.4f} | {status} "
                f"| {z.n_evaluations:,} | {time.process_time() - start:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
