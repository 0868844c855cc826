"""Choose the flow's schedule, and fit the mixture for the globals, from pilot draws."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from marglik.latent.conditional import Conditionals
from marglik.latent.flow import SCHEDULE_SIZES, Flow, add_defensive_tails, calibrate_flow
from marglik.latent.sampler import GlobalDraws, Sampler
from marglik.latent.tail_search import TailComponent, search_tails
from marglik.numerics.arrays import Array
from marglik.numerics.weights import compute_kish_ess, logsumexp, normalize_log_weights
from marglik.proposals.affine import Affine, compute_pair_products
from marglik.proposals.fitting import refine_mixture
from marglik.proposals.mixture import Mixture
from marglik.proposals.noise import WIDE_DOF
from marglik.proposals.weighted_sample import WeightedSample

PILOT_COUNT = 16
_REPEAT_COUNT = 4
# The variance of the log weights that a schedule may leave. Short schedules have heavier tails.
_MAX_VARIANCE_BY_LEVEL = {0: 0.005, 1: 0.005, 2: 0.3}
MAX_FLOW_VARIANCE = 2.0
_MIN_VARIANCE_FOR_CALIBRATION = 0.3
_MIN_VARIANCE_FOR_TAIL_TEST = 0.03
_MAX_TAIL_VARIANCE = 0.8
_TAIL_QUANTILES = (0.003, 0.997)
_GLOBAL_VARIANCE = 0.25  # what a well-fitted mixture for the globals adds to the weights
_MAX_ROUNDS = 6
_TRAINING_TAIL_FRACTION = 0.4
_FINAL_TAIL_FRACTION = 0.25
_DEFENSIVE_NOISE_FRACTION = 0.15
_MAX_PROFILE_FRACTION = 0.4
_INITIAL_DOF = 5.0
_FITTED_DOF = 30.0


@dataclass(frozen=True, slots=True)
class FlowChoice:
    """A flow, with the variance of its log weights given the globals."""

    flow: Flow
    variance: float

    @property
    def draw_cost(self) -> float:
        """The approximate number of evaluations for one draw."""
        structure = self.flow.model.structure
        hessian_cost = 2 + 1.5 * structure.probe_count if len(structure.global_axes) else 0
        return 1 + hessian_cost + self.flow.kick_count

    @property
    def cost(self) -> float:
        """The number of evaluations for each unit of precision, up to a constant."""
        is_allowed = self.variance < _MAX_VARIANCE_BY_LEVEL.get(self.flow.level, MAX_FLOW_VARIANCE)
        if not is_allowed:
            return np.inf
        return float(self.draw_cost * (_GLOBAL_VARIANCE + np.expm1(self.variance)))


def fit_pilot_conditionals(sampler: Sampler, rng: np.random.Generator) -> list[Conditionals]:
    """Return batches of conditionals at typical values of the globals, for every mode."""
    if sampler.shared is not None:
        return [sampler.shared]
    # A dense factor is large, and all of these are held at once.
    count = max(min(PILOT_COUNT, 4 * sampler.batch_size), len(sampler.modes))
    noise = rng.uniform(-2, 2, (count, len(sampler.modes[0].slopes)))
    values = np.array(
        [
            sampler.modes[i % len(sampler.modes)].normal.from_noise(row)
            for i, row in enumerate(noise)
        ]
    )
    parts = np.array_split(values, -(-count // sampler.batch_size))
    batches = [sampler.fit_conditionals(part) for part in parts]
    return [batch[batch.is_converged] for batch in batches if batch.is_converged.any()]


def choose_flow(flow: Flow, pilots: list[Conditionals], rng: np.random.Generator) -> FlowChoice:
    """Try longer schedules while they may lower the cost. It is infinite if none is adequate."""
    best = latest = FlowChoice(flow, _measure_variance(flow, pilots, rng))
    if latest.variance > _MIN_VARIANCE_FOR_CALIBRATION:
        # The noise of the correction adds variance in proportion to what it removes.
        for _ in range(1 + (latest.variance > 5)):
            batches = pilots * (1 + (latest.variance > 5))
            is_shared = len(pilots) == len(pilots[0]) == 1
            flow = calibrate_flow(flow, batches, PILOT_COUNT if is_shared else 1, rng)
    for level in range(1, len(SCHEDULE_SIZES)):
        flow = replace(flow, level=level)
        if 1.2 * FlowChoice(flow, 0.0).cost >= best.cost:
            break
        previous, latest = latest, FlowChoice(flow, _measure_variance(flow, pilots, rng))
        best = min(best, latest, key=lambda choice: choice.cost)
        if level > 4 and min(latest.variance, previous.variance) > 20 * MAX_FLOW_VARIANCE:
            break
    return replace(best, flow=add_defensive_tails(best.flow, pilots, rng))


@np.errstate(all="ignore")
def _measure_variance(
    flow: Flow, pilots: list[Conditionals], rng: np.random.Generator, max_deficit: float = 30.0
) -> float:
    """Return the mean, over the pilots, of the variance of repeated log weights."""
    variances = []
    for conditionals in pilots:
        count = PILOT_COUNT if len(pilots) == len(conditionals) == 1 else len(conditionals)
        log_weights = np.empty((_REPEAT_COUNT, count))
        for row in log_weights:
            positions, log_divisor = flow.sample(conditionals, count, rng)
            row[:] = flow.model.evaluate(flow.to_points(conditionals, positions))[0] - log_divisor
        # A divergent trajectory counts as one small weight, not as an unbounded variance.
        deviations = np.fmax(log_weights - log_weights.max(axis=0), -max_deficit)
        variances.append(deviations.var(axis=0, ddof=1))
    return float(np.concatenate(variances).mean())


@dataclass(frozen=True, slots=True)
class Adaptation:
    """The mixture for the globals, without defensive tails, and the draws it was fitted to."""

    sampler: Sampler
    flow_variance: float
    mixture: Mixture
    tails: list[TailComponent]
    history: tuple[tuple[Mixture, GlobalDraws], ...] = ()

    @classmethod
    def from_modes(cls, sampler: Sampler, flow_variance: float) -> Adaptation:
        components = [replace(mode.normal, dof=_INITIAL_DOF) for mode in sampler.modes]
        masses = normalize_log_weights(np.array([mode.log_mass for mode in sampler.modes]))
        tails = search_tails(sampler.model, sampler.modes)
        return cls(sampler, flow_variance, Mixture.from_masses(components, masses), tails)

    @property
    def final_sampler(self) -> Sampler:
        return replace(
            self.sampler, mixture=_add_tails(self.mixture, self.tails, _FINAL_TAIL_FRACTION)
        )

    def add_draws(self, mixture: Mixture, draws: GlobalDraws) -> Adaptation:
        return replace(self, history=(*self.history, (mixture, draws)))

    def pool_draws(self) -> WeightedSample:
        """Return every draw, weighted against the mixture of all the proposals."""
        draws = GlobalDraws.concatenate([draws for _, draws in self.history])
        rows = np.isfinite(draws.log_marginal + draws.log_proposal)
        values = draws.values[rows]
        terms = [q.log_density(values) + np.log(len(part.values)) for q, part in self.history]
        return WeightedSample(values, draws.log_marginal[rows], logsumexp(np.array(terms)))


def _add_tails(mixture: Mixture, tails: list[TailComponent], fraction: float) -> Mixture:
    """Add `tails`, and move `fraction` of each component's weight to a broad Student t.

    The pilot draws are few, so a fitted map's own tails are an extrapolation.
    """
    broad = [Affine(c.frame.center, 1.2 * c.frame.factor, WIDE_DOF) for c in mixture.components]
    defensive = mixture.add_defensive_noise(_DEFENSIVE_NOISE_FRACTION)
    masses = np.array([tail.mass for tail in tails])
    # A light component is oversampled, since its shape and mass are only approximate.
    tail_weights = np.maximum(masses, 0.2 * np.sqrt(masses))
    tail_weights /= max(tail_weights.sum() / _MAX_PROFILE_FRACTION, 1)
    weights = np.outer([1 - fraction, fraction], (1 - tail_weights.sum()) * defensive.weights)
    components = (*mixture.components, *broad, *(tail.student for tail in tails))
    return Mixture(components, np.append(weights, tail_weights), defensive.noise)


def adapt_mixture(state: Adaptation, is_coarse: bool, rng: np.random.Generator) -> Adaptation:
    """Refit the mixture to its own weighted draws until it stops improving.

    The weights are those of the flow, since with thousands of groups the error of the Laplace
    marginal moves its mode by several standard deviations.
    """
    ndim = state.mixture.ndim
    count = 64 * -(-max(96 + 24 * ndim, (ndim + 1) * (ndim + 2)) // 64)
    best_efficiency = 0.0
    for round_index in range(_MAX_ROUNDS):
        proposal = _add_tails(state.mixture, state.tails, _TRAINING_TAIL_FRACTION)
        # Widened draws would be outliers in the regression.
        flow = replace(state.sampler.flow, tail_probabilities=None)
        batches = replace(state.sampler, flow=flow, mixture=proposal).iter_batches(count, rng)
        draws = GlobalDraws.concatenate([draws for draws, _ in batches])
        state = state.add_draws(proposal, draws)
        sample = state.pool_draws()
        if len(sample) < count / 4:
            break
        efficiency = compute_kish_ess(normalize_log_weights(draws.log_weights)) / count
        efficiency *= np.exp(state.flow_variance)
        if len(state.mixture.components) == 1 and (normal := _regress_normal(state, sample)):
            state = replace(state, mixture=Mixture.from_masses([normal]))
            if efficiency > 0.3:
                break
            continue
        state = replace(state, mixture=refine_mixture(state.mixture, sample, rng))
        is_stalled = efficiency < 1.1 * best_efficiency and efficiency > 0.2
        if round_index >= 2 - is_coarse and (is_stalled or efficiency > 0.5):
            break
        best_efficiency = max(best_efficiency, efficiency)
    return state


def has_unreached_tail(state: Adaptation, rng: np.random.Generator) -> bool:
    """Return whether the flow fails at an extreme quantile of a global parameter.

    The weights then understate the mass beyond it, so the tail that they show ends too early.
    Student t effects do this as their scale goes to zero.
    """
    if state.flow_variance < _MIN_VARIANCE_FOR_TAIL_TEST:
        return False
    sample, flow = state.pool_draws(), replace(state.sampler.flow, tail_probabilities=None)
    limit = max(_MAX_TAIL_VARIANCE, 3 * state.flow_variance)
    # An occasional divergent trajectory must not decide the test.
    measure = partial(_measure_variance, flow, rng=rng, max_deficit=4.0)
    for column in sample.points.T if len(sample) else ():
        order = np.argsort(column)
        for row in order[np.searchsorted(np.cumsum(sample.weights[order]), _TAIL_QUANTILES)]:
            conditional = state.sampler.fit_conditionals(sample.points[[row]])
            # A few draws screen for the many that decide.
            repeated = conditional[np.zeros(3, dtype=np.intp)]
            if measure([repeated]) > limit / 2 and measure([conditional]) > limit:
                return True
    return False


def _regress_normal(state: Adaptation, sample: WeightedSample) -> Affine | None:
    """Fit a quadratic to the log marginal. Return its normal if it leaves only the flow's noise."""
    frame, ndim = state.mixture.components[0].frame, state.mixture.ndim
    is_bulk = sample.log_density > sample.log_density.max() - 6 - ndim
    features = compute_pair_products(frame.whiten(sample.points[is_bulk])).T
    if (dof := len(features) - features.shape[1]) < 30:
        return None
    values: Array = sample.log_density[is_bulk] - sample.log_density.max()
    coefficients = np.linalg.lstsq(features, values)[0]
    residuals = values - features @ coefficients
    matrix = np.zeros((ndim + 1, ndim + 1))
    matrix[np.triu_indices(ndim + 1)] = coefficients
    precision = -(matrix + matrix.T)[:ndim, :ndim]
    is_normal = residuals @ residuals / dof < 0.1 + 1.5 * state.flow_variance
    if not (is_normal and np.linalg.eigvalsh(precision)[0] > 0.1):
        return None
    covariance = np.linalg.inv(precision)
    center = frame.from_noise(covariance @ matrix[:ndim, ndim])
    return Affine(center, frame.factor @ np.linalg.cholesky(covariance), _FITTED_DOF)
