"""The closed form, for models that have one."""

import numpy as np

from marglik.conjugate.kernel import ConjugateKernel
from marglik.errors import InputError
from marglik.model.target import ClosedForm, Target
from marglik.results.draws import Draws
from marglik.runtime.job import Estimate, Job

N_DRAWS = 10_000
MAX_DRAWN_VALUES = 4_000_000


def sample_closed_form(
    target: Target, form: ClosedForm, rng: np.random.Generator, n: int | None = None
) -> Draws:
    """Return independent posterior draws, with log-likelihoods for a conjugate model."""
    n = n or min(N_DRAWS, MAX_DRAWN_VALUES // max(target.layout.size, 1))
    values, log_likelihood = form.sample_parameters(n, rng), None
    if isinstance(form, ConjugateKernel):
        log_likelihood = form.log_likelihood(**form.layout.unpack(values))
        # A draw that underflows to a boundary of the support has no finite value.
        log_likelihood = log_likelihood if np.isfinite(log_likelihood).all() else None
    return Draws(values, layout=target.layout, log_likelihood=log_likelihood)


def run_exact(job: Job) -> Estimate:
    form = job.target.closed_form
    if form is None:
        raise InputError(
            "This model has no closed form that marglik knows. Build it with marglik.conjugate, "
            "or use method='auto'."
        )
    notes = () if job.draws is None else ("The closed form had no need of the draws given.",)
    draws = sample_closed_form(job.target, form, job.rng, job.n_draws)
    se = form.rounding_error if isinstance(form, ConjugateKernel) else 0.0
    return Estimate("exact", form.log_normalizer(1.0), se, draws=draws, notes=notes)
