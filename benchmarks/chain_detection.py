"""How often nested-sampling output is recognized, and how often a Markov chain is misclassified.

python -m benchmarks.chain_detection
"""

from itertools import product

import numpy as np
from scipy import stats

import marglik as ml
from marglik.adapters.draws.cosmology import _infer_log_density_scale
from marglik.methods.from_draws.chains import is_likelihood_ordered


def simulate_nested_run(ndim, half_width, live_count, rng, random_volumes=False):
    """Return points, log-likelihoods and weights for N(0, I) under a uniform prior on a cube."""
    live = rng.uniform(-half_width, half_width, (live_count, ndim))
    squares, dead = (live**2).sum(axis=1), []
    while squares[worst := squares.argmax()] > 0.01 * ndim:
        dead.append(live[worst].copy())
        while True:  # uniform in the ball, by rejection within the cube
            point = rng.normal(size=ndim)
            point *= np.sqrt(squares[worst] / (point @ point)) * rng.random() ** (1 / ndim)
            if np.abs(point).max() < half_width:
                break
        live[worst], squares[worst] = point, point @ point
    shrinkage = rng.exponential(size=len(dead)) if random_volumes else np.ones(len(dead))
    volumes = np.exp(-np.cumsum(np.r_[0, shrinkage]) / live_count)
    widths = np.r_[-np.diff(volumes), np.full(live_count, volumes[-1] / live_count)]
    values = np.vstack([dead, live])
    log_likelihood = stats.norm.logpdf(values).sum(axis=1)
    return values, log_likelihood, widths * np.exp(log_likelihood - log_likelihood.max())


def simulate_markov_chain(ndim, step_size, temperature, start, rng, step_count=2000):
    """Return a Metropolis chain of N(0, I) with its warm-up, reweighted to temperature 1."""
    points, counts = [np.full(ndim, start / np.sqrt(ndim))], [1]
    steps = rng.normal(0, step_size * np.sqrt(temperature / ndim), (step_count, ndim))
    for step, threshold in zip(steps, rng.exponential(size=step_count), strict=True):
        point = points[-1] + step
        if (point @ point - points[-1] @ points[-1]) / (2 * temperature) < threshold:
            points.append(point)
            counts.append(1)
        else:
            counts[-1] += 1
    log_density = stats.norm.logpdf(points).sum(axis=1)
    weights = counts * np.exp((1 - 1 / temperature) * (log_density - log_density.max()))
    return ml.Draws(points, log_density, weights)


def main():
    rng = np.random.default_rng(1)
    settings = product((1, 3, 10, 30), (0.3, 1, 2.4), (1, 2), (0, 5, 20), (500, 3000), range(3))
    chains = [simulate_markov_chain(*setting[:4], rng, setting[4]) for setting in settings]
    ordered = sum(map(is_likelihood_ordered, chains))
    halved = sum(_infer_log_density_scale(c) == 0.5 for c in chains)
    print(f"Of {len(chains)} Markov chains, {ordered} were classified as nested runs.")
    print(f"{halved} had their log densities halved.")
    settings = product((1, 2, 5), (2, 3, 10), (50, 200), (False, True))
    runs = [simulate_nested_run(*setting[:3], rng, setting[3]) for setting in settings]
    recognized = sum(is_likelihood_ordered(ml.Draws(*run)) for run in runs)
    halved = sum(_infer_log_density_scale(ml.Draws(*run)) == 0.5 for run in runs)
    print(f"Of {len(runs)} nested runs, {recognized} were recognized.")
    print(f"{halved} had their log densities halved.")


if __name__ == "__main__":
    main()
