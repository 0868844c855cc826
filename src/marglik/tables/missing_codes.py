"""Detect undeclared missing-value codes, such as -999, far outside a column's other values."""

import math
import re
from collections.abc import Callable, Collection

import numpy as np

from marglik.numerics.arrays import Array

# 99, 999, 9999.99, -999.25, -9, and the survey codes 997, 998, 777, 888.
_COMMON_CODE = re.compile(r"-?(?:99+(?:\.9+|\.25)?|99+[78]|777+|888+)|-(?:9|77|88|9[78]|9\.99+)")
# These are ordinary percentages too, so they need a wider gap.
_RARE_CODE = re.compile(r"77|88|9[78]")
SERIES_LIBRARIES = ("pandas", "polars", "pyarrow")  # their series are columns of data frames
_MIN_VALUE_COUNT = 5  # the range of fewer values underestimates the spread


def format_code(value: float) -> str:
    """Format `value` without the rounding error of single precision."""
    return f"{value:.0f}" if value.is_integer() else f"{value:.7g}"


class MissingCodeDetector:
    """Tracks one column over any number of blocks, in constant memory.

    Values in `kept_values` are data, and are never reported.
    """

    def __init__(self, kept_values: Collection[float] = ()) -> None:
        self._kept = {format_code(value) for value in kept_values}
        self._low, self._high, self._value_count = math.inf, -math.inf, 0
        self._locations: dict[float, str] = {}

    def add_values(self, values: Array, locate_row: Callable[[int], str]) -> None:
        """Remove codes from both ends of `values`, and record the range of the remainder."""
        remainder = values
        while len(remainder):
            low, high = float(np.fmin.reduce(remainder)), float(np.fmax.reduce(remainder))
            if math.isnan(low):
                return
            excluded = [end for end in (low, high) if math.isinf(end) or self._is_code(end)]
            if not excluded:
                self._low, self._high = min(self._low, low), max(self._high, high)
                needs_exact_count = self._value_count < _MIN_VALUE_COUNT and len(remainder) < 10_000
                self._value_count += (
                    int(np.isfinite(remainder).sum()) if needs_exact_count else len(values)
                )
                return
            for end in excluded:
                if math.isfinite(end) and end not in self._locations:
                    self._locations[end] = locate_row(int(np.argmax(values == end)))
                remainder = remainder[remainder != end]

    def describe_code(self, name: str, is_array: bool = False) -> str | None:
        """Return a message for the first outlying code in column `name`, if there is one."""
        value = next((value for value in self._locations if self._is_outlying(value)), None)
        if value is None:
            return None
        code, location = format_code(value), self._locations[value]
        finding = (
            f"has {code} at {location}, far outside its other values ({self._low:g} to "
            f"{self._high:g}), so it may be a missing-value code."
        )
        if is_array:
            return (
                f"{name} {finding} It was read as data. To drop it, pass table_options="
                f"ml.TableOptions(missing=[{code}]), which is --missing on the command line."
            )
        return (
            f"Column {name!r} {finding} Drop it with --missing '{name}={code}', or read it as "
            f"data with --keep-values '{name}={code}' (in Python, ml.TableOptions(missing=...) "
            "or ml.TableOptions(keep_values=...))."
        )

    def _is_code(self, value: float) -> bool:
        code = format_code(value)
        return code not in self._kept and bool(
            _COMMON_CODE.fullmatch(code) or _RARE_CODE.fullmatch(code)
        )

    def _is_outlying(self, value: float) -> bool:
        if not self._value_count:
            return False
        gap, spread = max(self._low - value, value - self._high), self._high - self._low
        if value == -9 and (self._low < 0 or self._value_count < _MIN_VALUE_COUNT):
            return False  # an ordinary value of a signed score
        if value < -9 and self._low >= 0 and (value < -100 or gap > spread / 100):
            return True
        factor = 0.5 if abs(value) > 100 else 4 if _RARE_CODE.fullmatch(format_code(value)) else 1
        if self._value_count < _MIN_VALUE_COUNT:
            factor *= 3
        return gap > max(factor * spread, abs(value) / 4)
