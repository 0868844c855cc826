"""Look for posterior mass that a caller's chains never visited."""

import numpy as np

from marglik.numerics.arrays import Array, as_array
from marglik.numerics.diagnostics import estimate_chain_ess
from marglik.numerics.weights import compute_kish_ess, logmeanexp
from marglik.proposals.mixture import Mixture
from marglik.proposals.weighted_sample import WeightedSample
from marglik.runtime.evaluations import Evaluations
from marglik.sampling.initial_search import evaluate_prior_sample
from marglik.sampling.multistart import run_multistart_round, select_start_points
from marglik.sampling.transformed_target import TransformedTarget

# BFGS stores a d × d matrix, and a mode's Hessian takes d² evaluations.
MAX_SEARCHED_NDIM = 150
MAX_LABELS = 12
N_PROBES = 400
# A proposal fitted to the draws reaches only the first part of a tail that they missed.
UNVISITED_TAIL_FACTOR = 5


@np.errstate(all="ignore")
def estimate_missed_mass(
    space: TransformedTarget,
    proposal: Mixture,
    draws: WeightedSample,
    log_z: float,
    rng: np.random.Generator,
) -> float:
    """Estimate the unvisited posterior mass, as a multiple of exp(`log_z`).

    A point is unvisited if its log ratio of posterior to proposal exceeds that of every draw.
    """
    max_log_ratio = (draws.log_density - proposal.log_density(draws.points)).max() + 1
    probes = [proposal.add_defensive_noise(1.0)]
    if space.ndim <= MAX_SEARCHED_NDIM:
        images = space(
            _generate_symmetric_points(space, draws.points[[draws.log_density.argmax()]])
        )
        images = images[images.log_density - proposal.log_density(images.points) > max_log_ratio]
        starts = Evaluations.concatenate([evaluate_prior_sample(space, 500, 20, rng), images])
        start_count = int(np.clip(200 // space.ndim, 6, 24))
        # Scaled so that its total is the evidence, as the search expects.
        sample = WeightedSample(
            draws.points, draws.log_density, draws.log_density - log_z + np.log(len(draws))
        )
        starts = select_start_points(space, starts, [], start_count, rng)
        search = run_multistart_round(space, proposal, [], sample, starts, rng)
        if search.modes:
            probes.append(
                Mixture.from_masses(
                    [p.normal for p in search.modes], np.ones(len(search.modes))
                ).add_defensive_noise(0.3)
            )
    fractions = []
    for probe in probes:
        evaluations = space(probe.sample(N_PROBES, rng))
        is_unvisited = (
            evaluations.log_density - proposal.log_density(evaluations.points) > max_log_ratio
        )
        log_weights = np.where(
            is_unvisited, evaluations.log_density - probe.log_density(evaluations.points), -np.inf
        )
        fractions.append(np.exp(logmeanexp(log_weights) - log_z))
    return float(max(fractions))


def estimate_unvisited_tail_mass(chains: Array, proposed: Array, weights: Array) -> float:
    """Estimate the mass beyond the range of a column's draws; 0 if it is not significant.

    This detects chains that never enter a funnel's neck. `chains` is (chains, draws, d), and
    `weights`, with a mean of one, reweight the `proposed` points towards the posterior.
    """
    low, high = chains.min(axis=(0, 1)), chains.max(axis=(0, 1))
    fractions = np.maximum(weights @ (proposed < low), weights @ (proposed > high)) / len(weights)
    for axis in np.argsort(-fractions)[:3]:
        ranks = chains[..., axis].argsort(axis=None).argsort().reshape(chains.shape[:2])
        n, m = estimate_chain_ess(as_array(ranks)), compute_kish_ess(weights)
        # By chance, k of m points pass all n of another sample with probability (m / (m + n))^k.
        if m and fractions[axis] * m * np.log1p(n / m) > 7 + np.log(2 * len(fractions)):
            return UNVISITED_TAIL_FACTOR * float(fractions[axis])
    return 0.0


def _generate_symmetric_points(space: TransformedTarget, point: Array) -> Array:
    """The point with its components relabelled, and with each parameter's sign changed."""
    target = space.evaluator.target
    arrays = target.layout.unpack(target.to_parameters(space.to_target(point)))
    images = [{name: -array for name, array in arrays.items()}]
    images += [arrays | {name: -arrays[name]} for name in list(arrays)[:MAX_LABELS]]
    lengths = {length for shape in target.layout.shapes for length in shape}
    for length in sorted(lengths & set(range(2, MAX_LABELS + 1))):
        swap = [1, 0, *range(2, length)]
        images.append(
            {
                name: array.take(swap, axis=array.shape.index(length))
                if length in array.shape
                else array
                for name, array in arrays.items()
            }
        )
    rows = np.vstack([target.layout.pack(image, 1) for image in images])
    return space.reparameterization.from_target(target.from_parameters(rows))
