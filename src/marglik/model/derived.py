"""The values that a log-likelihood returns after log L, as emcee's blobs and Cobaya's dict."""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, validate_real_array
from marglik.results.layout import Layout

# Larger arrays are not kept, which bounds the memory of the draws.
MAX_DERIVED_SIZE = 2000


def read_derived_values(result: object, batch_shape: tuple[int, ...]) -> dict[str, Array]:
    """Return the real arrays in `result[1:]` whose shapes start with `batch_shape`, by name."""
    extras = result[1:] if isinstance(result, tuple) else ()
    named: dict[str, object] = {}
    for index, extra in enumerate(extras):
        if isinstance(extra, Mapping):
            named |= {str(name): value for name, value in extra.items()}
        else:
            named["derived" if len(extras) == 1 else f"derived_{index}"] = extra
    arrays = {}
    for name, value in named.items():
        with suppress(InputError):
            array = validate_real_array(value, name, dtype_kinds="biuf")
            leading, shape = array.shape[: len(batch_shape)], array.shape[len(batch_shape) :]
            if leading == batch_shape and math.prod(shape) <= MAX_DERIVED_SIZE:
                arrays[name] = array
    return arrays


def infer_derived_layout(result: object, batch_shape: tuple[int, ...]) -> Layout:
    arrays = read_derived_values(result, batch_shape)
    return Layout.from_shapes({name: a.shape[len(batch_shape) :] for name, a in arrays.items()})


def pack_derived_values(result: object, batch_shape: tuple[int, ...], layout: Layout) -> Array:
    """Return the columns of `layout`, with NaN for a value that is absent or has another shape."""
    arrays = read_derived_values(result, batch_shape)
    for name, shape in zip(layout.names, layout.shapes, strict=True):
        if name not in arrays or arrays[name].shape != batch_shape + shape:
            arrays[name] = np.full(batch_shape + shape, np.nan)
    return layout.pack(arrays, math.prod(batch_shape))
