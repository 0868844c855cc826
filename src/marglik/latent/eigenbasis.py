"""Coordinates in which a dense Hessian is nearly diagonal at every value of the globals.

In a non-centered random walk or Gaussian process the Hessian is I + c K, and the globals change
mainly c. The generalized eigenvectors of two such Hessians diagonalize all of them, so that one
gradient gives the next Hessian, and no further factorization is needed.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg

from marglik.latent.cholesky import Basis
from marglik.latent.conditional import DIFFERENCE_STEP, Conditionals, LatentModel
from marglik.latent.flow import Flow
from marglik.latent.sampler import Sampler
from marglik.numerics.arrays import Array, Indices

_MAX_BORDER_SIZE = 4


def diagonalize_sampler(
    sampler: Sampler, peak: Conditionals, pilots: list[Conditionals]
) -> Sampler | None:
    """Return `sampler` in the eigenbasis of `peak` and of the pilot that differs most from it."""
    model, log_determinant = sampler.model, float(peak.factors.log_determinant[0])
    factors = [batch.factors[row : row + 1] for batch in pilots for row in range(len(batch))]
    other = max(factors, key=lambda factor: abs(factor.log_determinant[0] - log_determinant))
    size = model.latent_count
    roots = (factor.multiply_transposed(np.eye(size)) for factor in (peak.factors, other))
    first, second = (root @ root.T for root in roots)
    border = _find_irregular_rows(first, second)
    rest = np.setdiff1d(np.arange(size), border)
    block, vectors = np.ix_(rest, rest), np.zeros((size, size))
    try:
        vectors[: len(rest), rest] = linalg.eigh(second[block], first[block])[1].T
        vectors[np.arange(len(rest), size), border] = first[border, border] ** -0.5
        basis = Basis(vectors, np.linalg.inv(vectors), float(np.linalg.slogdet(vectors)[1]))
    except np.linalg.LinAlgError:  # the Hessian is too ill-conditioned
        return None
    structure = model.structure.diagonalize(len(border))
    steps = np.full(size, DIFFERENCE_STEP)
    return Sampler(
        Flow(LatentModel(model.evaluator, structure, basis)),
        [replace(mode, steps=steps) for mode in sampler.modes],
        None,
    )


@np.errstate(all="ignore")
def _find_irregular_rows(first: Array, second: Array) -> Indices:
    """Return the few rows that scale unlike the others, as that of a walk's first state does."""
    scalings = np.median(np.nan_to_num(second / first), axis=1)
    deviations = np.abs(scalings - np.median(scalings))
    rows = np.argsort(-deviations)[:_MAX_BORDER_SIZE]
    return np.asarray(rows[deviations[rows] > 5 * np.median(deviations) + 1e-4])
