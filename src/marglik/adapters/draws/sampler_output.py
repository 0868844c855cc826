"""A sampler's output as it was stored, before anything is assumed about its densities."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from marglik.errors import InputError
from marglik.methods.from_draws.chains import estimate_warmup_fractions, is_likelihood_ordered
from marglik.methods.from_draws.nested_run import NestedRun
from marglik.results.draws import Draws

StoredDensityKind = Literal["posterior", "likelihood"]

MAX_BYTES = 8 * 2**30
MIN_WARMUP_FRACTION = 0.2

UNCONSTRAINED_DENSITY_MESSAGE = (
    "{source} stores its log density in the sampler's unconstrained coordinates, so it does not "
    "match the draws. Pass the model too, from from_pymc, from_bambi, from_numpyro or from_stan."
)


@dataclass(frozen=True, slots=True)
class SamplerOutput:
    """`draws.log_density` holds the stored values, which may lack constants or the prior."""

    draws: Draws
    stored: StoredDensityKind | None = "posterior"  # None if the format does not specify it
    # Why the stored values may lack constants; empty if the format guarantees them.
    unnormalized_reason: str = "The source cannot show that its log densities hold every constant."
    has_warmup: bool = False
    # The chain sampled the posterior to the power 1/temperature. None where it is not recorded.
    temperature: float | None = None
    log_density_scale: float = 1.0  # multiplies the stored values: 0.5 for -χ²
    # Why the stored values cannot be used until the caller passes `temperature`; or empty.
    missing_temperature_reason: str = ""
    run: NestedRun | None = None
    cube_draws: Draws | None = None  # see `AnnotatedDraws`
    is_unit_cube: bool = False  # whether `draws.values` are unit-cube points too

    @property
    def is_normalized(self) -> bool:
        return not self.unnormalized_reason


def require_size_within_limit(n_values: int, name: str) -> None:
    if 8 * n_values > MAX_BYTES:
        raise InputError(f"{name} holds more than 8 GiB of draws. Thin the chains.")


def concatenate_outputs(outputs: Sequence[SamplerOutput]) -> SamplerOutput:
    """Combine the chains of several files into one run."""
    first, all_draws = outputs[0], [output.draws for output in outputs]
    if len(outputs) == 1:
        return first
    if any(output.run or output.cube_draws for output in outputs):
        raise InputError(
            "The weights of several nested-sampling files cannot be combined. Pass one file, or "
            "the root of one run."
        )
    signatures = {
        (
            output.draws.layout,
            output.draws.bounds,
            output.draws.log_density is None,
            output.stored,
            output.has_warmup,
        )
        for output in outputs
    }
    if len({(output.temperature, output.log_density_scale) for output in outputs}) > 1:
        raise InputError(
            "The files differ in their format, temperature or scale of log densities. Pass the "
            "chains of one run."
        )
    if len(signatures) > 1:
        raise InputError(
            "The files differ in their format, columns or bounds. Pass the chains of one run."
        )
    densities = [d.log_density for d in all_draws if d.log_density is not None]
    log_likelihoods = [d.log_likelihood for d in all_draws if d.log_likelihood is not None]
    has_likelihood = len(log_likelihoods) == len(all_draws)
    weights = [np.ones(len(d)) if d.weights is None else d.weights for d in all_draws]
    draws = first.draws.replace(
        values=np.concatenate([d.values for d in all_draws]),
        log_density=np.concatenate(densities) if densities else None,
        log_likelihood=np.concatenate(log_likelihoods) if has_likelihood else None,
        weights=None if all(d.weights is None for d in all_draws) else np.concatenate(weights),
        chain_lengths=[length for d in all_draws for length in d.chain_lengths],
        notes=list(dict.fromkeys(note for d in all_draws for note in d.notes)),
    )
    return replace(
        first,
        draws=draws,
        unnormalized_reason=max(output.unnormalized_reason for output in outputs),
    )


def discard_warmup(output: SamplerOutput, discard: float | None) -> Draws:
    """Drop the start of each chain: a fraction if `discard` < 1, otherwise that many rows."""
    draws = output.draws
    if discard is None:
        has_warmup = output.has_warmup and not is_likelihood_ordered(draws)
        discard = _estimate_warmup_fraction(draws) if has_warmup else 0
    if not isinstance(discard, int | float | np.number) or not 0 <= discard < np.inf:
        raise InputError(f"discard is {discard!r}; pass a fraction below 1, or a number of rows.")
    if discard == 0 or not len(draws):
        return draws
    lengths = np.array(draws.chain_lengths)
    kept_lengths = lengths - (
        np.floor(discard * lengths).astype(int) if discard < 1 else int(discard)
    )
    if kept_lengths.min() <= 0:
        raise InputError(f"discard={discard} leaves nothing of a chain of {lengths.min()} rows.")
    rows = [np.arange(end - n, end) for end, n in zip(lengths.cumsum(), kept_lengths, strict=True)]
    amount = f"{discard:.0%}" if discard < 1 else f"{int(discard):,} rows"
    note = f"The first {amount} of each chain were dropped as warm-up."
    return draws.take(np.concatenate(rows), kept_lengths.tolist()).replace(
        notes=(*draws.notes, note)
    )


def _estimate_warmup_fraction(draws: Draws) -> float:
    if draws.log_density is None or min(draws.chain_lengths, default=0) == 0:
        return MIN_WARMUP_FRACTION
    chains = np.split(draws.log_density, np.cumsum(draws.chain_lengths)[:-1])
    return float(estimate_warmup_fractions(chains).max(initial=MIN_WARMUP_FRACTION))
