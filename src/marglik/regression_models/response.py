"""The families of a regression, and the response that each accepts."""

from dataclasses import dataclass

import numpy as np

from marglik.conjugate.validation import BINARY, COUNT
from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices
from marglik.regression_models.formula_parser import Node
from marglik.regression_models.variables import encode_factor, evaluate_numeric
from marglik.tables.table import Table

LINKS = {
    "normal": ("identity",),
    "bernoulli": ("logit", "probit"),
    "poisson": ("log",),
    "negative_binomial": ("log",),
}
AUXILIARY_PARAMETERS = {"normal": "sigma", "negative_binomial": "dispersion"}
MAX_TRIALS = 1_000_000
_ALIASES = {
    "gaussian": ("normal", None),
    "binomial": ("bernoulli", None),
    "logistic": ("bernoulli", "logit"),
    "probit": ("bernoulli", "probit"),
}


def resolve_family_and_link(family: str, link: str | None) -> tuple[str, str]:
    family = str(family).lower().replace("-", "_").replace(" ", "_")
    family, implied = _ALIASES.get(family, (family, None))
    if family not in LINKS:
        raise InputError(f"The family is {family!r}; choose from {', '.join(LINKS)}.")
    allowed = (implied,) if implied else LINKS[family]
    if link is not None and str(link).lower() not in allowed:
        raise InputError(f"The link is {link!r}; this family takes {' or '.join(allowed)}.")
    return family, allowed[0] if link is None else link.lower()


@dataclass(frozen=True, slots=True)
class Response:
    values: Array
    rows: Indices  # the table's row for each value
    notes: tuple[str, ...] = ()  # on the coding


def read_response(node: Node, family: str, table: Table, rows: Indices) -> Response:
    if (node.kind, node.text) == ("call", "cbind"):
        return _expand_trials(node, family, table, rows)
    if family == "bernoulli" and node.kind == "column":
        return _encode_binary(node.text, table, rows)
    if family != "normal":
        return Response(_read_counts(node, table, rows, binary=family == "bernoulli"), rows)
    try:
        return Response(evaluate_numeric(node, table, rows), rows)
    except InputError as error:
        if node.kind == "column" and len(set(table.get_text(node.text)[rows])) == 2:
            raise InputError(f"{error} For two outcomes, use the family 'bernoulli'.") from None
        raise


def _read_counts(node: Node, table: Table, rows: Indices, binary: bool = False) -> Array:
    values = evaluate_numeric(node, table, rows)
    domain = BINARY if binary else COUNT
    if (invalid_rows := np.flatnonzero(~domain.predicate(values))).size:
        index = invalid_rows[0]
        raise InputError(
            f"{node} is {values[index]:g} at {table.describe_row(int(rows[index]))}, where this "
            f"family needs {domain.description}. Correct it, or choose another family."
        )
    return values


def _expand_trials(node: Node, family: str, table: Table, rows: Indices) -> Response:
    """Counts of successes and failures, expanded to one outcome for each trial."""
    if family != "bernoulli" or len(node.operands) != 2:
        raise InputError("Write cbind(successes, failures), and use the family 'bernoulli'.")
    counts = np.concatenate([_read_counts(part, table, rows) for part in node.operands])
    if not 2 <= counts.sum() <= MAX_TRIALS:
        raise InputError(
            f"{node} totals {counts.sum():,.0f} trials; the range is 2 to {MAX_TRIALS:,}."
        )
    repeats = counts.astype(np.intp)
    outcomes = np.repeat([1.0, 0.0], len(rows)).repeat(repeats)
    note = f"Each of the {len(outcomes):,} trials is one outcome; log Z is that of their sequence."
    return Response(outcomes, np.tile(rows, 2).repeat(repeats), (note,))


def _encode_binary(name: str, table: Table, rows: Indices) -> Response:
    if table.is_numeric(name) and np.isin(values := table.get_numbers(name)[rows], (0, 1)).all():
        return Response(values, rows)
    outcome = encode_factor(name, table, rows)
    if len(outcome.levels) != 2:
        level_list = ", ".join(map(repr, outcome.levels[:6])) + ", …" * (len(outcome.levels) > 6)
        raise InputError(
            f"The bernoulli family needs two outcomes, and {name!r} has {level_list}. Correct the "
            "others, or name a code for a missing value with --missing. For grouped "
            f"trials, write cbind({name}, trials - {name})."
        )
    failure, success = outcome.levels
    note = f"The model is for the probability that {name} is {success!r}, not {failure!r}."
    return Response(outcome.codes.astype(np.float64), rows, (note,))
