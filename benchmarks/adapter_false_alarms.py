"""Count the ordinary PyMC, Bambi and NumPyro models that an adapter rejects or renormalises.

Every prior here is normalised, so either outcome is a false alarm, except for the
renormalisation of LKJ families. Usage: python benchmarks/adapter_false_alarms.py [LIBRARY...]
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import marglik as ml

type Cases = Iterator[tuple[str, Callable[[], ml.Model]]]

RNG = np.random.default_rng(0)
GROUP, X, Y = np.arange(24) % 4, RNG.normal(50, 10, 24), RNG.gamma(3, 1, 24)
COUNTS = RNG.poisson(2, 24)


def generate_pymc_cases() -> Cases:
    import pymc as pm
    import pymc.dims as pmd

    def observe(mean):
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=Y)

    def observe_groups(scale):
        observe(pm.Normal("effect", pm.Normal("mu", 0, 100), scale, shape=4)[GROUP])

    def declare_lkj():
        factor, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        observe(pm.MvNormal("b", np.zeros(2), chol=factor, shape=(4, 2))[GROUP, 0])

    def declare_latent_gp():
        kernel = pm.HalfNormal("a") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 2, 0.1))
        observe(pm.gp.Latent(cov_func=kernel).prior("f", X[:, None]))

    def declare_dims():
        scale = pmd.HalfNormal("scale", 1)
        pmd.Normal("effect", pmd.Normal("mu"), scale, dims=("kind", "site"))
        pmd.Dirichlet("w", pmd.as_xtensor(np.ones(3), dims=("kind",)), core_dims="kind")
        pmd.VonMises("angle", 0, 1)
        pmd.TruncatedNormal("cut", 0, 1, lower=0)
        pmd.HalfStudentT("t", nu=3, sigma=1)
        observed = pmd.as_xtensor(np.array([0.0, 1]), dims=("site",))
        pmd.Censored("y", pmd.Normal.dist(0, scale), lower=0, observed=observed)

    normal = pm.Normal.dist
    cases = {
        "centred hierarchy": lambda: observe_groups(pm.HalfCauchy("tau", 25)),
        "vague precision": lambda: observe_groups(pm.Gamma("tau", 0.001, 0.001) ** -0.5),
        "vague log scale": lambda: observe_groups(pm.math.exp(pm.Normal("tau", 0, 100))),
        "uniform scale": lambda: observe_groups(pm.Uniform("tau", 0, 1000)),
        "horseshoe": lambda: observe_groups(pm.HalfCauchy("a", 1) * pm.HalfCauchy("b", 1, shape=4)),
        "beta hierarchy": lambda: pm.Beta(
            "p", (phi := pm.Uniform("phi")) * (k := pm.Pareto("k", 1.5, 1)), (1 - phi) * k
        ),
        "beta regression": lambda: pm.Beta(
            "p", mu=pm.math.sigmoid(pm.Normal("b", 0, 10)), nu=pm.Exponential("k", 1)
        ),
        "gamma hierarchy": lambda: pm.Gamma("r", mu=pm.HalfNormal("m"), sigma=pm.HalfNormal("s")),
        "dirichlet hierarchy": lambda: pm.Dirichlet(
            "w", pm.Dirichlet("m", np.ones(3)) * pm.LogNormal("k")
        ),
        "mixture": lambda: pm.NormalMixture(
            "y", pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", shape=2), 1, observed=Y
        ),
        "latent mixture": lambda: pm.NormalMixture(
            "x", pm.Dirichlet("w", np.ones(2)), [0, 1], pm.HalfNormal("s")
        ),
        "random walk": lambda: observe(
            pm.GaussianRandomWalk("x", sigma=pm.Exponential("s", 1), init_dist=normal(), steps=23)
        ),
        "autoregression": lambda: pm.AR(
            "y", pm.Normal("rho", shape=1), init_dist=normal(), observed=Y
        ),
        "zero sum": lambda: observe(pm.ZeroSumNormal("b", pm.HalfNormal("s", 50), shape=4)[GROUP]),
        "truncated": lambda: pm.Truncated("x", normal(pm.Normal("m")), lower=0, upper=5),
        "imputation": lambda: pm.Normal(
            "y", pm.Normal("m"), observed=np.ma.masked_array(Y, GROUP == 0)
        ),
        "zero inflation": lambda: pm.ZeroInflatedPoisson(
            "y", pm.Beta("psi", 1, 1), pm.Gamma("m", 2, 1), observed=COUNTS
        ),
        "censoring": lambda: pm.Censored(
            "y", pm.Weibull.dist(2, pm.Gamma("m", 2, 1)), None, 4, observed=np.minimum(Y, 4)
        ),
        "data": lambda: observe(pm.Normal("b") * pm.Data("x", X)),
        "LKJ": declare_lkj,
        "latent GP": declare_latent_gp,
        "dims": declare_dims,
    }

    def build_model(declare):
        with pm.Model(coords={"site": ["n", "s"], "kind": list("abc")}) as model:
            declare()
        return ml.from_pymc(model)

    for name, declare in cases.items():
        yield name, partial(build_model, declare)


def generate_bambi_cases() -> Cases:
    import bambi as bmb
    import pandas as pd

    table = pd.DataFrame({"y": Y, "x": X, "g": GROUP, "k": COUNTS, "n": 20})
    table["status"] = np.where(Y > 4, "right", "none")
    table["rating"] = pd.Categorical(np.minimum(COUNTS, 2), ordered=True)
    for formula, family in [
        ("y ~ x + (x|g)", "t"),
        ("k ~ x + (1|g)", "negativebinomial"),
        ("p(k, n) ~ x", "binomial"),
        ("k ~ x", "hurdle_poisson"),
        ("censored(y, status) ~ x", "gaussian"),
        ("weighted(k, n) ~ x", "poisson"),
        ("rating ~ x", "sratio"),
        (bmb.Formula("y ~ bs(x, df=4)", "sigma ~ x"), "gaussian"),
    ]:
        yield f"{formula} {family}", partial(ml.from_bambi, bmb.Model(formula, table, family))


def generate_numpyro_cases() -> Cases:
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist
    from numpyro import handlers, sample
    from numpyro.contrib.control_flow import scan
    from numpyro.infer import reparam

    def observe_groups(scale):
        mean = sample("mu", dist.Normal(0, 100))
        with numpyro.plate("group", 4):
            effect = sample("effect", dist.Normal(mean, scale))
        sample("y", dist.StudentT(4, effect[GROUP]), obs=Y)

    def declare_correlated():
        factor = sample("s", dist.HalfNormal(np.ones(3)))[:, None] * sample(
            "L", dist.LKJCholesky(3)
        )
        sample("b", dist.MultivariateNormal(np.zeros(3), scale_tril=factor))

    def declare_volatility():
        scale = sample("scale", dist.Exponential(1))

        def step(state, value):
            with numpyro.plate("series", 2):
                state = sample("h", dist.Normal(state, scale))
                sample("w", dist.Dirichlet(np.ones(3)))
                sample("y", dist.Normal(0, jnp.exp(state)), obs=value)
            return state, None

        scan(step, jnp.zeros(2), Y[:6].reshape(3, 2))

    def declare_mixture():
        weights = dist.Categorical(sample("w", dist.Dirichlet(np.ones(2))))
        sample("x", dist.MixtureGeneral(weights, [dist.Normal(), dist.Cauchy()]))
        sample("y", dist.MixtureSameFamily(weights, dist.Gamma(np.array([1.0, 3]))), obs=Y)

    def declare_hierarchy():
        observe_groups(sample("tau", dist.HalfCauchy(25)))

    cases = {
        "centred hierarchy": declare_hierarchy,
        "decentred": handlers.reparam(declare_hierarchy, {"effect": reparam.LocScaleReparam(0)}),
        "scope": handlers.scope(declare_hierarchy, "a"),
        "vague precision": lambda: observe_groups(sample("t", dist.Gamma(0.001, 0.001)) ** -0.5),
        "vague log scale": lambda: observe_groups(jnp.exp(sample("t", dist.Normal(0, 100)))),
        "beta hierarchy": lambda: sample(
            "p", dist.BetaProportion(sample("m", dist.Uniform()), sample("k", dist.Pareto(1, 1.5)))
        ),
        "truncated": lambda: sample(
            "x", dist.TruncatedNormal(sample("m", dist.Normal()), 1, low=0, high=5)
        ),
        "log-normal": lambda: sample("y", dist.LogNormal(sample("m", dist.Normal())), obs=Y),
        "zero inflation": lambda: sample(
            "y", dist.ZeroInflatedPoisson(sample("p", dist.Beta(1, 1)), 2.0), obs=COUNTS
        ),
        "interval censoring": lambda: sample(
            "y",
            dist.IntervalCensoredDistribution(
                dist.Exponential(sample("r", dist.Gamma(2, 1))), GROUP == 0, GROUP == 1
            ),
            obs=np.column_stack(
                [np.where(GROUP == 0, -np.inf, Y), np.where(GROUP == 1, np.inf, Y + 1)]
            ),
        ),
        "direction": handlers.reparam(
            lambda: sample("d", dist.ProjectedNormal(np.ones(3))),
            {"d": reparam.ProjectedNormalReparam()},
        ),
        "correlated effects": declare_correlated,
        "stochastic volatility": declare_volatility,
        "mixture": declare_mixture,
    }
    for name, model in cases.items():
        yield name, partial(ml.from_numpyro, model)


GENERATORS = {
    "pymc": generate_pymc_cases,
    "bambi": generate_bambi_cases,
    "numpyro": generate_numpyro_cases,
}


def classify_model(build_model: Callable[[], ml.Model]) -> str:
    try:
        target = build_model().target
        values = target.log_likelihood(np.random.default_rng(0).normal(0, 0.1, (8, target.ndim)))
    except ml.InputError as error:
        return f"rejected: {error}"
    if not np.isfinite(values).any():
        return "rejected: the density is zero at every test point"
    return "accepted" if target.unnormalized_prior is None else target.provenance.notes[0]


if __name__ == "__main__":
    for library in sys.argv[1:] or GENERATORS:
        for case_name, build in GENERATORS[library]():
            print(f"{library}, {case_name}: {classify_model(build)}", flush=True)
