"""A nested sampler's own result, and draws that carry it."""

import math
from dataclasses import dataclass, fields

from marglik.results.draws import Draws


@dataclass(frozen=True, slots=True)
class NestedRun:
    """What a nested sampler reported.

    Attributes
    ----------
    sampler : str
    log_z, se : float
        The run's own log evidence and its standard error; NaN if unknown.
    has_volume_noise : bool
        Whether the weights use expected prior volumes, as in classical nested sampling.
    """

    sampler: str
    log_z: float = math.nan
    se: float = math.nan
    has_volume_noise: bool = True


class AnnotatedDraws(Draws):
    """`Draws` with records that apply only to all rows; `replace` and `take` drop them.

    Attributes
    ----------
    run : NestedRun or None
    cube_draws : Draws or None
        The draws in the prior's unit cube, where the log density is the log-likelihood.
    """

    __slots__ = ("cube_draws", "run")
    run: NestedRun | None
    cube_draws: Draws | None

    def __init__(self, draws: Draws, run: NestedRun | None, cube_draws: Draws | None) -> None:
        for field in fields(Draws):
            object.__setattr__(self, field.name, getattr(draws, field.name))
        object.__setattr__(self, "run", run)
        object.__setattr__(self, "cube_draws", cube_draws)

    def __reduce__(self) -> tuple[type[AnnotatedDraws], tuple[object, ...]]:
        return AnnotatedDraws, (self.replace(), self.run, self.cube_draws)


def get_annotations(draws: Draws) -> tuple[NestedRun | None, Draws | None]:
    """Return the `run` and `cube_draws` of `draws`, if it has them."""
    return (draws.run, draws.cube_draws) if isinstance(draws, AnnotatedDraws) else (None, None)


def annotate_draws(draws: Draws, run: NestedRun | None, cube_draws: Draws | None = None) -> Draws:
    """Return `draws` with these records, or unchanged if there are none."""
    return draws if run is None and cube_draws is None else AnnotatedDraws(draws, run, cube_draws)
