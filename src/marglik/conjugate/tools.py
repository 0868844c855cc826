"""The simulation and plot functions of `marglik.conjugate`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from marglik.conjugate import simulation
from marglik.conjugate.model import ConjugateModel, require_conjugate
from marglik.results.display import get_renderer
from marglik.storage.atomic import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def simulate(
    model: ConjugateModel,
    n_draws: int = 1000,
    repeats: int = 1000,
    rng: int | np.random.Generator | np.random.SeedSequence | None = None,
) -> simulation.Simulation:
    """Replicate the mean likelihood and harmonic mean estimators.

    Parameters
    ----------
    model : ConjugateModel
        A single model with a proper prior.
    n_draws : int
        The number of draws in each estimate.
    repeats : int
        The number of estimates.
    rng : int, Generator or SeedSequence, optional
        The seed.

    Returns
    -------
    Simulation
        Each estimator's `log_z`, shape (repeats,), with its observed and exact variance.

    Raises
    ------
    InputError
        If `model` is not conjugate, or `n_draws` or `repeats` is out of range.

    Examples
    --------
    >>> import marglik as ml
    >>> model = ml.conjugate.beta_bernoulli(successes=2, failures=1, a=3, b=2)
    >>> ml.conjugate.simulate(model, 10, 5, rng=0).mean_likelihood.log_z.shape
    (5,)
    """
    require_conjugate(model, "A simulation")
    model.require_proper()
    return simulation.simulate_estimators(
        model.kernel, n_draws, repeats, np.random.default_rng(rng)
    )


def plot_variance(
    a: float, b: float, m: ArrayLike | None = None, *, path: PathLike | None = None
) -> "Figure":
    """Plot both estimators' N·Var log Z against m, for m zeros and 2m ones.

    Parameters
    ----------
    a, b : float
        The hyperparameters of the beta prior.
    m : array_like, optional
        The axis includes the largest value, and the harmonic mean's convergence boundary.
    path : path-like, optional
        The file to write.

    Returns
    -------
    matplotlib.figure.Figure
        The plot.

    Raises
    ------
    InputError
        If `a` or `b` is not positive, or `m` is not a count.

    Examples
    --------
    >>> import marglik as ml
    >>> figure = ml.conjugate.plot_variance(24, 14)
    """
    return cast("Figure", get_renderer(ConjugateModel, "variance_plot")(a, b, m, path))


def plot_ratio(m: int, *, path: PathLike | None = None) -> "Figure":
    """Plot the harmonic mean's N·Var log Z over the mean likelihood's, for priors Beta(a, b).

    Parameters
    ----------
    m : int
        The data are m zeros and 2m ones.
    path : path-like, optional
        The file to write.

    Returns
    -------
    matplotlib.figure.Figure
        The plot.

    Raises
    ------
    InputError
        If `m` is not a positive integer.

    Examples
    --------
    >>> import marglik as ml
    >>> figure = ml.conjugate.plot_ratio(5)
    """
    return cast("Figure", get_renderer(ConjugateModel, "ratio_plot")(m, path))


def plot_posteriors(
    models: ConjugateModel | Sequence[ConjugateModel], *, path: PathLike | None = None
) -> "Figure":
    """Plot prior, likelihood, posterior and normal approximation, in one column for each model.

    Parameters
    ----------
    models : ConjugateModel or sequence of them
        Up to 8 models with the same parameters, such as successive updates.
    path : path-like, optional
        The file to write.

    Returns
    -------
    matplotlib.figure.Figure
        The plot.

    Raises
    ------
    InputError
        If a model is not conjugate, or the models' parameters differ.

    Examples
    --------
    >>> import marglik as ml
    >>> model = ml.conjugate.beta_bernoulli(successes=2, failures=1, a=3, b=2)
    >>> figure = ml.conjugate.plot_posteriors(model)
    """
    return cast("Figure", get_renderer(ConjugateModel, "posteriors_plot")(models, path))
