"""The sparse linear algebra and the flow, against dense matrices and quadrature."""

from functools import partial

import numpy as np
import pytest
from scipy import special

import marglik as ml
from benchmarks.problems.latent_processes import build_autoregression, build_gaussian_process
from marglik.latent.axis_screening import find_candidates
from marglik.latent.cholesky import factorize_bordered
from marglik.latent.conditional import LatentModel
from marglik.latent.flow import Flow
from marglik.latent.marginal_newton import MarginalMode
from marglik.latent.sparsity import detect_sparsity, find_intermittent_axes
from marglik.latent.structure import Structure, find_structure
from marglik.latent.tuning import PILOT_COUNT, choose_flow
from marglik.proposals.affine import Affine
from marglik.runtime.evaluator import Evaluator


def build_latent_model(log_density, gradient, ndim, rng):
    model = ml.Model.from_log_density(
        log_density, ndim, normalized=True, vectorized=True, gradient=gradient
    )
    evaluator, steps = Evaluator(model.target), np.full(ndim, 0.1)
    point = steps * rng.standard_normal(ndim)
    pattern = detect_sparsity(evaluator, point, steps, rng)
    return LatentModel(evaluator, find_structure(evaluator, pattern, point, steps, rng))


@pytest.mark.parametrize(
    ("size", "bandwidth", "border"), [(7, 0, 0), (7, 2, 0), (6, 1, 3), (0, 0, 4)]
)
@pytest.mark.parametrize("count", [1, 3])
def test_bordered_cholesky_matches_dense_factor(size, bandwidth, border, count):
    rng, total = np.random.default_rng(size + border), size + border
    rows, columns = np.indices((total, total))
    is_entry = (abs(rows - columns) <= bandwidth) | (np.maximum(rows, columns) >= size)
    matrices = rng.uniform(-1, 1, (count, total, total)) * is_entry
    matrices = matrices + matrices.mT + 2 * total * np.eye(total)
    band = np.zeros((count, size, bandwidth + 1))
    for offset in range(bandwidth + 1):
        band[:, : size - offset, offset] = matrices[:, :size, :size].diagonal(offset, 1, 2)
    factors, damping = factorize_bordered(band, matrices[:, size:])
    lower, vectors = np.linalg.cholesky(matrices), rng.standard_normal((3, total))
    assert (damping == 1).all()
    np.testing.assert_allclose(factors.log_determinant, np.linalg.slogdet(lower)[1])
    np.testing.assert_allclose(np.matvec(lower, factors.solve(vectors)), vectors)
    np.testing.assert_allclose(np.matvec(lower.mT, factors.solve_transposed(vectors)), vectors)
    np.testing.assert_allclose(factors.multiply_transposed(vectors), np.matvec(lower.mT, vectors))


@pytest.mark.parametrize("ndim", [40, 900])
def test_structure_recovers_shuffled_chain_and_its_determinant(ndim):
    rng = np.random.default_rng(ndim)
    precision = 3 * np.eye(ndim) - np.eye(ndim, k=1) - np.eye(ndim, k=-1)
    precision[:2], precision[:, :2] = 0.01, 0.01
    precision[:2, :2] = ndim * np.eye(2)
    order = rng.permutation(ndim)
    shuffled = precision[np.ix_(order, order)]
    model = build_latent_model(
        lambda x: -((x @ shuffled) * x).sum(axis=1) / 2, lambda x: -x @ shuffled, ndim, rng
    )
    assert sorted(order[model.structure.global_axes]) == [0, 1]
    assert (model.structure.bandwidth, model.structure.probe_count) == (1, 3)
    assert model.evaluator.n_evaluations < min(ndim + 10, 400)
    fit = model.fit(rng.standard_normal((2, ndim)), np.full(ndim - 2, 0.01))
    expected = np.linalg.slogdet(precision[2:, 2:])[1] / 2
    np.testing.assert_allclose(fit.factors.log_determinant, expected)


@pytest.mark.parametrize(("level", "max_variance"), [(1, 0.5), (3, 0.02), (5, 0.02)])
def test_flow_weights_are_unbiased_for_log_gamma_variables(level, max_variance):
    rng, ndim, shape, count = np.random.default_rng(level), 30, 6.0, 1500
    model = build_latent_model(
        lambda x: (shape * x - np.exp(x)).sum(axis=1), lambda x: shape - np.exp(x), ndim, rng
    )
    conditional = model.fit(np.zeros((1, ndim)), np.full(ndim, 0.01), 1e-6)
    log_z = ndim * special.gammaln(shape)
    flow = Flow(model, level, 0.01, 1.01, tail_probabilities=np.full(ndim, 2e-4))
    positions, log_divisor = flow.sample(conditional, count, rng)
    weights = np.exp(
        model.evaluate(flow.to_points(conditional, positions))[0] - log_divisor - log_z
    )
    assert abs(weights.mean() - 1) < 4 * weights.std() / count**0.5
    assert np.subtract(*np.quantile(weights, [0.84, 0.16])) ** 2 / 4 < max_variance
    # At exact posterior draws, the reciprocal weights of reversed trajectories are unbiased too.
    points = np.log(rng.gamma(shape, size=(count, ndim)))
    reciprocals = np.exp(flow.invert(conditional, points, rng) - model.evaluate(points)[0] + log_z)
    assert abs(reciprocals.mean() - 1) < 4 * reciprocals.std() / count**0.5 + 0.01


