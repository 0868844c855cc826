"""Group columns into arrays, identify reserved columns and match columns to a model's layout."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marglik.adapters.draws.sampler_output import (
    UNCONSTRAINED_DENSITY_MESSAGE,
    SamplerOutput,
)
from marglik.errors import InputError
from marglik.methods.from_draws.chains import format_labels
from marglik.numerics.arrays import Array
from marglik.results.draws import Draws
from marglik.results.layout import Layout

Range = tuple[float | None, float | None]

_ELEMENT_PATTERN = re.compile(r"(.+?)(?:\[(\d{1,9}(?:, ?\d{1,9})*)\]|\.(\d{1,9}(?:\.\d{1,9})*))")
# Reserved column names, as `_normalize_name` returns them.
_LOG_POSTERIOR_NAMES = (
    *("logdensity", "logposterior", "logpost", "logprob", "lnprob", "logp", "lp"),
    *("lnposterior", "lnpost", "logprobability", "lnprobability"),
)
_LOG_LIKELIHOOD_NAMES = ("loglikelihood", "loglike", "loglik", "lnlike", "logl", "lnlikelihood")
_LOG_PRIOR_NAMES = ("logprior", "lnprior")
_WEIGHT_NAMES = ("weight", "weights")
_LOG_WEIGHT_NAMES = ("logweight", "logweights", "logwt", "lnweight", "lnweights")
_CHAIN_NAMES = ("chain", "walker")
_RESERVED_NAMES = frozenset(
    {
        *(_LOG_POSTERIOR_NAMES + _LOG_LIKELIHOOD_NAMES + _LOG_PRIOR_NAMES),
        *(_WEIGHT_NAMES + _LOG_WEIGHT_NAMES),
        *("draw", "iter", "iteration", "step", "index", "unnamed"),
        *("minuslogpost", "minuslogprior", "minusloglike", "loglbirth", "logvol", "nlive"),
    }
)
# Plausible parameter names, so reserved only where at least two occur, as in CosmoSIS tables.
_PAIRED_NAMES = frozenset({"prior", "like", "post", "likelihood", "posterior"})


@dataclass(frozen=True, slots=True)
class ColumnRoles:
    """User-specified column roles. A name in `parameters` overrides a reserved name."""

    parameters: tuple[str, ...] = ()
    log_density: str | None = None
    weights: str | None = None


def infer_layout(labels: Sequence[str]) -> tuple[Layout, list[int]]:
    """Group `a[0]`, `a[1]` or `a.1`, `a.2` into arrays. Also return the columns' new order."""
    if len(set(labels)) < len(labels):
        duplicate = next(label for i, label in enumerate(labels) if label in labels[:i])
        raise InputError(f"Two columns are named {duplicate!r}. Rename one.")
    groups: dict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
    for column, label in enumerate(labels):
        match = _ELEMENT_PATTERN.fullmatch(label)
        digits = re.findall(r"\d+", match[2] or match[3]) if match else []
        groups[match[1] if match else label][tuple(map(int, digits))] = column
    shapes, order = {}, []
    for name, elements in groups.items():
        indices = sorted(elements)
        shape = tuple(len(set(axis_indices)) for axis_indices in zip(*indices, strict=False))
        if len(set(map(len, indices))) == 1 and math.prod(shape) == len(indices):
            shapes[name] = shape
        else:
            shapes |= {labels[elements[index]]: () for index in indices}
        order += [elements[index] for index in indices]
    if len(order) < len(labels):  # one element under two spellings
        return Layout.from_shapes(dict.fromkeys(labels, ())), list(range(len(labels)))
    return Layout.from_shapes(shapes), order


def make_labeled_draws(
    labels: Sequence[str], values: Array, bounds: Sequence[Range] | None = None, **fields: Any
) -> Draws:
    """Build `Draws` from `values` (n, k), with one entry of `labels` and `bounds` per column."""
    layout, order = infer_layout(labels)
    bounds = None if bounds is None else [bounds[column] for column in order]
    return Draws(values[:, order], layout=layout, bounds=bounds, **fields)


