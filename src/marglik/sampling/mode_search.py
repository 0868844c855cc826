"""Extend the known modes by multi-start optimization, screening and axis scans."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from marglik.numerics.arrays import Array
from marglik.numerics.weights import resample_systematic
from marglik.results.records import Check
from marglik.runtime.evaluations import Evaluations
from marglik.sampling.adaptation_state import Adaptation
from marglik.sampling.axis_scan import AxisScan, interpolate_spacings, scan_multimodal_axes
from marglik.sampling.initial_search import evaluate_prior_sample
from marglik.sampling.local_modes import LocalMode
from marglik.sampling.multistart import run_multistart_round, select_start_points
from marglik.sampling.plateau_scan import scan_plateaus
from marglik.sampling.proposal_updates import add_modes
from marglik.sampling.screening import compute_screen_size, screen_start_points
from marglik.sampling.settings import ModeSearchSettings

_SCREEN_START_COUNT = 12
_SCAN_START_COUNT = 8
_MIN_OSCILLATING_SIZE = 500


@dataclass(frozen=True, slots=True)
class ModeSearch:
    """The modes found so far, the proposal that covers them, and the effort spent."""

    adaptation: Adaptation
    settings: ModeSearchSettings
    modes: tuple[LocalMode, ...]
    start_count: int
    last_discovery: int = 0  # `start_count` when new mass was last found
    negligible_count: int = 0  # starts that ended at negligible maxima
    has_multimodal_axes: bool = False
    is_finished: bool = False

    @property
    def is_rugged(self) -> bool:
        has_many_maxima = self.negligible_count > self.settings.rugged_fraction * self.start_count
        return has_many_maxima or len(self.modes) > self.settings.max_mode_count

    def count_modes(self) -> int:
        """Count the separate regions of the proposal or, before SMC, the regular modes."""
        state = self.adaptation
        masses = np.bincount(state.find_regions(), state.mixture.weights)
        if state.students:
            return int(np.count_nonzero(masses > 0.01))
        return max(
            int(np.count_nonzero(masses > 1e-3)), sum(mode.is_regular for mode in self.modes)
        )

    @property
    def is_multimodal(self) -> bool:
        return self.last_discovery > 0 or self.count_modes() > 1

    def make_check(self) -> Check:
        return Check(
            "optimizer starts since the last new mode",
            self.start_count - self.last_discovery,
            self.last_discovery,
            self.is_finished,
            "The search for modes had not finished, so some mass may be missing. Raise "
            "max_evaluations, narrow the priors, or give known modes with `start`.",
        )


def optimize_from(
    search: ModeSearch,
    starts: Evaluations,
    rng: np.random.Generator,
    max_widths: Array | float = np.inf,
) -> tuple[ModeSearch, bool]:
    """Maximize from `starts` and add the new modes. Also return whether they held new mass."""
    state = search.adaptation
    result = run_multistart_round(
        state.target,
        state.mixture,
        search.modes,
        state.buffer.sample,
        starts,
        rng,
        is_rugged=state.kernel.is_rugged,
        max_widths=max_widths,
    )
    radial_draw_count = 0 if state.kernel.is_rugged else search.settings.radial_draw_count
    state, is_discovery = add_modes(state, result.modes, radial_draw_count, rng)
    search = replace(
        search,
        adaptation=state,
        modes=(*search.modes, *result.modes),
        negligible_count=search.negligible_count + result.negligible_count,
    )
    return search, is_discovery


def _count_starts(search: ModeSearch, count: int, *, is_discovery: bool) -> ModeSearch:
    total = search.start_count + count
    if is_discovery:
        return replace(search, start_count=total, last_discovery=total)
    return replace(search, start_count=total)


def run_prior_rounds(
    search: ModeSearch, draws: Evaluations | None, rng: np.random.Generator
) -> ModeSearch:
    """Start from prior draws until twice as many starts have run as found the last mode.

    Before SMC, stop as soon as the landscape proves rugged.
    """
    settings, target = search.settings, search.adaptation.target
    has_particles, symmetric = bool(search.adaptation.students), replace(target, labeling=None)
    min_count = settings.round_start_count * (3 if has_particles or target.ndim > 40 else 5) // 5
    while True:
        count = max(min(search.start_count // 2, 400), min_count)
        if draws is None:
            size = max(settings.prior_draw_count, 20 * count)
            draws = symmetric.export_evaluations(evaluate_prior_sample(symmetric, size, 20, rng))
            draws = target.import_evaluations(draws)
        starts = select_start_points(target, draws, search.modes, count, rng)
        search, is_discovery = optimize_from(search, starts, rng)
        # Where nearly every draw has zero likelihood, those draws were the search.
        count = max(len(starts), 1) if len(draws) >= 20 else count
        search, draws = _count_starts(search, count, is_discovery=is_discovery), None
        mode_count = max(search.count_modes(), 2 * bool(search.last_discovery))
        required_count = (mode_count > 1) * settings.multimodal_start_count * max(mode_count / 8, 1)
        if search.start_count >= max(2 * search.last_discovery, required_count):
            return search
        if search.is_rugged and not has_particles:
            return search


def _run_screen(search: ModeSearch, size: int, rng: np.random.Generator) -> ModeSearch:
    target = search.adaptation.target
    size = min(size, target.evaluator.remaining_evaluations // 2 + 1)
    candidates, is_discovery = screen_start_points(target, search.modes, size, rng), True
    while is_discovery:
        starts = select_start_points(target, candidates, search.modes, _SCREEN_START_COUNT, rng)
        search, is_discovery = optimize_from(search, starts, rng)
        search = _count_starts(search, len(starts), is_discovery=is_discovery)
    return search


def _search_plateaus(search: ModeSearch, rng: np.random.Generator) -> ModeSearch:
    """Maximize from the features that dense scans find where the likelihood seems constant."""
    target, sample = search.adaptation.target, search.adaptation.buffer.sample
    if target.ndim == 1:
        return search
    best = sample.points[sample.log_density.argmax()]
    if not len(starts := scan_plateaus(target, best, search.settings.max_scan_size, rng)):
        return search
    starts = target.import_evaluations(starts)
    search, is_discovery = optimize_from(search, starts[np.isfinite(starts.log_density)], rng)
    return _count_starts(search, len(starts), is_discovery=is_discovery)


def run_multistart_search(
    search: ModeSearch, draws: Evaluations | None, rng: np.random.Generator
) -> ModeSearch:
    """Search from prior `draws` (or fresh ones) until no new mode appears, or the landscape
    proves rugged."""
    target, settings = search.adaptation.target, search.settings
    target.evaluator.report_stage("searching for other modes")
    search = run_prior_rounds(search, draws, rng)
    if search.is_rugged:
        return search
    search = _search_plateaus(search, rng)
    # Where one mode could hide from the starts, another can hide from one screen.
    previous = -1
    while target.ndim > 2 and search.last_discovery > previous:
        size = compute_screen_size(target.ndim, is_multimodal=search.is_multimodal)
        size = int(size * settings.screening_factor) + 1
        if previous >= 0 and target.evaluator.remaining_evaluations < size:
            break
        if size > 40_000:  # modes that are hit often would displace the other candidates
            search = _run_screen(search, size // 16, rng)
        previous = search.last_discovery
        search = _run_screen(search, size, rng)
    return replace(search, is_finished=True)


def _select_scan_starts(state: Adaptation, scans: Sequence[AxisScan]) -> Evaluations:
    """Return the best undercovered extrema: a few of each scan, and more of all scans."""
    symmetric, selected, remaining = replace(state.target, labeling=None), [], []

    def select_new(extrema: Evaluations) -> Evaluations:
        extrema = state.target.import_evaluations(symmetric.export_evaluations(extrema))
        extrema = extrema[np.isfinite(extrema.log_density)]
        # The base's own mode is usually the highest maximum.
        is_new = extrema.log_density < state.buffer.sample.log_density.max() - 1
        return extrema[is_new | (state.compute_log_ratios(extrema.points, extrema.log_density) > 2)]

    for scan in scans:
        extrema = select_new(scan.select_start_points(symmetric, _SCAN_START_COUNT))
        selected.append(extrema[:1] if len(scans) > 2 else extrema[:: max(len(extrema) - 1, 1)])
        remaining.append(extrema[1:-1])
        if len(scan.levels) > _MIN_OSCILLATING_SIZE:
            selected.append(select_new(scan.select_prominent_maxima(_SCAN_START_COUNT // 2)))
    others = Evaluations.concatenate(remaining)
    starts = Evaluations.concatenate(
        [*selected, others[np.argsort(-others.log_density)[:_SCAN_START_COUNT]]]
    )
    return starts[np.sort(np.unique(starts.points, axis=0, return_index=True)[1])]


def run_axis_scans(search: ModeSearch, rng: np.random.Generator) -> ModeSearch:
    """Maximize from the extrema of scans through posterior draws, until a pass finds no mass."""
    settings = search.settings
    search.adaptation.target.evaluator.report_stage("scanning the axes")
    search = _search_plateaus(search, rng)
    for _ in range(settings.max_scan_passes):
        state = search.adaptation
        target, sample, kernel = state.target, state.buffer.sample, state.kernel
        symmetric = replace(target, labeling=None)
        best = sample.points[sample.log_density.argmax()]
        scans = scan_multimodal_axes(symmetric, kernel.marginals, best, settings.max_scan_size, rng)
        if not scans:
            return replace(search, is_finished=True)
        # A second base has other phases, without which a signal can cancel in the first.
        other = sample.points[resample_systematic(sample.weights, 1, rng)[0]].copy()
        other[kernel.periodic_axes] = target.sample_prior(1, rng)[0, kernel.periodic_axes]
        if sum(len(scan.levels) for scan in scans) > _MIN_OSCILLATING_SIZE:
            scans += scan_multimodal_axes(
                symmetric, kernel.marginals, other, settings.max_scan_size, rng
            )
        starts = _select_scan_starts(state, scans)
        # A component that spans several maxima would step from a start to another maximum.
        spacings = interpolate_spacings(scans, starts.points)
        search, is_discovery = optimize_from(search, starts, rng, spacings)
        search = replace(search, has_multimodal_axes=True)
        # Light modes are left to the chains of the adaptation.
        if not is_discovery or search.adaptation.buffer.log_z < state.buffer.log_z + 0.1:
            return replace(search, is_finished=True)
    return replace(search, is_finished=False)
