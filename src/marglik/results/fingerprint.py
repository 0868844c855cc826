"""A digest of observations, by which a comparison detects results from different data."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from marglik.numerics.arrays import Array
from marglik.results.records import DataRecord, RowOrder

_Uint32Array = NDArray[np.uint32]
# Fits in the CPU cache, and is below the size at which an allocation maps new pages.
_CHUNK_SIZE = 30_000
_MULTIPLIER = np.uint32(0x9E3779B1)
_MODULUS = 2**32


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """The sum of one hash for each observation, so order and chunking do not matter.

    Values count as equal when they round to the same seven digits (single precision), so
    neither the dtype nor another program's last bit changes the digest.
    """

    digest: int = 0
    count: float = 0.0

    @classmethod
    def from_values(
        cls, values: ArrayLike, weights: ArrayLike | None = None, *, upper: ArrayLike | None = None
    ) -> Fingerprint:
        """Digest `values`. Integer `weights` equal repeated rows.

        With `upper`, each observation is the interval from its value to that bound; one whose
        ends are equal counts as the plain value.
        """
        flat = np.ravel(values)
        bounds = None if upper is None else np.ravel(upper)
        repeats = None if weights is None else np.ravel(np.asarray(weights, dtype=np.float64))
        digest = 0
        for start in range(0, len(flat), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            hashes = _hash_values(flat[chunk])
            if bounds is not None:
                upper_hashes = _hash_values(bounds[chunk])
                hashes = np.where(
                    hashes == upper_hashes,
                    hashes,
                    _mix_bits(_mix_bits(upper_hashes + _MULTIPLIER) ^ hashes),
                )
            if repeats is not None:
                fraction, integer_part = np.modf(repeats[chunk])
                hashes *= (integer_part % _MODULUS).astype(np.uint32) + _hash_values(fraction)
            digest += int(hashes.sum(dtype=np.uint32))
        return cls(digest % _MODULUS, float(len(flat) if repeats is None else repeats.sum()))

    def __add__(self, other: Fingerprint) -> Fingerprint:
        return Fingerprint((self.digest + other.digest) % _MODULUS, self.count + other.count)

    def to_record(self, measure: str) -> DataRecord:
        """`measure` is "density", "mass" (a sequence of outcomes) or "counts"."""
        return DataRecord(f"{self.digest:08x}", measure, self.count)


def make_data_record(
    values: ArrayLike,
    measure: str,
    weights: ArrayLike | None = None,
    *,
    point_masses: ArrayLike | None = None,
    ordered: bool = False,
    response_name: str = "",
    predictors: Mapping[str, ArrayLike] | None = None,
) -> DataRecord:
    """Return the record of observations that are all in memory.

    Parameters
    ----------
    values : array (n,)
    measure : {"density", "mass", "counts"}
    weights : array (n,), optional
        The exponent of each observation's likelihood. Integer weights equal repeated rows.
    point_masses : bool array (n,), optional
        Under "density", the observations that contribute a probability instead, such as a
        hurdle's zeros or censored values. The measure becomes "mixed", or "mass" if all do.
    ordered : bool
        Whether the likelihood may depend on which row holds which value.
    response_name : str
    predictors : mapping of arrays (n,), optional
        With `ordered`, every column that the model conditions on, as numbers or labels. They
        identify the same table in another row order.
    """
    x = np.ravel(np.asarray(values, dtype=np.float64)) + 0.0  # -0.0 becomes 0.0
    w = None if weights is None else np.ravel(np.asarray(weights, dtype=np.float64))
    mass_digest = ""
    if point_masses is not None and measure == "density":
        has_mass = np.ravel(np.asarray(point_masses, dtype=bool))
        if has_mass.any():
            measure = "mass" if has_mass.all() else "mixed"
        if measure == "mixed":
            masses = Fingerprint.from_values(x[has_mass], None if w is None else w[has_mass])
            mass_digest = masses.to_record(measure).fingerprint
    record = Fingerprint.from_values(x, w).to_record(measure)
    with np.errstate(all="ignore"):
        weighted = x if w is None else x * w
        total, squares = weighted.sum(), weighted @ x
        deviations = x - total / record.n_observations
        variance = (deviations if w is None else deviations * w) @ deviations
        sd = float(np.sqrt(variance / record.n_observations))
        is_single_precision = bool((x.astype(np.float32) == x).all())
    hashes = _mix_double_words(x.view(np.uint64))
    return replace(
        record,
        total=float(total),
        squares=float(squares),
        sd=sd if 0 <= sd < np.inf else None,
        exact_digest=_sum_hashes(hashes) if w is None else "",
        is_single_precision=is_single_precision,
        point_masses=mass_digest,
        row_order=_record_row_order(x, hashes, response_name, predictors) if ordered else None,
    )


def _record_row_order(
    values: Array,
    hashes: NDArray[np.uint64],
    response_name: str,
    predictors: Mapping[str, ArrayLike] | None,
) -> RowOrder:
    pairs = None
    if predictors is not None:
        pairs = tuple(
            (name, _sum_hashes(_mix_double_words(hashes + _encode_predictor(column))))
            for name, column in predictors.items()
        )
    exact, rounded = (f"{zlib.crc32(words.data):08x}" for words in (hashes, _hash_values(values)))
    return RowOrder(exact, rounded, response_name, pairs)


def _encode_predictor(column: ArrayLike) -> NDArray[np.uint64]:
    """Return one word for each row, independent of the row order."""
    values = np.ravel(column)
    if values.dtype.kind in "biuf":
        return (values.astype(np.float64) + 0.0).view(np.uint64)
    return np.unique_inverse(values.astype(str)).inverse_indices.astype(np.uint64)


def _sum_hashes(hashes: NDArray[np.uint64]) -> str:
    return f"{int(hashes.sum(dtype=np.uint64)):016x}"


def _mix_double_words(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of SplitMix64 (Steele, Lea and Flood 2014), a bijection of 64-bit words."""
    mixed = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> shift
        mixed *= np.uint64(multiplier)
    mixed ^= mixed >> 31
    return mixed


def _hash_values(values: NDArray[np.generic]) -> _Uint32Array:
    try:
        with np.errstate(over="raise", under="raise"):
            single = values.astype(np.float32)
    except FloatingPointError:
        # Magnitudes beyond single precision would all have one hash; their logarithms differ.
        double = values.astype(np.float64)
        with np.errstate(all="ignore"):
            single = double.astype(np.float32)
        is_out_of_range = (np.isinf(single) | (single == 0)) & (single != double)
        single[is_out_of_range] = np.sign(double[is_out_of_range]) * np.log(
            np.abs(double[is_out_of_range])
        )
    single += np.float32(0)  # -0.0 becomes 0.0
    return _mix_bits(single.view(np.uint32))


def _mix_bits(words: _Uint32Array) -> _Uint32Array:
    """Hash `words` in place. Zero maps to zero, which integer weights rely on."""
    shifted = words >> 17
    words ^= shifted
    words *= _MULTIPLIER
    # A product of two parts is not linear, so that 1, 4 and 2, 3 have different sums.
    words *= np.right_shift(words, 13, out=shifted)
    return words