def convert_named_columns(
    names: Sequence[str], read: Callable[[str], Array], roles: ColumnRoles, n_leading: int = 1
) -> SamplerOutput:
    """Assign a role to each of `names`, whose arrays have `n_leading` chain and draw axes."""
    parameter_names = {name.lower() for name in roles.parameters}
    other_names = [name for name in names if name.lower() not in parameter_names]

    def find_column(aliases: Sequence[str], explicit_name: str | None = None) -> str | None:
        if explicit_name is not None:
            return names[_find_name_index(explicit_name, names)]
        return next(
            (name for s in aliases for name in other_names if _normalize_name(name) == s), None
        )

    density = find_column(_LOG_POSTERIOR_NAMES + _LOG_LIKELIHOOD_NAMES, roles.log_density)
    weight, chain = (
        find_column(_WEIGHT_NAMES + _LOG_WEIGHT_NAMES, roles.weights),
        find_column(_CHAIN_NAMES),
    )
    normalized_names = {_normalize_name(name) for name in other_names}
    reserved = _RESERVED_NAMES | (
        _PAIRED_NAMES if len(_PAIRED_NAMES & normalized_names) > 1 else set()
    )
    unused = {
        name for name in other_names if _normalize_name(name) in reserved or name.endswith("__")
    }
    arrays = {
        name: read(name)
        for name in names
        if name not in {density, weight, chain, "", *unused}
        and (
            not parameter_names
            or name.lower() in parameter_names
            or _get_base_name(name) in parameter_names
        )
    }
    if not arrays:
        raise InputError(
            f"Found no {', '.join(roles.parameters) or 'parameters'} among {format_labels(names)}."
        )
    leading_shape = next(iter(arrays.values())).shape[:n_leading]
    if len(leading_shape) < n_leading or any(
        p.shape[:n_leading] != leading_shape for p in arrays.values()
    ):
        shapes = format_labels([f"{name} {array.shape}" for name, array in arrays.items()])
        raise InputError(f"Pass the same number of draws of each parameter; found {shapes}.")
    n = math.prod(leading_shape)
    layout = Layout.from_shapes({name: array.shape[n_leading:] for name, array in arrays.items()})
    fields: dict[str, Any] = {
        "chain_lengths": [leading_shape[-1]] * math.prod(leading_shape[:-1]),
        "notes": [],
    }
    if weight is not None:
        weights = read(weight).ravel()
        is_log = _normalize_name(weight) in _LOG_WEIGHT_NAMES
        fields["weights"] = np.exp(weights - weights.max(initial=-np.inf)) if is_log else weights
        fields["notes"] = [f"The column {weight} was read as {'log ' * is_log}weights."]
    if density == "lp__":
        fields["why_no_density"] = UNCONSTRAINED_DENSITY_MESSAGE.format(source="Stan")
    elif density is not None:
        fields["log_density"] = read(density).ravel()
    is_likelihood = density is not None and _normalize_name(density) in _LOG_LIKELIHOOD_NAMES
    if is_likelihood:
        fields["log_likelihood"] = fields["log_density"]
        if (log_prior := find_column(_LOG_PRIOR_NAMES)) is not None:
            if (terms := read(log_prior).ravel()).shape != fields["log_density"].shape:
                raise InputError(f"{log_prior} and {density} must have one value per draw.")
            fields["log_density"], is_likelihood = fields["log_density"] + terms, False
    draws = make_labeled_draws(layout.labels, layout.pack(arrays, n), **fields)
    if chain is not None and n_leading == 1:
        _, chain_indices, lengths = np.unique(read(chain), return_inverse=True, return_counts=True)
        if len(chain_indices) != n:
            raise InputError(f"{chain} has {len(chain_indices)} values, for {n} draws.")
        draws = draws.take(np.argsort(chain_indices, kind="stable"), lengths.tolist())
    return SamplerOutput(draws, "likelihood" if is_likelihood else "posterior")


