"""Enumerate and evaluate the submodels of a formula."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import TYPE_CHECKING, override

import numpy as np

from marglik.comparison.result import Comparison, Inclusion
from marglik.errors import InputError
from marglik.methods.run import run_target
from marglik.numerics.arrays import Array, Mask, as_array
from marglik.numerics.weights import logsumexp, normalize_log_weights
from marglik.regression_models.design_matrix import has_lower_terms
from marglik.regression_models.formula import Term, format_term
from marglik.regression_models.linear import LinearTarget
from marglik.regression_models.mixed.target import MixedTarget
from marglik.regression_models.response import AUXILIARY_PARAMETERS
from marglik.results.draws import Draws
from marglik.results.evidence import Evidence

if TYPE_CHECKING:
    from marglik.regression_models.regression import Regression

MAX_QUADRATURE_MODELS = 2**18
MAX_MIXED_MODELS = 4096
MAX_SAMPLED_MODELS = 256
_BATCH_CELLS = 2**20


class Subsets:
    """The subsets of a regression's fixed terms in which each interaction has its lower terms.

    Random and nuisance terms are in every model.
    """

    def __init__(self, full: Regression, by_size: bool) -> None:
        self.full_model, self.by_size = full, by_size
        formula = full.specification.formula
        options = full.specification.anova
        self.matched = options is not None and options.matched
        self.terms = [format_term(term) for term in formula.terms]
        self.uses_quadrature = isinstance(full.target, LinearTarget)
        # Whether `compute_results` applies; otherwise each model needs a run of its own.
        self.shares_statistics = isinstance(full.target, LinearTarget | MixedTarget)
        max_count = MAX_MIXED_MODELS if self.shares_statistics else MAX_SAMPLED_MODELS
        self.members = enumerate_submodels(
            formula.terms,
            options.nuisance_terms if options else (),
            MAX_QUADRATURE_MODELS if self.uses_quadrature else max_count,
        )
        self._term_indices = [np.flatnonzero(row).tolist() for row in self.members]
        self.names = formula.format_submodels(
            [self.terms[j] for j in indices] for indices in self._term_indices
        )

    def __repr__(self) -> str:
        return f"Subsets({len(self.names):,} models within {self.full_model.formula})"

    @property
    def prior_weights(self) -> Array:
        sizes = self.members.sum(axis=1)
        return 1 / np.bincount(sizes)[sizes] if self.by_size else np.ones(len(sizes))

    def build_model(self, index: int) -> Regression:
        spec, indices = self.full_model.specification, self._term_indices[index]
        formula = replace(spec.formula, terms=tuple(spec.formula.terms[j] for j in indices))
        prior = spec.prior
        if isinstance(prior, Mapping):
            absent = [term for j, term in enumerate(self.full_model.terms) if j not in indices]
            removed = {self.full_model.column_names[j] for term in absent for j in term.columns}
            removed |= {term.name for term in absent}
            removed -= {AUXILIARY_PARAMETERS.get(spec.family)}
            prior = {key: value for key, value in prior.items() if key not in removed}
        return type(self.full_model)(replace(spec, formula=formula, prior=prior))

    def build_models(self) -> dict[str, Regression]:
        return {name: self.build_model(index) for index, name in enumerate(self.names)}

    def compute_results(self, seed: int | None = None) -> dict[str, Evidence]:
        """Compute every normal submodel's evidence from the full model's sufficient statistics."""
        target = self.full_model.target
        estimates: Iterable[tuple[float, float, str, int]]
        if isinstance(target, MixedTarget):
            integrals = target.integrate_submodels(self.members, np.random.default_rng(seed))
            estimates = ((z.log_z, z.se, z.method, z.evaluation_count) for z in integrals)
        else:
            estimates = self._integrate_linear_models()
        provenance, results = target.provenance, {}
        shared, by_term = (
            provenance.priors[: -len(self.terms)],
            provenance.priors[-len(self.terms) :],
        )
        for name, indices, estimate in zip(self.names, self._term_indices, estimates, strict=True):
            log_z, se, method, evaluation_count = estimate
            own = replace(provenance, priors=(*shared, *(by_term[j] for j in indices)))
            results[name] = Evidence(
                log_z, se, method=method, n_evaluations=evaluation_count, provenance=own
            )
        return results

    def _integrate_linear_models(self) -> Iterable[tuple[float, float, str, int]]:
        target = self.full_model.target
        assert isinstance(target, LinearTarget)
        widths = [len(term.columns) for term in self.full_model.terms]
        columns = np.repeat(self.members, widths, axis=1)
        sizes, r_factor = columns.sum(axis=1), target.factored.r_factor
        log_z, errors = np.empty((2, len(sizes)))
        for p in np.unique(sizes).tolist():
            unexplained = _compute_unexplained_fractions(r_factor, columns[sizes == p])
            log_z[sizes == p], errors[sizes == p] = target.compute_log_evidences(unexplained, p)
        methods = ["quadrature" if size else "exact" for size in sizes.tolist()]
        return zip(log_z.tolist(), errors.tolist(), methods, repeat(0), strict=False)

    def compute_inclusion(self, log_z: Array, errors: Array, prior: Array) -> dict[str, Inclusion]:
        """Return each tested term's inclusion, over all models or over its matched models.

        A matched model has all the term's lower terms and none of its higher ones.
        """
        terms, inclusion = self.full_model.specification.formula.terms, TermMapping[Inclusion]()
        for name, term, has_term in zip(self.terms, terms, self.members.T, strict=True):
            if has_term.all():
                continue
            selected: Mask | slice = slice(None)
            if self.matched:
                lower = self.members[:, [set(other) < set(term) for other in terms]]
                higher = self.members[:, [set(other) > set(term) for other in terms]]
                selected = lower.all(axis=1) & ~higher.any(axis=1)
            inclusion[name] = _compute_term_inclusion(
                has_term[selected], log_z[selected], errors[selected], prior[selected]
            )
        return inclusion


class TermMapping[T](dict[str, T]):
    """A dict by term name, in which "b:C(a)" also finds "a:b"."""

    def __missing__(self, key: str) -> T:
        def normalize_name(name: str) -> set[str]:
            return {re.sub(r"^(C|factor)\((.*)\)$", r"\2", x.strip()) for x in name.split(":")}

        for name, value in self.items():
            if normalize_name(name) == normalize_name(str(key)):
                return value
        raise KeyError(key)


def enumerate_submodels(terms: Sequence[Term], nuisance: Collection[Term], max_count: int) -> Mask:
    """Return which terms each model has, shape (models, terms). `terms` is sorted by degree."""
    members, present = np.zeros((1, len(terms)), dtype=bool), set(map(frozenset, terms))
    for j, term in enumerate(terms):
        if not has_lower_terms(term, present):
            raise InputError(
                f"Comparing submodels needs the main effects and lower interactions of "
                f"{format_term(term)}. Write * in place of the colon."
            )
        extended = members[members[:, [set(other) < set(term) for other in terms]].all(axis=1)]
        extended[:, j] = True
        is_required = any(set(term) <= set(other) for other in nuisance)
        members = extended if is_required else np.vstack([members, extended])
        if len(members) > max_count:
            excess = ", ".join(map(format_term, terms[j : j + 12])) + ", …" * (len(terms) > j + 12)
            raise InputError(
                f"The {len(terms)} terms form more than {max_count:,} models, the limit. Remove "
                f"{excess}, or as many other terms; an ANOVA can also keep some as nuisance terms."
            )
    if len(members) < 2:
        raise InputError(
            "The formula has no term to test. Add a fixed term that is not a nuisance."
        )
    return members


@np.errstate(divide="ignore")
def _compute_term_inclusion(has_term: Mask, log_z: Array, errors: Array, prior: Array) -> Inclusion:
    log_weights = log_z + np.log(prior)
    probability = normalize_log_weights(log_weights)
    prior_mass, posterior_mass = prior[has_term].sum(), probability[has_term].sum()
    gradient = probability * np.where(has_term, probability[~has_term].sum(), posterior_mass)
    log_odds = logsumexp(log_weights[has_term]) - logsumexp(log_weights[~has_term])
    return Inclusion(
        prior=float(prior_mass / prior.sum()),
        probability=min(float(posterior_mass), 1.0),
        se=float(np.linalg.norm(gradient * errors)),
        log_bayes_factor=float(log_odds - np.log(prior_mass / prior[~has_term].sum())),
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SubsetComparison(Comparison):
    """A comparison of all subsets, which retains them for `marglik.sensitivity`."""

    subsets: Subsets

    @override
    def get_draws(self, name: str) -> Draws | None:
        if (draws := super().get_draws(name)) is not None:
            return draws
        model = self.subsets.build_model(self.subsets.names.index(name))
        return run_target(model.target, rng=self.seed or 0).draws


def _compute_unexplained_fractions(r_factor: Array, columns: Mask) -> Array:
    """Return 1 − R² for each equal-sized mask in `columns`, by QR to avoid forming XᵀX."""
    with_response = np.column_stack([columns, np.ones(len(columns), dtype=bool)])
    column_indices = np.nonzero(with_response)[1].reshape(len(columns), -1)
    size = max(_BATCH_CELLS // (column_indices.shape[1] * len(r_factor)), 1)
    batches = (
        r_factor.T[column_indices[i : i + size]].mT for i in range(0, len(column_indices), size)
    )
    # A copy, or each view would keep its whole batch alive.
    residuals = [as_array(np.linalg.qr(batch, mode="r"))[:, -1, -1].copy() for batch in batches]
    return as_array(np.minimum(np.concatenate(residuals) ** 2, 1.0))
