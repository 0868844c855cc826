"""Array types, constants and conversions shared by every layer."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marglik.errors import InputError

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
type FloatOrArray = float | Array  # an operand or result of an elementwise function
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_CHUNK_SIZE = 2**13


def freeze_array(values: ArrayLike) -> Array:
    """Return a read-only float64 copy."""
    copy = np.array(values, dtype=np.float64)
    copy.flags.writeable = False
    return copy


def multiply_column_major[T: np.floating](tall: NDArray[T], small: NDArray[T]) -> NDArray[T]:
    """Return tall @ small in column-major order, where NumPy broadcasts over few columns faster."""
    return np.asarray((small.T @ tall.T).T)


def as_array(values: object) -> Array:
    """Return `values` as float64, without a copy where they already are."""
    return np.asarray(values, dtype=np.float64)


def evaluate_in_chunks(function: Callable[..., Array]) -> Callable[..., Array]:
    """Decorate an elementwise function of arrays, so that its temporaries fit in the CPU cache."""

    @functools.wraps(function)
    def evaluate(*arrays: Array) -> Array:
        if np.broadcast(*arrays).size <= _CHUNK_SIZE:
            return function(*arrays)
        with np.nditer(
            [*arrays, None], ["external_loop", "buffered"], buffersize=_CHUNK_SIZE
        ) as iterator:
            for *chunks, output in iterator:
                output[...] = function(*chunks)
            return iterator.operands[-1]

    return evaluate


def validate_real_array(values: Any, name: str, dtype_kinds: str = "biufO") -> Array:
    """Return user input as float64, with NaN for masked and null entries; a copy only if needed.

    Raises `InputError`, with a message that starts with `name`, if `values` is ragged or its
    NumPy dtype kind is not in `dtype_kinds`. The default excludes text, dates and complex numbers.
    """
    library = type(values).__module__.partition(".")[0]
    try:
        if library == "pandas" and values.ndim == 1 and values.dtype.kind not in "mMc":
            values = values.to_numpy(dtype=np.float64, na_value=np.nan)
        elif library == "pyarrow" and hasattr(getattr(values, "type", None), "value_type"):
            values = values.cast(values.type.value_type)  # NumPy reads a null as a dictionary level
        raw = np.asarray(values)
        if raw.dtype.kind not in dtype_kinds:
            raise TypeError(f"the dtype is {raw.dtype}")
        array = as_array(raw)
    except (TypeError, ValueError, OverflowError) as error:
        items = enumerate(values if isinstance(values, list | tuple) else ())
        reason = next((f"index {i} is {x!r:.80}" for i, x in items if isinstance(x, str)), error)
        raise InputError(
            f"{name} must be real numbers in a rectangular array: {reason}."
        ) from error
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, array)
    return array
