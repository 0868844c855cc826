"""Reduce `rng` to one integer seed, which a result can record."""

import secrets
from numbers import Integral

import numpy as np

from marglik.errors import InputError

SeedLike = int | np.random.Generator | np.random.SeedSequence | None


def make_seed(rng: SeedLike) -> int:
    """Return `rng` if it is an integer, else a seed drawn from it or from the system."""
    if isinstance(rng, Integral) and not isinstance(rng, bool) and rng >= 0:
        return int(rng)
    # Drawn seeds fit a double, so any JSON reader keeps them exact.
    if rng is None:
        return secrets.randbits(48)
    if isinstance(rng, np.random.Generator | np.random.SeedSequence):
        return int(np.random.default_rng(rng).integers(2**48))
    raise InputError(
        f"rng is {rng!r}; pass a non-negative integer, a Generator, a SeedSequence or None."
    )