def test_choose_flow_accepts_fewer_pilots_than_were_requested():
    rng, ndim = np.random.default_rng(0), 30
    model = build_latent_model(
        lambda x: (6 * x - np.exp(x)).sum(axis=1), lambda x: 6 - np.exp(x), ndim, rng
    )
    pilots = model.fit(np.zeros((PILOT_COUNT - 1, ndim)), np.full(ndim, 0.01))
    assert choose_flow(Flow(model), [pilots], rng).variance < 0.5


def test_scan_finds_feature_whose_amplitude_cancels_in_the_factor_of_the_mode():
    def compute_log_density(x):
        feature = x[:, 1] * np.exp(-(((x[:, 0] - 0.5) / 0.002) ** 2))
        return feature - (x**2).sum(axis=1) / 2

    target = ml.Model.from_log_density(compute_log_density, 3, normalized=True, vectorized=True)
    first = np.zeros(1, np.intp)
    structure = Structure(np.arange(2), first + 2, first, first, first)
    model = LatentModel(Evaluator(target.target), structure)
    rotation = Affine(np.zeros(2), np.array([[1, -1], [1, 1]]) / np.sqrt(2))
    mode = MarginalMode(np.zeros(3), 0.0, np.full(1, 0.01), rotation, np.zeros((2, 3)))
    for seed in range(6):
        candidates = find_candidates(model, [mode], 0, 1, np.random.default_rng(seed))
        assert np.abs(candidates.coordinates - 0.5).min() < 0.002


@pytest.mark.parametrize(
    "build_problem",
    [
        partial(build_autoregression, 80),
        partial(build_autoregression, 200),
        partial(build_gaussian_process, 20, 10, 6, seed=1),
        partial(build_gaussian_process, 30, 10, 6, seed=2),
        partial(build_gaussian_process, 60, 10, 6),
        partial(build_gaussian_process, 70, 150, 40),
    ],
)
def test_hessian_that_decays_at_the_origin_counts_as_dense(build_problem):
    target, rng = build_problem().model.target, np.random.default_rng(0)
    evaluator, steps = Evaluator(target), np.full(target.ndim, 0.1)
    point = rng.normal(0, steps)
    pattern = detect_sparsity(evaluator, point, steps, rng)
    structure = find_structure(evaluator, pattern, point, steps, rng)
    assert structure.global_axes.tolist() == [0, 1, 2]
    assert structure.probe_count == target.ndim - 3


@pytest.mark.parametrize(("amplitude", "expected"), [(1.0, [1, 2]), (0.0, [])])
def test_intermittent_axes_are_those_of_narrow_feature_and_not_unused_ones(amplitude, expected):
    """The axes are a mean, a position, an amplitude, and 30 effects."""
    times = np.linspace(-2.5, 2.5, 6)

    def gradient(x):
        distances = (times - x[:, 1:2]) / 0.005
        profile = amplitude * np.exp(-(distances**2) / 2)
        pulls, deviations = (1 - x[:, 2:3] * profile) * profile, x[:, 3:] - x[:, :1]
        by_position = x[:, 2] * np.vecdot(pulls, distances) / 0.005
        return np.column_stack([deviations.sum(1), by_position, pulls.sum(1), -deviations]) - x

    def log_density(x):
        profile = amplitude * np.exp(-(((times - x[:, 1:2]) / 0.005) ** 2) / 2)
        terms = np.hstack([1 - x[:, 2:3] * profile, x[:, 3:] - x[:, :1], x])
        return -np.vecdot(terms, terms) / 2

    model = ml.Model.from_log_density(
        log_density, 33, normalized=True, vectorized=True, gradient=gradient
    )
    evaluator, steps = Evaluator(model.target), np.full(33, 0.1)
    is_intermittent = find_intermittent_axes(evaluator, 0 * steps, steps, np.random.default_rng(0))
    assert np.flatnonzero(is_intermittent).tolist() == expected
    assert evaluator.n_evaluations < 600
