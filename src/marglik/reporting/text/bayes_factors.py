"""Bayes factors and probabilities, as numbers and as sentences."""

import math
from typing import TYPE_CHECKING

from marglik.reporting.text.numbers import format_exponential, format_with_error

if TYPE_CHECKING:
    from marglik.comparison.result import LogBayesFactor

# Jeffreys's grades, as labelled by Lee and Wagenmakers (2013).
_EVIDENCE_GRADES = (
    (100, "extreme"),
    (30, "very strong"),
    (10, "strong"),
    (3, "moderate"),
    (1, "weak"),
)
_NEGLIGIBLE_SE = 2e-6  # an error within the last digit shown


def format_bayes_factor(factor: "LogBayesFactor") -> str:
    """Format the Bayes factor, with its relative error if that affects six digits."""
    if factor.se < _NEGLIGIBLE_SE:
        return format_exponential(factor.value, 6)
    digits = min(max(2 - math.floor(math.log10(factor.se)), 2), 6)
    if factor.se > 0.2:
        return f"{format_exponential(factor.value, digits)} ×/÷ {format_exponential(factor.se, 2)}"
    return f"{format_exponential(factor.value, digits)} ± {100 * factor.se:.2g}%"


def format_log_value(value: float, se: float) -> str:
    return f"{value:z.6f}" if se < _NEGLIGIBLE_SE else format_with_error(value, se)


def format_probability(value: float, se: float) -> str:
    if value > 0.9999:
        return "> 0.9999"
    return f"{value:.4g}" if se <= max(3e-4 * value, 1e-300) else format_with_error(value, se)


def describe_evidence_strength(factor: "LogBayesFactor", first: str, second: str) -> str:
    """Return a sentence that grades the evidence for `first` against `second`."""
    magnitude = abs(factor.value)
    if magnitude <= max(2 * factor.se, _NEGLIGIBLE_SE):
        return f"The data favour neither {first} nor {second}, to within the numerical error."
    better, worse = (first, second) if factor.value > 0 else (second, first)
    grade = next(name for minimum, name in _EVIDENCE_GRADES if magnitude >= math.log(minimum))
    digits = 3 if factor.se < 0.05 else 2
    return (
        f"The data are {format_exponential(magnitude, digits)} times as probable "
        f"under {better} as under {worse}: {grade} evidence for {better}."
    )