def select_parameters(draws: Draws, names: Sequence[str]) -> Draws:
    """Select the parameters or array elements in `names`, in that order."""
    columns = [column for name in names for column in get_column_indices(draws.layout, name)]
    bounds = None if draws.bounds is None else [draws.bounds[column] for column in columns]
    labels = draws.layout.index_labels
    layout, order = infer_layout([labels[column] for column in columns])
    if draws.layout.coords:
        # Only a whole array keeps its dimensions. Single elements keep their coordinate labels.
        shapes = dict(zip(draws.layout.names, draws.layout.shapes, strict=True))
        if all(
            shapes.get(n) == shape for n, shape in zip(layout.names, layout.shapes, strict=True)
        ):
            layout = layout.assign_coordinates(draws.layout.dims, draws.layout.coords)
        else:
            labels = draws.names
            layout = Layout.from_shapes({labels[columns[index]]: () for index in order})
    return draws.replace(
        values=draws.values[:, np.array(columns, dtype=int)[order]],
        layout=layout,
        bounds=None if bounds is None else [bounds[column] for column in order],
    )


def match_layout(draws: Draws, layout: Layout) -> Draws:
    """Reorder the columns to match `layout`: by name, or by position if either is unnamed."""
    if draws.layout == layout:
        return draws.replace(layout=layout) if layout.dims else draws
    size, available = draws.layout.size, {*draws.layout.names, *draws.names}
    is_unnamed = draws.layout == Layout.from_size(size) or (
        layout == Layout.from_size(layout.size) and "x" not in available
    )
    if is_unnamed:
        if size != layout.size:
            raise InputError(
                f"The draws have {size} columns and the model has {layout.size}: "
                f"{format_labels(layout.labels)}. Pass those columns, in that order or by name."
            )
        return draws.replace(layout=layout, bounds=None)
    columns = []
    for name, shape in zip(layout.names, layout.shapes, strict=True):
        indices = get_column_indices(draws.layout, name) if math.prod(shape) else []
        actual_shape = dict(zip(draws.layout.names, draws.layout.shapes, strict=True)).get(
            name, shape
        )
        if len(indices) != math.prod(shape) or _squeeze_shape(actual_shape) != _squeeze_shape(
            shape
        ):
            raise InputError(
                f"{name} has shape {shape} in the model and {actual_shape} in the draws. Pass the "
                "draws of this model, with these data."
            )
        columns += indices
    return draws.replace(values=draws.values[:, columns], layout=layout, bounds=None)


def get_column_indices(layout: Layout, name: str) -> list[int]:
    """Return the column indices of the parameter or array element `name`."""
    if name not in layout.names:
        for labels in (layout.labels, layout.index_labels):
            if name in labels:
                return [labels.index(name)]
    index = _find_name_index(name, layout.names)
    sizes = [math.prod(shape) for shape in layout.shapes[: index + 1]]
    return list(range(sum(sizes[:-1]), sum(sizes)))


def _find_name_index(name: str, names: Sequence[str]) -> int:
    if name in names:
        return names.index(name)
    matches = [i for i, other in enumerate(names) if other.lower() == name.lower()]
    if len(matches) != 1:
        raise InputError(
            f"The draws have no {name}; they hold {format_labels(names)}. Check the name, and that "
            "the sampler kept every parameter of the model."
        )
    return matches[0]


def _squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _normalize_name(name: str) -> str:
    if name.startswith("Unnamed:"):  # pandas's name for a saved index
        return "unnamed"
    return re.sub(r"[\s_.-]", "", name.lower())


def _get_base_name(label: str) -> str:
    match = _ELEMENT_PATTERN.fullmatch(label)
    return (match[1] if match else label).lower()
