"""Test a proposal on an SMC population that it was not fitted to.

A proposal's own draws cannot reveal mass that it misses entirely, and chains that start from them
find only adjacent mass. An independent population loses other regions than the first one did.
"""

from dataclasses import replace

import numpy as np

from marglik.sampling.adaptation_state import Adaptation, Replicate
from marglik.sampling.settings import SmcSettings
from marglik.sampling.smc import run_smc

_MIN_UNCOVERED_RATIO = 100.0
# SMC underestimates log Z more often than it overestimates it.
_LOG_Z_MARGIN = 2.0
_MAX_MAP_NDIM = 12  # above this, SMC costs more than fitting a smooth posterior with maps


def needs_replicate(state: Adaptation) -> bool:
    """Whether the proposal may miss mass, and no independent population has shown otherwise."""
    model = state.target.evaluator.target
    if model.noisy or model.log_concave or state.is_at_numerical_limit:
        return False
    if state.missed_mass is not None:
        return state.has_missed_mass
    # A smooth posterior that was fitted at once has no distant mass for a population to find.
    is_slow = len(state.recent_variances) > state.settings.max_untested_rounds
    is_affordable = bool(state.students) or model.ndim <= _MAX_MAP_NDIM
    return state.kernel.is_rugged or (is_slow and is_affordable and not state.is_normal)


def run_replicate(state: Adaptation, rng: np.random.Generator) -> Adaptation:
    """Measure `missed_mass` with a new population, and keep it for training if it has any."""
    target, settings = state.target, state.settings
    level = run_smc(
        replace(target, labeling=None),
        SmcSettings(particle_count=settings.replicate_size),
        rng,
        None if target.labeling is None else target.labeling.symmetry,
        is_rugged=state.kernel.is_rugged,
    )
    particles = target.import_evaluations(level.target.export_evaluations(level.history), rng)
    replicate = Replicate(particles[np.isfinite(particles.log_density)], level.log_z)
    return measure_missed_mass(replace(state, replicate=replicate))


def measure_missed_mass(state: Adaptation) -> Adaptation:
    """Test the current proposal on `state.replicate`, which costs no evaluation.

    A population that an earlier, less efficient proposal passed faces a lower limit now.
    """
    if state.replicate is None:
        return state
    particles = state.replicate.particles
    # One draw with this ratio would move the final estimate by its whole standard error.
    limit = max(state.predicted_variance / state.settings.nominal_se, _MIN_UNCOVERED_RATIO)
    is_missed = state.compute_log_ratios(particles.points, particles.log_density) > np.log(limit)
    # A population that is trapped in a light mode does not represent the posterior.
    mass = np.exp(min(state.replicate.log_z + _LOG_Z_MARGIN - state.buffer.log_z, 0))
    state = replace(state, missed_mass=float(mass * is_missed.sum() / max(len(particles), 1)))
    if not state.has_missed_mass:
        return state
    return replace(
        state,
        target=state.target.extend_to(particles.points),
        populations=(*state.populations, particles),
        replicate=None,
        is_verified=False,
    )
