"""Properties of the pieces that the estimate's validity rests on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import marglik as ml
from marglik.estimators.cubature import Cubature, KnownEvaluations
from marglik.estimators.importance import check_weights, estimate_pareto_k
from marglik.proposals.affine import Affine
from marglik.proposals.mixture import Mixture
from marglik.proposals.noise import LogUniformRadiusNoise
from marglik.proposals.training import compute_divergence
from marglik.proposals.triangular import (
    TriangularMap,
    compute_log_density_and_vjp,
    initialize_coefficients,
    make_coefficient_masks,
)
from marglik.proposals.weighted_sample import WeightedSample
from marglik.runtime.evaluations import Evaluations
from marglik.runtime.evaluator import Evaluator
from marglik.sampling.pcn import apply_pcn_step
from marglik.sampling.population_moves import PopulationKernel
from marglik.sampling.prior_marginals import DRAW_COUNT, PriorMarginals
from marglik.sampling.reparameterization import AsinhTransform, Reparameterization
from marglik.sampling.transformed_target import TransformedTarget

SEEDS = st.integers(0, 2**32)


def random_map(d, rng, size=0.15):
    start, free = initialize_coefficients(d, rng), make_coefficient_masks(d)
    noisy = {k: v + size * free[k] * rng.standard_normal(v.shape) for k, v in start.items()}
    return TriangularMap(Affine(rng.standard_normal(d), np.eye(d)), noisy)


@given(SEEDS, st.integers(1, 8))
def test_a_map_inverts(seed, d):
    rng = np.random.default_rng(seed)
    transport, noise = random_map(d, rng), 1.5 * rng.standard_normal((50, d))
    assert transport.to_noise(transport.from_noise(noise))[0] == pytest.approx(noise, abs=1e-4)


@given(SEEDS, st.integers(1, 5), st.sampled_from([0.0, 0.5]))
def test_loss_gradient_matches_differences(seed, d, renyi_offset):
    rng = np.random.default_rng(seed)
    c, white = random_map(d, rng).coefficients, rng.standard_normal((30, d))
    sample = WeightedSample(white, 3 * rng.standard_normal(30), rng.standard_normal(30))
    direction = {
        k: mask * rng.standard_normal(mask.shape) for k, mask in make_coefficient_masks(d).items()
    }

    def loss(step):
        moved = {k: c[k] + step * direction[k] for k in c}
        return compute_divergence(
            compute_log_density_and_vjp(moved, white)[0], sample, 0.1, renyi_offset
        )[0]

    log_q, pullback = compute_log_density_and_vjp(c, white)
    gradient = pullback(compute_divergence(log_q, sample, 0.1, renyi_offset)[1])
    slope = sum((gradient[k] * direction[k]).sum() for k in c)
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("d", [1, 3])
@pytest.mark.parametrize("radial_noise", [False, True])
def test_a_proposals_density_is_that_of_its_draws(d, radial_noise):
    rng = np.random.default_rng(d)
    components = (random_map(d, rng, 0.05), Affine(np.zeros(d), 2 * np.eye(d)))
    weights = np.array([0.7, 0.3])
    proposal = (
        Mixture(components, weights, LogUniformRadiusNoise())
        if radial_noise
        else Mixture(components, weights).add_defensive_components(0.4)
    )
    points = proposal.sample(100_000, rng)
    ratios = np.exp(stats.norm.logpdf(points, 0.5, 1.2).sum(axis=1) - proposal.log_density(points))
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / np.sqrt(len(ratios)) < 0.05


@given(SEEDS)
def test_reparameterization_inverts_with_the_right_jacobian(seed):
    rng = np.random.default_rng(seed)
    asinh = AsinhTransform(np.array([0, 3]), rng.normal(size=2), rng.uniform(0.1, 2, 2))
    transform = Reparameterization(
        np.array([0, 1]), np.array([1, 2]), rng.uniform(-0.5, 0.5, 2), asinh
    )
    points = transform.from_target(rng.standard_normal((20, 4)))
    inner, log_derivatives = transform.to_target(points)
    up, down = (transform.to_target(points + step)[0] for step in (1e-7, -1e-7))
    assert transform.from_target(inner) == pytest.approx(points, abs=1e-8)
    assert np.log((up - down) / 2e-7) == pytest.approx(log_derivatives, abs=1e-3)


def test_pcn_keeps_its_target_under_a_poor_reference():
    rng = np.random.default_rng(0)

    def evaluate(x):
        return Evaluations(x, stats.norm.logpdf(x).sum(axis=1), -2 * np.square(x - 1).sum(axis=1))

    # At power 1/4, each axis is N(1/2, 1/2).
    chains = evaluate(rng.normal(0.5, 0.5**0.5, (5000, 2)))
    components = [Affine(np.array([2.0, 0]), np.eye(2), dof=3), random_map(2, rng)]
    moved = 0
    for _ in range(20):
        before = chains.points
        chains = apply_pcn_step(
            evaluate, chains, Mixture.from_masses(components, [1, 2]), 0.5, rng, 0.25
        )
        moved += (chains.points != before).any(axis=1).mean()
    assert moved > 5
    assert all(
        stats.kstest(x, stats.norm(0.5, 0.5**0.5).cdf).pvalue > 1e-3 for x in chains.points.T
    )


def test_population_kernel_keeps_its_target_on_a_periodic_axis():
    rng, posteriors = (
        np.random.default_rng(0),
        [stats.vonmises(1.5, loc=3), stats.gamma(4, scale=0.5)],
    )
    model = ml.Model(
        lambda x: posteriors[0].logpdf(x[:, 0]) + 3 * np.log(x[:, 1]) - x[:, 1],
        [stats.uniform(0, 2 * np.pi), stats.expon()],
        periodic=[0],
        vectorized=True,
    )
    target = TransformedTarget.from_prior(Evaluator(model.target), rng)
    kernel = PopulationKernel.from_target(target, None, rng, is_rugged=True)
    exact = np.column_stack([posterior.rvs(4000, random_state=rng) for posterior in posteriors])
    exact[:, 0] %= 2 * np.pi
    particles = target(model.target.from_parameters(exact))
    reference = Mixture.from_masses([Affine(np.ones(2), np.eye(2), dof=3)])
    for _ in range(25):
        particles, kernel, _ = kernel.move(target, particles, reference, rng)
    moved = model.target.to_parameters(particles.points)
    assert (moved != exact).all(axis=1).mean() > 0.95
    assert stats.kstest(moved[:, 0], posteriors[0].cdf).statistic < 0.03
    assert stats.kstest(moved[:, 1], posteriors[1].cdf).statistic < 0.03


@given(st.integers(0, 2**32))
def test_stacked_mixture_density_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    components = [
        Affine(rng.normal(size=3), rng.normal(size=(3, 3)) * 0.1 + np.eye(3), rng.uniform(3, 9))
        for _ in range(6)
    ]
    mixture = Mixture.from_masses(components, rng.random(6) + 0.1)
    points = mixture.sample(50, rng)
    terms = [
        stats.multivariate_t.pdf(points, c.center, c.factor @ c.factor.T, c.dof) for c in components
    ]
    assert mixture.log_density(points) == pytest.approx(np.log(mixture.weights @ terms), abs=2e-5)


def test_the_tail_index_is_pareto_k_and_takes_ties():
    log_weights = 0.8 * np.random.default_rng(0).exponential(size=100_000)
    assert estimate_pareto_k(log_weights) == pytest.approx(0.8, abs=0.15)
    assert not check_weights(1.3 * log_weights, "")[1].passed
    assert all(check.passed for check in check_weights(np.repeat([0.0, -np.inf], 500), ""))


def test_known_evaluation_leads_quadrature_to_a_spike_between_its_nodes():
    def log_f(x):
        return np.logaddexp(0, stats.norm.logpdf(x[:, 0], 0.4321, 1e-6))

    spike = np.array([[0.4321]])
    cubature = Cubature(
        log_f, [np.array([0.0, 1])], KnownEvaluations(spike, log_f(spike), np.zeros(1))
    )
    while cubature.relative_error > 1e-8:
        cubature.refine_boxes()
    assert cubature.log_integral == pytest.approx(np.log(2), abs=1e-8)


@pytest.mark.parametrize("prior", [stats.norm(3, 2), stats.logistic(), stats.gumbel_r()])
def test_prior_marginals_cover_the_tails_with_a_consistent_density(prior):
    rng, axes = np.random.default_rng(0), np.zeros(16_384, np.intp)
    marginals = PriorMarginals.from_draws(prior.rvs((DRAW_COUNT, 1), random_state=rng))
    grid = marginals.make_grid(0, len(axes), rng)
    assert np.diff([0, *prior.cdf(grid), 1]).max() < 5 / len(grid)
    masses = np.exp(marginals.compute_log_density(axes, grid)) * np.gradient(grid)
    assert np.quantile(masses * len(grid), [0.02, 0.98]) == pytest.approx(1, rel=0.01)
