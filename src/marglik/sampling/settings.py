"""The tuning constants of the default method, one record for each stage."""

from dataclasses import dataclass, field, replace

# At or above this `target_se` the stages use smaller samples. Below it they do not depend on
# `target_se`, so a checkpoint can be continued to any smaller error.
COARSE_TARGET_SE = 0.05


@dataclass(frozen=True, slots=True)
class ModeSearchSettings:
    """Multi-start optimization, screening and axis scans."""

    prior_draw_count: int = 1000  # doubled for d = 2 and quadrupled for d = 1
    initial_start_count: int = 16
    round_start_count: int = 30
    multimodal_start_count: int = 120  # the minimum total once a second mode is known
    radial_draw_count: int = 800  # on every scale around a new mode
    screening_factor: float = 1.0
    max_scan_size: int = 16_384
    max_scan_passes: int = 6
    max_mode_count: int = 64  # beyond this the particles represent the modes
    # A landscape is rugged if this fraction of the starts ends at negligible local maxima.
    rugged_fraction: float = 0.2


@dataclass(frozen=True, slots=True)
class SmcSettings:
    """Tempered sequential Monte Carlo."""

    particle_count: int = 256  # doubled on rugged landscapes and above 8 dimensions
    ess_fraction: float = 0.35  # of the particle count, retained from one level to the next
    max_level_count: int = 300
    step_factor: float = 1.0  # scales the number of MCMC steps per level


@dataclass(frozen=True, slots=True)
class AdaptationSettings:
    """Proposal adaptation."""

    nominal_se: float = 0.01  # the error for which adaptation is weighed against final draws
    batch_factor: float = 1.0
    chain_count: int = 256
    max_rounds: int = 30
    max_stalls: int = 7
    max_component_count: int = 250
    # While the weights' relative variance exceeds `high_variance`, each round multiplies its
    # sample sizes by a growing factor.
    high_variance: float = 6.0
    max_size_factor: int = 4
    max_uncovered_mass: float = 0.002
    max_unreached_mass: float = 0.003
    # Independent SMC runs test the proposal, until one has under `max_missed_mass` outside it.
    replicate_size: int = 256
    max_replicate_count: int = 5
    max_missed_mass: float = 0.01
    max_untested_rounds: int = 5  # a smooth posterior that is fitted sooner needs no such run
    # The fraction of the draws that come from heavy tails.
    training_tail_fraction: float = 0.35
    final_tail_fraction: float = 0.2


@dataclass(frozen=True, slots=True)
class FinalSampleSettings:
    """The importance sample that gives the estimate."""

    min_draw_count: int = 4096  # doubled for a Student t mixture with a high variance
    # Fewer effective draws than 1 / max_planned_se² cannot show the tail of the weights.
    max_planned_se: float = 0.02
    max_attempts: int = 6


@dataclass(frozen=True, slots=True)
class Settings:
    """The settings of every stage."""

    modes: ModeSearchSettings = field(default_factory=ModeSearchSettings)
    smc: SmcSettings = field(default_factory=SmcSettings)
    adaptation: AdaptationSettings = field(default_factory=AdaptationSettings)
    final: FinalSampleSettings = field(default_factory=FinalSampleSettings)


def choose_settings(target_se: float, search_effort: float) -> Settings:
    """Return the defaults, scaled by `search_effort` and reduced for a coarse `target_se`."""
    settings = Settings()
    if target_se >= COARSE_TARGET_SE:
        settings = Settings(
            ModeSearchSettings(
                prior_draw_count=256,
                initial_start_count=6,
                round_start_count=12,
                radial_draw_count=100,
                screening_factor=0.125,
            ),
            SmcSettings(),
            AdaptationSettings(
                nominal_se=0.025,
                batch_factor=0.5,
                max_uncovered_mass=0.01,
                max_unreached_mass=0.012,
                max_missed_mass=0.03,
                max_untested_rounds=10,
            ),
            FinalSampleSettings(min_draw_count=512, max_planned_se=0.06),
        )

    def scale(count: int) -> int:
        return max(round(count * search_effort), 2)

    modes = settings.modes
    return replace(
        settings,
        modes=replace(
            modes,
            prior_draw_count=scale(modes.prior_draw_count),
            round_start_count=scale(modes.round_start_count),
            multimodal_start_count=scale(modes.multimodal_start_count),
            radial_draw_count=scale(modes.radial_draw_count),
            screening_factor=modes.screening_factor * search_effort,
            max_scan_size=scale(modes.max_scan_size),
        ),
        smc=replace(settings.smc, particle_count=max(scale(settings.smc.particle_count), 128)),
        adaptation=replace(
            settings.adaptation, replicate_size=max(scale(settings.adaptation.replicate_size), 128)
        ),
    )
