"""The result of an ANOVA: model probabilities, model-averaged effects and post hoc tests."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations, product

import numpy as np

from marglik.comparison.result import normalize_model_probabilities
from marglik.errors import InputError
from marglik.numerics.arrays import Array
from marglik.numerics.weights import resample_systematic
from marglik.regression_models.formula_parser import Node
from marglik.regression_models.mixed.target import MixedTarget
from marglik.regression_models.regression import AnovaOptions, Regression
from marglik.regression_models.subsets import SubsetComparison, Subsets, TermMapping
from marglik.regression_models.variables import Factor

EFFECT_DRAW_COUNT = 10_000
MAX_POST_HOC_LEVELS = 20
_MAX_DRAW_CELLS = 2**24  # draws × effects


@dataclass(frozen=True, slots=True)
class Effect:
    """A posterior mean, standard deviation and central 95% interval, in the data's units."""

    mean: float
    sd: float
    interval: tuple[float, float]


@dataclass(frozen=True, slots=True)
class PairwiseTest:
    """The evidence that two levels of a factor differ.

    Attributes
    ----------
    levels : tuple of str
    log_bayes_factor, se : float
        For a difference against none, without a correction for multiplicity.
    prior_odds, log_posterior_odds : float
        Of a difference. The prior odds give probability 1/2 to all the levels being equal
        (Westfall, Johnson and Utts, 1997).
    difference : Effect
        The first level minus the second, given that they differ.
    """

    levels: tuple[str, str]
    log_bayes_factor: float
    se: float
    prior_odds: float
    log_posterior_odds: float
    difference: Effect


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Anova(SubsetComparison):
    """The `Comparison` that `marglik.run_anova` returns.

    Attributes
    ----------
    inclusion : dict of Inclusion
        By tested term. With `matched`, the probabilities are conditional on the matched models.
    effects : dict of dict of Effect
        By term and then by level, cell or slope.
    post_hoc : dict of tuple of PairwiseTest
        By factor.
    matched : bool
    """

    matched: bool
    post_hoc: Mapping[str, tuple[PairwiseTest, ...]] = field(default_factory=dict)

    @cached_property
    def effects(self) -> Mapping[str, Mapping[str, Effect]]:
        """The model-averaged effects. A model without a term contributes zero to its effects.

        A factor term's effects sum to zero over each of its factors.
        """
        rng = np.random.default_rng([self.seed or 0, 1])
        weights = np.array(list(self.probabilities.values()))
        draws = _sample_effects(self.subsets, weights, rng)
        return TermMapping(
            {
                term: {label: _summarize_draws(values) for label, values in columns.items()}
                for term, columns in draws.items()
            }
        )


def compute_anova(model: Regression, seed: int, post_hoc: Mapping[str, Node]) -> Anova:
    """Compare the submodels of `model`, and the level pairs of each factor in `post_hoc`."""
    subsets = model.subsets()
    factors = {name: _get_tested_factor(model, node) for name, node in post_hoc.items()}
    results = subsets.compute_results(seed)
    prior = normalize_model_probabilities(subsets.names, None)
    log_z, errors = np.array([(z.log_z, z.se) for z in results.values()]).T
    inclusion = subsets.compute_inclusion(log_z, errors, subsets.prior_weights)
    rng, notes, tests = (
        np.random.default_rng([seed, 2]),
        [],
        TermMapping[tuple[PairwiseTest, ...]](),
    )
    for name, factor in factors.items():
        completed = []
        for pair in combinations(range(len(factor.levels)), 2):
            try:
                completed.append(_test_pair(model, post_hoc[name], factor, pair, rng))
            except InputError as error:
                levels = " and ".join(repr(factor.levels[index]) for index in pair)
                notes.append(f"No post hoc test of {name} = {levels}. In their rows: {error}")
        tests[name] = tuple(completed)
    return Anova(
        results,
        prior,
        inclusion=inclusion,
        notes=tuple(notes),
        seed=seed,
        subsets=subsets,
        matched=subsets.matched,
        post_hoc=tests,
    )


