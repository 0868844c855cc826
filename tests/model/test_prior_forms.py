"""Discrete, constant and custom priors, and derived values, against exact answers."""

import pickle
from concurrent.futures import Executor, Future

import numpy as np
import pytest
from scipy import integrate, special, stats

import marglik as ml
from marglik.runtime import worker_process

COUNTS = np.array([4, 5, 2, 6, 3, 1, 0, 2, 1, 0])


def log_normal(x, mean=0.0, sd=1.0):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))


def compute_evidence(log_likelihood, prior, expected, draws=None, **options):
    model = ml.Model(log_likelihood, prior, **{"vectorized": True} | options)
    result = ml.evidence(model, draws, rng=0, target_se=0.05)
    assert result.se <= 0.05
    assert abs(result.log_z - expected) <= 4 * result.se + 1e-6
    return result


def assert_frequencies(draws, values, log_weights, tolerance=0.04):
    frequencies = (draws[:, None] == values).mean(axis=0)
    np.testing.assert_allclose(frequencies, special.softmax(log_weights), atol=tolerance)


def test_discrete_switchpoint_matches_conjugate_sum():
    def log_likelihood(switch, rate):
        means = np.where(np.arange(10) < switch[:, None], rate[:, None], 1.0)
        return (COUNTS * np.log(means) - means - special.gammaln(COUNTS + 1)).sum(axis=1)

    switches = np.arange(1, 10)
    totals = COUNTS.cumsum()[:-1]
    terms = special.gammaln(totals + 1) - (totals + 1) * np.log(switches + 1) - (10 - switches)
    terms -= special.gammaln(COUNTS + 1).sum() + np.log(9)
    prior = {"switch": stats.randint(1, 10), "rate": stats.expon()}
    result = compute_evidence(log_likelihood, prior, special.logsumexp(terms))
    assert_frequencies(result.draws["switch"], switches, terms)
    # The two parameters are dependent: E[rate | switch] is the conjugate posterior mean.
    standardized = result.draws["rate"] * (result.draws["switch"] + 1)
    standardized /= totals[result.draws["switch"].astype(int) - 1] + 1
    assert standardized.mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    "prior",
    [
        stats.poisson(3),
        stats.Binomial(n=6, p=0.3),
        stats.randint(-2, 3, loc=0.5),
        stats.rv_discrete(values=([-1.5, 0.25, 2], [0.2, 0.5, 0.3])),
    ],
)
def test_discrete_prior_alone_is_exact(prior):
    values = np.arange(-8, 200) / 4
    terms = np.log(prior.pmf(values) + 1e-300) + log_normal(2, values)
    result = compute_evidence(lambda k: log_normal(2, k), {"k": prior}, special.logsumexp(terms))
    assert (result.method, result.se) == ("exact", 0)
    assert_frequencies(result.draws["k"], values, terms, tolerance=1e-3)


def test_discrete_parameter_is_an_integer_in_the_likelihood_and_in_priors():
    means = np.array([-1.0, 0.5, 3.0])
    prior = {"k": stats.randint(0, 3), "mu": lambda k: stats.norm(means[k], 1)}
    terms = log_normal(1, 2 * means, np.sqrt(2)) - np.log(3)
    result = compute_evidence(
        lambda k, mu: log_normal(1, mu + means[k]), prior, special.logsumexp(terms)
    )
    assert_frequencies(result.draws["k"], np.arange(3), terms)


def test_discrete_child_of_a_continuous_parent_is_summed_out():
    prior = {"p": stats.uniform(), "k": lambda p: stats.binom(4, p)}
    target = ml.Model(lambda p, k: k * np.log(3), prior, vectorized=True).target
    points = np.array([[-1.0], [0.2], [2.0]])
    np.testing.assert_allclose(target.log_prior(points), log_normal(points[:, 0]))
    expected = 4 * np.log1p(2 * special.ndtr(points[:, 0]))  # the generating function at 3
    np.testing.assert_allclose(target.log_likelihood(points), expected)


def test_discrete_parameter_is_resampled_for_a_callers_draws():
    terms = log_normal(1, np.arange(2), np.sqrt(2)) - np.log(2)
    rng = np.random.default_rng(0)
    k = rng.choice(2, 3000, p=special.softmax(terms))
    draws = {"mu": rng.normal((1 - k) / 2, np.sqrt(0.5)), "k": k}
    prior = {"mu": stats.norm(), "k": stats.bernoulli(0.5)}
    expected = special.logsumexp(terms)
    result = compute_evidence(lambda mu, k: log_normal(1, mu + k), prior, expected, draws)
    assert result.method == "bridge"
    np.testing.assert_array_equal(result.draws["mu"], draws["mu"])
    assert_frequencies(result.draws["k"], np.arange(2), terms)


