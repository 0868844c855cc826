"""Readers of Cobaya and GetDist text chains and their sidecar files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from marglik.adapters.draws.columns import Range, make_labeled_draws
from marglik.adapters.draws.montepython import get_missing_temperature_reason
from marglik.adapters.draws.nested import require_final_live_points
from marglik.adapters.draws.sampler_output import SamplerOutput
from marglik.adapters.draws.sidecars import (
    find_sidecar_file,
    get_chain_roots,
    read_nested_summary,
    read_sampled_columns,
    select_sampled_columns,
)
from marglik.adapters.draws.text import read_numeric_text, read_sidecar_file, require_column_count
from marglik.errors import InputError
from marglik.methods.from_draws.chains import MIN_DRAWS, format_labels, is_likelihood_ordered
from marglik.methods.from_draws.nested_run import NestedRun
from marglik.numerics.arrays import Array
from marglik.results.draws import Draws

Ranges = Mapping[str, Range]
_COBAYA_COLUMNS = ("weight", "minuslogpost", "minuslogprior", "chi2")


def read_cobaya(path: Path) -> SamplerOutput:
    text = read_numeric_text(path)
    labels = text.comments[0].split()
    require_column_count(text.rows, len(labels), path)
    settings = find_sidecar_file(path, ".updated.yaml")
    ranges = None if settings is None else _read_sampled_ranges(settings)
    output = convert_cobaya_table(labels, text.rows, None if ranges is None else [*ranges], ranges)
    assert output.draws.log_likelihood is not None
    require_final_live_points(output.draws.log_likelihood, text.rows[:, 0], str(path))
    run = read_nested_summary(get_chain_roots(path)[1])
    # An MCMC run may have reused the root of a nested one.
    is_nested = run is not None and is_likelihood_ordered(output.draws)
    return replace(output, run=run, has_warmup=False) if is_nested else output


@np.errstate(all="ignore")
def convert_cobaya_table(
    labels: list[str], rows: Array, sampled: Sequence[str] | None, ranges: Ranges | None
) -> SamplerOutput:
    """Convert a Cobaya table. If `sampled` is `None`, no parameter column is treated as derived."""
    if missing := [name for name in (*_COBAYA_COLUMNS, *(sampled or ())) if name not in labels]:
        raise InputError(
            f"The Cobaya chain has no column {format_labels(missing)}. Pass it as written."
        )
    weights, minus_posterior, minus_prior, chi2 = (
        rows[:, labels.index(name)] for name in _COBAYA_COLUMNS
    )
    notes = []
    names = [name for name in labels[2 : labels.index("minuslogprior")] if "chi2__" not in name]
    if sampled is not None:
        names = [name for name in names if name in sampled]
    else:
        notes.append(
            "With no .updated.yaml beside the chain, every parameter column was read as a "
            "sampled parameter. If some are derived, list the others in `columns`."
        )
    log_density = -(minus_prior + chi2 / 2)
    # Eight digits are stored. A larger difference means that the chain was run at a temperature.
    log_ratio = log_density + minus_posterior
    if (np.abs(log_ratio) > 1e-6 * (np.abs(minus_prior) + np.abs(chi2))).any():
        weights = weights * np.exp(log_ratio - log_ratio.max())
        notes.append("The chain was run at a temperature, and was reweighted to the posterior.")
    external = [n for n in labels if n.startswith("minuslogprior__") and n != "minuslogprior__0"]
    draws = make_labeled_draws(
        names,
        rows[:, [labels.index(name) for name in names]],
        None if ranges is None else [ranges[name] for name in names],
        log_density=log_density,
        log_likelihood=-chi2 / 2,
        weights=weights,
        notes=notes,
    )
    reason = (
        f"Cobaya does not normalise external priors ({format_labels(external)})."
        if external
        else ""
    )
    return SamplerOutput(draws, unnormalized_reason=reason, has_warmup=True, temperature=1.0)


def _read_sampled_ranges(path: Path) -> Ranges:
    import yaml

    text = read_sidecar_file(path)
    try:
        # The base loader reads every value as text, and builds no objects from tags.
        settings = yaml.load(text, yaml.BaseLoader)
        return {
            name: _get_prior_range(entry["prior"])
            for name, entry in settings["params"].items()
            if isinstance(entry, dict) and entry.get("prior")
        }
    except (
        yaml.YAMLError,
        RecursionError,
        AttributeError,
        KeyError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(
            f"Cannot read the parameters in {path} ({error}). Restore the file that Cobaya wrote."
        ) from error


@np.errstate(all="ignore")
def _get_prior_range(prior: Mapping[str, str] | Sequence[str]) -> Range:
    from scipy import stats

    if not isinstance(prior, Mapping):
        return _parse_yaml_float(prior[0]), _parse_yaml_float(prior[1])
    name = prior.get("dist", "uniform")
    if not isinstance(family := getattr(stats, name), stats.rv_continuous):
        raise ValueError(f"{name} is not a continuous distribution")
    arguments = {key: _parse_yaml_float(text) for key, text in prior.items() if key != "dist"}
    if arguments.keys() & {"min", "max"}:
        low, high = arguments.pop("min", 0.0), arguments.pop("max", 1.0)
        if name in ("truncnorm", "uniform"):
            return low, high
        # For other distributions, Cobaya's min and max only set loc and scale.
        arguments |= {"loc": low, "scale": high - low}
    low, high = family.support(**arguments)
    return float(low), float(high)


def _parse_yaml_float(text: str) -> float:
    return float(text.lower().replace(".inf", "inf"))


def is_getdist_file(path: Path) -> bool:
    """Whether `path` has a .paramnames file, or a PolyChord or MultiNest summary."""
    return bool(find_sidecar_file(path, ".paramnames") or read_nested_summary(str(path)[:-4]))


def read_getdist(path: Path) -> SamplerOutput:
    """Read rows of weight, minus log density and parameters."""
    rows = read_numeric_text(path).rows
    if rows.shape[1] < 3:
        raise InputError(f"{path} has {rows.shape[1]} columns; a GetDist chain has at least 3.")
    names_path = find_sidecar_file(path, ".paramnames")
    root = str(names_path).removesuffix(".paramnames") if names_path else str(path)[:-4]
    indices, labels, bounds = read_sampled_columns(root, rows.shape[1] - 2, path)
    draws = make_labeled_draws(
        labels, rows[:, 2:][:, indices], bounds, log_density=-rows[:, 1], weights=rows[:, 0]
    )
    properties = _read_properties(path)
    run = read_nested_summary(str(path)[:-4])
    output = _describe_getdist_draws(draws, run, properties.get("sampler", "mcmc"), str(path))
    temperature = _parse_temperature(properties, path)
    return replace(
        output,
        has_warmup=output.has_warmup and not properties.get("burn_removed", "").startswith("t"),
        temperature=temperature,
        missing_temperature_reason="" if temperature else get_missing_temperature_reason(path),
    )


def convert_getdist_samples(samples: Any) -> SamplerOutput:
    """Convert a `getdist.MCSamples`."""
    parameters = samples.getParamNames().names
    ranges = {
        p.name: (samples.ranges.getLower(p.name), samples.ranges.getUpper(p.name))
        for p in parameters
    }
    names = [p.name + "*" * bool(p.isDerived) for p in parameters]
    indices, labels, bounds = select_sampled_columns(names, ranges)
    draws = make_labeled_draws(
        labels,
        samples.samples[:, indices],
        bounds,
        log_density=None if samples.loglikes is None else -samples.loglikes,
        weights=samples.weights,
        chain_lengths=None if samples.chain_offsets is None else np.diff(samples.chain_offsets),
    )
    properties = {key: str(value) for key, value in samples.properties.params.items()}
    temperature = _parse_temperature(properties, "the MCSamples")
    output = _describe_getdist_draws(draws, None, samples.sampler, "The MCSamples")
    return replace(
        output,
        # Samples made from arrays are used as given, like any other array.
        has_warmup=output.has_warmup and bool(samples.root) and "burn_removed" not in properties,
        temperature=temperature,
        missing_temperature_reason=""
        if temperature
        else get_missing_temperature_reason(samples.root),
    )


def _describe_getdist_draws(
    draws: Draws, run: NestedRun | None, sampler: str, source_name: str
) -> SamplerOutput:
    reason = (
        "A GetDist chain's second column is minus the log posterior from some writers and minus "
        "the log-likelihood from others, with or without constants."
    )
    # PolyChord and MultiNest write -2 log L. A wrapper may convert the column and keep their
    # summary, so the weights take precedence.
    scale = _infer_log_density_scale(draws)
    if scale and draws.log_density is not None and draws.weights is not None:
        require_final_live_points(scale * draws.log_density, draws.weights, source_name)
    return SamplerOutput(
        draws,
        stored="likelihood" if run and scale != 1 else None,
        unnormalized_reason=reason,
        has_warmup=sampler == "mcmc" and run is None,
        log_density_scale=scale or (0.5 if run else 1.0),
        run=run,
    )


@np.errstate(all="ignore")
def _infer_log_density_scale(draws: Draws) -> float | None:
    """Return 1 or 0.5 if a nested sampler's weights show that log L is that times `log_density`.

    Its log weight is log L plus a log volume that is locally linear in the row number, so the
    second differences of the log weights are those of log L.
    """
    # A Markov chain that was reweighted from temperature 2 also has the ratio 0.5.
    if draws.weights is None or draws.log_density is None or not is_likelihood_ordered(draws):
        return None
    ratios = np.diff(np.log(draws.weights), 2) / np.diff(draws.log_density, 2)
    for scale in (1.0, 0.5):
        if np.count_nonzero(np.abs(ratios / scale - 1) < 0.05) > max(len(draws) / 3, MIN_DRAWS):
            return scale
    return None


def _read_properties(path: Path) -> dict[str, str]:
    """Return the lower-case `key = value` pairs in the chain's root.properties.ini, if any."""
    if (source := find_sidecar_file(path, ".properties.ini")) is None:
        return {}
    pairs = (line.partition("=") for line in read_sidecar_file(source).lower().splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs if value.strip()}


def _parse_temperature(properties: Mapping[str, str], source: Path | str) -> float | None:
    if (text := properties.get("temperature")) is None:
        return None
    with suppress(ValueError):
        if 0 < (temperature := float(text)) < np.inf:
            return temperature
    raise InputError(
        f"The properties of {source} have temperature={text}. It must be a positive number."
    )