def _get_tested_factor(model: Regression, node: Node) -> Factor:
    assert isinstance(model.target, MixedTarget)
    part = next(part for part in model.target.design.fixed_design.parts if part.nodes == (node,))
    if part.has_covariate or len(part.factors[0].levels) > MAX_POST_HOC_LEVELS:
        raise InputError(
            f"post_hoc needs a factor with at most {MAX_POST_HOC_LEVELS} levels, and {node} is a "
            f"{model.terms[part.term_index].kind}."
        )
    return part.factors[0]


def _test_pair(
    model: Regression, node: Node, factor: Factor, pair: tuple[int, int], rng: np.random.Generator
) -> PairwiseTest:
    """Test the factor on the rows of two levels, with the terms that do not contain it as
    nuisance terms. In a one-way design this is the default t test."""
    spec = model.specification
    assert isinstance(model.target, MixedTarget)
    is_in_pair = np.isin(factor.codes, pair)
    row_mask = spec.row_mask.copy()
    row_mask[spec.row_mask] = is_in_pair
    varying_terms = {
        part.term_index
        for part in model.target.design.fixed_design.parts
        if node not in part.nodes and all(np.ptp(f.codes[is_in_pair]) for f in part.factors)
    }
    nuisance = [term for index, term in enumerate(spec.formula.terms) if index in varying_terms]
    formula = replace(spec.formula, terms=((node,), *nuisance))
    options = AnovaOptions(frozenset(nuisance))
    subsets = Regression(replace(spec, formula=formula, row_mask=row_mask, anova=options)).subsets()
    null, alternative = subsets.compute_results(int(rng.integers(2**48))).values()
    first, second = _sample_effects(subsets, np.array([0.0, 1.0]), rng)[str(node)].values()
    log_bayes_factor = alternative.log_z - null.log_z
    prior_odds = 2 ** (2 / len(factor.levels)) - 1
    return PairwiseTest(
        (factor.levels[pair[0]], factor.levels[pair[1]]),
        log_bayes_factor,
        math.hypot(alternative.se, null.se),
        prior_odds,
        log_bayes_factor + math.log(prior_odds),
        _summarize_draws(first - second),
    )


def _sample_effects(
    subsets: Subsets, probabilities: Array, rng: np.random.Generator
) -> dict[str, dict[str, Array]]:
    """Return draws from the mixture of the models, by term and then by level, cell or slope."""
    target = subsets.full_model.target
    assert isinstance(target, MixedTarget)
    design, fixed = target.design, target.design.fixed_design
    draw_count = min(EFFECT_DRAW_COUNT, _MAX_DRAW_CELLS // (8 * len(fixed.names)))
    counts = np.bincount(resample_systematic(probabilities, draw_count, rng))
    samples = list(target.sample_submodels(subsets.members, counts, rng))
    slopes = np.concatenate([sample.slopes for sample in samples])
    draws = {"Intercept": {"": np.concatenate([sample.intercept for sample in samples])}}
    component_indices = {c.part: index for index, c in enumerate(design.components)}
    for part in fixed.parts:
        if part.has_covariate:
            labels = [fixed.names[column] for column in part.columns]
            values = slopes[:, np.searchsorted(design.covariate_columns, part.columns)]
        else:
            labels = list(map(":".join, product(*(factor.levels for factor in part.factors))))
            index = component_indices[part]
            values = np.concatenate(
                [
                    sample.effects[index].reshape(-1, len(labels))
                    if index in sample.effects
                    else np.zeros((len(sample.sigma), len(labels)))
                    for sample in samples
                ]
            )
        name = subsets.terms[part.term_index]
        draws[f"`{name}`" if name in draws else name] = dict(zip(labels, values.T, strict=True))
    return draws


def _summarize_draws(values: Array) -> Effect:
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    return Effect(float(values.mean()), float(values.std()), (low, high))