def test_discrete_array_and_dependent_support_are_enumerated():
    prior = {
        "n": stats.randint(1, 4),
        "k": lambda n: stats.binom(n, 0.5),
        "on": stats.bernoulli([0.2, 0.7]),
    }
    expected = np.mean([1.5**n for n in (1, 2, 3)]) * 1.2 * 1.7  # probability generating functions
    compute_evidence(
        lambda n, k, on: (k + on.sum()) * np.log(2), prior, np.log(expected), vectorized=False
    )


def test_discrete_truncation_is_detected():
    model = ml.Model(lambda k: log_normal(60, k, 0.5), {"k": stats.poisson(2)}, vectorized=True)
    with pytest.raises(ml.UnreliableEstimate, match="discrete prior's truncation"):
        ml.evidence(model, rng=0)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"k": stats.randint(0, 10**9)}, "k has more than 10,000"),
        ({"k": stats.bernoulli(np.full(50, 0.5))}, "k has more than 10,000"),
        ({"k": stats.poisson(-1)}, "k has impossible"),
        ({"a": stats.expon(), "k": lambda a: stats.poisson(a)}, "k is unbounded or varies"),
        ({"k": stats.randint(1, 3), "x": lambda k: stats.uniform(0, k)}, "x depends on a discrete"),
        ({"k": stats.multinomial(3, [0.5, 0.5])}, "k is a multinomial"),
        ({"s": np.nan}, "constant s is nan"),
        ({"s": (0, 1)}, "s is a tuple"),
        ([stats.norm(), np.ones(2)], r"x\[1\] has shape \(2,\)"),
    ],
)
def test_model_names_a_prior_that_cannot_be_enumerated_or_fixed(prior, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Model(lambda **_: 0.0, prior)


def test_constant_reaches_the_likelihood_and_conditional_priors():
    prior = {"s": 0.3, "width": 2, "mu": lambda width: stats.norm(0, width)}
    model = ml.Model(lambda s, width, mu: log_normal(1, mu, s[:]), prior, vectorized=True)
    assert model.names == ("mu",)
    results = ml.sensitivity(model, priors={"other": {"s": 3.0}}, rng=0, target_se=0.05)
    for result, s in ((results.baseline, 0.3), (results["other"], 3.0)):
        assert abs(result.log_z - log_normal(1, 0, np.hypot(2, s))) <= 4 * result.se + 1e-6
        assert dict(result.provenance.priors)["s"] == f"fixed at {s:g}"


def test_list_prior_keeps_the_indices_of_constants_and_discrete_parameters():
    terms = log_normal(1, 2 + 3 * np.arange(2), np.hypot(1, 0.5)) - np.log(2)
    result = compute_evidence(
        lambda x: log_normal(1, x[:, 0] + 3 * x[:, 1] + x[:, 3], x[:, 2]),
        [2.0, stats.bernoulli(0.5), 0.5, stats.norm()],
        special.logsumexp(terms),
    )
    assert result.draws.names == ("x[3]", "x[1]")
    prior = [2.0, stats.norm()]
    target = ml.Model(np.prod, prior, gradient=lambda x: x[::-1]).target
    assert target.gradient(np.zeros((1, 1)))[0, 0] == pytest.approx(2, rel=1e-3)


class RescalePrior:
    """A SciPy distribution with the interface of bilby's priors, which are also callable."""

    def __init__(self, distribution, log_factor=0.0):
        self.rescale = distribution.ppf
        log_density = getattr(distribution, "logpmf", None) or distribution.logpdf
        self.ln_prob = lambda x: log_density(x) + log_factor
        self.minimum, self.maximum = distribution.support()

    def __call__(self):
        raise AssertionError("not a conditional prior")


def test_rescale_prior_may_be_continuous_discrete_or_fixed():
    prior = {
        "p": RescalePrior(stats.beta(2, 1)),
        "k": RescalePrior(stats.bernoulli(0.25)),
        "c": RescalePrior(stats.randint(3, 4)),
    }
    result = compute_evidence(
        lambda p, k, c: c * np.log(p) + np.log1p(k), prior, np.log(2 / 5 * 1.25)
    )
    assert result.draws.names == ("p", "k")
    with pytest.raises(ml.InputError, match="p integrates to 2"):
        ml.Model(lambda p: 0.0, {"p": RescalePrior(stats.uniform(), np.log(2))})


@pytest.mark.parametrize("ndim", [1, 2])
def test_kernel_density_prior_matches_its_convolution(ndim):
    rng = np.random.default_rng(0)
    kde = stats.gaussian_kde(rng.gamma(3, size=(ndim, 20)), weights=rng.random(20))
    expected = np.log(kde.integrate_gaussian(np.ones(ndim), np.eye(ndim)))
    compute_evidence(lambda x: log_normal(x.reshape(len(x), -1), 1).sum(1), {"x": kde}, expected)


def test_inverse_wishart_prior_matches_the_multivariate_t():
    scale, y = np.array([[2.0, 30], [30, 900]]), np.array([1.0, -20])

    def log_likelihood(cov):
        return -(np.linalg.inv(cov) @ y @ y + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2

    expected = stats.multivariate_t(shape=scale / 4, df=4).logpdf(y)
    result = compute_evidence(log_likelihood, {"cov": stats.invwishart(5, scale)}, expected)
    assert result.draws["cov"].shape[1:] == (2, 2)


@pytest.mark.parametrize("family", [stats.wishart, stats.invwishart])
def test_wishart_density_and_transform_match_scipy(family):
    prior = family(4.5, np.array([[2.0, 1, 0], [1, 3, -1], [0, -1, 4]]))
    target = ml.Model(lambda cov: 0.0, {"cov": prior}).target
    points = target.sample_prior(3, np.random.default_rng(0))
    values = target.to_parameters(points)
    np.testing.assert_allclose(target.from_parameters(values), points, atol=1e-9)
    lower = np.ravel_multi_index(np.tril_indices(3), (3, 3))
    for point, value in zip(points, values, strict=True):
        up, down = (target.to_parameters(point + h * np.eye(6))[:, lower] for h in (1e-6, -1e-6))
        expected = prior.logpdf(value.reshape(3, 3)) + np.linalg.slogdet((up - down) / 2e-6)[1]
        assert target.log_prior(point[None])[0] == pytest.approx(expected, abs=1e-5)


class IsolatedExecutor(Executor):
    """Evaluates each task on a new unpickled copy of the model, as a new worker does."""

    def submit(self, function, token, payload, *arguments):
        self.payload = payload or getattr(self, "payload", None)
        future = Future()
        reply = function(f"copy of {token}", self.payload, *arguments)
        worker_process.model_cache.pop(f"copy of {token}", None)
        future.set_result(pickle.loads(pickle.dumps(reply)))
        return future


def test_derived_values_are_kept_with_the_draws_on_workers_too():
    def log_likelihood(mu):
        derived = {"powers": np.column_stack([mu, mu**2]), "mu": -mu, "label": "not numeric"}
        return log_normal(1, mu), derived

    expected, prior = log_normal(1, 0, np.sqrt(2)), {"mu": stats.norm()}
    result = compute_evidence(log_likelihood, prior, expected)
    assert result.draws.layout.names == ("mu", "powers", "derived_mu")
    np.testing.assert_allclose(result.draws["powers"][:, 1], result.draws["mu"] ** 2)
    assert "first element was used as log L" in " ".join(result.notes)
    model = ml.Model(log_likelihood, prior, vectorized=True)
    remote = ml.evidence(model, rng=0, target_se=0.05, executor=IsolatedExecutor())
    np.testing.assert_array_equal(remote.draws.values, result.draws.values)


def test_derived_values_follow_the_sampled_discrete_state():
    def log_likelihood(x, k):
        return (-np.inf, None, None) if x < 0.5 else (k * np.log(x), x + k, k > 0)

    expected = np.log(integrate.quad(lambda x: (1 + x) / 2, 0.5, 1)[0])
    prior = {"x": stats.uniform(), "k": stats.bernoulli(0.5)}
    draws = compute_evidence(log_likelihood, prior, expected, vectorized=False).draws
    np.testing.assert_allclose(draws["derived_0"], draws["x"] + draws["k"])
    np.testing.assert_array_equal(draws["derived_1"], draws["k"])


def test_auxiliary_columns_respect_max_evaluations():
    model = ml.Model(lambda k: log_normal(2, k), {"k": stats.poisson(2)}, vectorized=True)
    assert ml.evidence(model, max_evaluations=500).n_evaluations <= 500
    result = ml.evidence(model.with_prior({"k": stats.binom(4, 0.5)}), max_evaluations=50)
    assert "The draws omit k" in " ".join(result.notes)
