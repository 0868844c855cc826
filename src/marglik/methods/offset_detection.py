"""Find the offsets of a non-centred model: the arrays z in effects such as `tau * z`.

Rescaling such an array equals a change of other parameters that is the same for every z. So the
log-likelihood's derivative along z is a fixed linear combination of its derivatives by those.
"""

import numpy as np

from marglik.model.target import Target
from marglik.numerics.arrays import Array, Indices
from marglik.runtime.evaluator import Evaluator

_MAX_SCALE_COLUMNS = 32
_EXTRA_ROW_COUNT = 8
_RELATIVE_STEP = 1e-3
_MAX_RELATIVE_RESIDUAL = 0.02


def find_offset_names(target: Target, rng: np.random.Generator) -> list[str]:
    """Return the names of the array parameters whose scale is redundant with smaller ones."""
    blocks = target.layout.unpack(np.arange(target.layout.size, dtype=float))
    columns = {name: block.ravel().astype(np.intp) for name, block in blocks.items()}
    names = sorted(columns, key=lambda name: len(columns[name]))
    candidates = [name for name in names[:0:-1] if len(columns[name]) > 1]
    if not candidates or not target.has_prior or not target.has_explicit_inverse or target.noisy:
        return []
    evaluator = Evaluator(target, max_repeats=0)
    points = target.sample_prior(_MAX_SCALE_COLUMNS + _EXTRA_ROW_COUNT, rng)
    draws = target.to_parameters(points)
    base = draws[evaluator(points).log_likelihood.argmax()]
    offsets: list[str] = []
    for name in candidates:
        others = np.concatenate([columns[n] for n in names if n not in (name, *offsets)])
        others = others[:_MAX_SCALE_COLUMNS]
        rows = np.tile(base, (len(others) + _EXTRA_ROW_COUNT, 1))
        # Large values alone would let a noise scale mimic the scale of regression coefficients.
        factors = np.geomspace(1, 1e-3, len(rows))[:, None]
        rows[:, columns[name]] = draws[: len(rows), columns[name]] * factors
        if _is_scale_redundant(evaluator, rows, [columns[name], *others[:, None]]):
            offsets.append(name)
    return offsets


@np.errstate(all="ignore")
def _is_scale_redundant(evaluator: Evaluator, rows: Array, groups: list[Indices]) -> bool:
    """Whether scaling the columns `groups[0]` of `rows` acts as scaling the other groups does."""
    target, values = evaluator.target, []
    for group in groups:
        steps = np.tile(rows, (2, 1, 1))
        steps[:, :, group] *= np.exp([[[_RELATIVE_STEP]], [[-_RELATIVE_STEP]]])
        points = target.from_parameters(np.concatenate(steps))
        is_remote = np.ones(len(points), dtype=bool)
        values.append(evaluator(points, remote=is_remote).log_likelihood.reshape(2, -1))
    upper, lower = np.transpose(values, (1, 2, 0))
    changes = upper - lower
    # The second term keeps rounding errors from dominating a row.
    changes /= np.abs(changes[:, :1]) + 1e-5 * np.abs(upper[:, :1])
    changes = changes[np.isfinite(changes[:, 0])]
    response, design = changes[:, 0], changes[:, 1:]
    design = design[:, np.isfinite(design).all(axis=0) & design.any(axis=0)]
    if not design.size or len(design) < design.shape[1] + _EXTRA_ROW_COUNT // 2:
        return False
    design /= np.abs(design).max(axis=0)
    residuals = response - design @ np.linalg.lstsq(design, response)[0]
    return bool(np.linalg.norm(residuals) < _MAX_RELATIVE_RESIDUAL * np.linalg.norm(response))
