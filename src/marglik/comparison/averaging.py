"""Posterior draws averaged over models (Hoeting, Madigan, Raftery and Volinsky 1999)."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices
from marglik.numerics.weights import resample_systematic
from marglik.results.draws import Draws
from marglik.results.layout import Layout

type FixedValues = float | Mapping[str, Mapping[str, float]] | None

MAX_MODELS = 1024
# Models beyond MAX_MODELS are omitted if their total probability is at most this.
MAX_OMITTED_PROBABILITY = 1e-3
MAX_DRAWS = 10**7


def average_draws(
    probabilities: Mapping[str, float],
    get_draws: Callable[[str], Draws | None],
    fixed: FixedValues,
    n_draws: int,
    rng: np.random.Generator,
) -> Draws:
    """Return `n_draws` equal-weight draws from the mixture of the models' posteriors.

    `probabilities` is in descending order. See `Comparison.average_draws` for `fixed`.
    """
    if not (isinstance(n_draws, Integral) and 1 <= n_draws <= MAX_DRAWS):
        raise InputError(f"n_draws is {n_draws!r}; pass an integer from 1 to {MAX_DRAWS:,}.")
    by_model, default = _validate_fixed_values(fixed, probabilities)
    names, notes = _select_models(probabilities)
    weights = np.array([probabilities[name] for name in names])
    model_indices = resample_systematic(weights, n_draws, rng)
    layouts, samples = [], []
    for index, name in enumerate(names):
        draws, count = get_draws(name), np.count_nonzero(model_indices == index)
        if draws is None and name not in by_model:
            raise InputError(
                f"The result for {name!r} has no posterior draws. If that model has no free "
                f"parameters, pass their values as fixed={{{name!r}: {{PARAMETER: VALUE}}}}. "
                "Otherwise compute it with a method that returns draws."
            )
        layouts.append(Layout((), ()) if draws is None else draws.layout)
        samples.append(_resample_columns(draws, int(count), rng))
    parameters = _merge_layouts(layouts)
    _require_absent_parameters(by_model, dict(zip(names, layouts, strict=True)), parameters)
    columns: dict[str, Array] = {}
    for parameter, layout in parameters.items():
        fills = [by_model.get(name, {}).get(parameter, default) for name in names]
        parts = [
            _stack_columns(sample, layout, fill)
            for sample, fill in zip(samples, fills, strict=True)
        ]
        if all(part is not None for part in parts):
            columns[parameter] = _interleave_rows(parts, model_indices, layout.size)
    if not columns:
        raise InputError(
            "The models share no parameter. Pass fixed=0 if a model that lacks a parameter sets "
            "it to zero, or fixed={MODEL: {PARAMETER: VALUE}}."
        )
    if omitted := [parameter for parameter in parameters if parameter not in columns]:
        notes.append(f"Omitted, since not in every model or in fixed: {', '.join(omitted)}.")
    kept = [parameters[parameter] for parameter in columns]
    layout = Layout.from_shapes({part.names[0]: part.shapes[0] for part in kept})
    dims = {name: axes for part in kept for name, axes in part.dims.items()}
    coords = {dim: labels for part in kept for dim, labels in part.coords.items()}
    layout = layout.assign_coordinates(dims, coords)
    labels = tuple(label for part in kept for label in part.labels)
    if layout.labels != labels:  # two models use one dimension name for different coordinates
        layout = Layout(labels, ((),) * len(labels))
    return Draws(np.hstack(list(columns.values())), layout=layout, notes=notes)


def _validate_fixed_values(
    fixed: FixedValues, probabilities: Mapping[str, float]
) -> tuple[Mapping[str, Mapping[str, float]], float | None]:
    """Split `fixed` into values by model and parameter, and a value for all absent parameters."""

    def is_finite(value: object) -> bool:
        return isinstance(value, Real) and math.isfinite(value)

    if not isinstance(fixed, Mapping):
        if fixed is None or is_finite(fixed):
            return {}, fixed
    elif all(
        name in probabilities
        and isinstance(values, Mapping)
        and all(map(is_finite, values.values()))
        for name, values in fixed.items()
    ):
        return fixed, None
    raise InputError(
        f"fixed is {fixed!r:.80}; pass a finite number, or {{MODEL: {{PARAMETER: VALUE}}}} with "
        f"models among {', '.join(map(repr, list(probabilities)[:12]))}."
    )


def _require_absent_parameters(
    fixed: Mapping[str, Mapping[str, float]],
    layouts: Mapping[str, Layout],
    parameters: Mapping[str, Layout],
) -> None:
    for name, layout in layouts.items():
        for parameter in fixed.get(name, ()):
            if parameter not in parameters or {*parameters[parameter].labels} <= {*layout.labels}:
                raise InputError(
                    f"fixed sets {parameter!r} in {name!r}, but it may set only parameters that "
                    f"this model lacks and another has. The parameters are {', '.join(parameters)}."
                )


def _select_models(probabilities: Mapping[str, float]) -> tuple[list[str], list[str]]:
    """Return the names of the models to average, and a note if any are omitted."""
    names = list(probabilities)
    omitted = sum(probabilities[name] for name in names[MAX_MODELS:])
    if omitted > MAX_OMITTED_PROBABILITY:
        raise InputError(
            f"Averaging is limited to the {MAX_MODELS:,} most probable models, and the others "
            f"have a total probability of {omitted:.2g}. Compare fewer models."
        )
    note = f"Models of total probability {omitted:.2g} were omitted."
    return names[:MAX_MODELS], [note] * (len(names) > MAX_MODELS)


def _resample_columns(
    draws: Draws | None, count: int, rng: np.random.Generator
) -> tuple[int, dict[str, Array]]:
    """Return `count`, and that many equal-weight values for each column label."""
    if draws is None or not draws.names:
        return count, {}
    values = draws.layout.pack(draws.sample(count, rng), count) if count else draws.values[:0]
    return count, dict(zip(draws.names, values.T, strict=True))


def _merge_layouts(layouts: list[Layout]) -> dict[str, Layout]:
    """Return one layout for each parameter.

    An array whose shape or coordinates differ between models becomes one scalar for each label.
    """
    variants: dict[str, list[Layout]] = {}
    for layout in layouts:
        for name, shape in zip(layout.names, layout.shapes, strict=True):
            part = Layout((name,), (shape,)).assign_coordinates(layout.dims, layout.coords)
            variants.setdefault(name, []).append(part)
    merged = {}
    for name, parts in variants.items():
        if len({part.labels for part in parts}) == 1:
            merged[name] = parts[0]
        else:
            merged |= {label: Layout((label,), ((),)) for part in parts for label in part.labels}
    return merged


def _stack_columns(
    sample: tuple[int, dict[str, Array]], layout: Layout, fill: float | None
) -> Array | None:
    """Return one model's values of a parameter, (count, layout.size), or None if unknown."""
    count, columns = sample
    if all(label in columns for label in layout.labels):
        return np.array([columns[label] for label in layout.labels]).reshape(layout.size, count).T
    return None if fill is None else np.full((count, layout.size), float(fill))


def _interleave_rows(parts: list[Array | None], model_indices: Indices, size: int) -> Array:
    values = np.empty((len(model_indices), size))
    for index, part in enumerate(parts):
        values[model_indices == index] = part
    return values
