"""Convert stored log densities to those of the posterior: their scale and their temperature."""

import numpy as np

from marglik.adapters.draws.sampler_output import SamplerOutput
from marglik.errors import InputError
from marglik.results.draws import Draws


@np.errstate(over="ignore", invalid="ignore")
def rescale_log_density(
    draws: Draws,
    output: SamplerOutput,
    temperature: float | None,
    log_density_scale: float | None,
) -> Draws:
    """Return `draws` at temperature 1. An argument that is `None` takes the recorded value."""
    for name, value in (("temperature", temperature), ("log_density_scale", log_density_scale)):
        if value is not None and not (
            isinstance(value, int | float | np.number) and 0 < value < np.inf
        ):
            raise InputError(f"{name} is {value!r}; pass a positive, finite number.")
    if temperature is not None and output.temperature not in (None, temperature):
        raise InputError(
            f"temperature={temperature:g} conflicts with the source, which records its own "
            "temperature. Omit temperature."
        )
    temperature = temperature or output.temperature or 1.0
    scale = log_density_scale or output.log_density_scale
    if temperature == scale == 1:
        return draws
    if draws.log_density is None:
        raise InputError(
            "temperature and log_density_scale need the stored log densities. "
            + (draws.why_no_density or "Name their column with log_density=.")
        )
    log_density, weights, notes = scale * draws.log_density, draws.weights, list(draws.notes)
    if scale != 1:
        notes.append(f"The stored log densities were multiplied by {scale:g}.")
    if temperature != 1:
        log_ratio = (temperature - 1) * log_density
        ratio = np.exp(log_ratio - log_ratio.max(initial=-np.inf))
        weights = ratio if weights is None else weights * ratio
        notes.append(f"The chain was reweighted from temperature {temperature:g} to the posterior.")
    return draws.replace(
        log_density=temperature * log_density, log_likelihood=None, weights=weights, notes=notes
    )
