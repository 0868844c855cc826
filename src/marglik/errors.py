"""The exception classes of marglik."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from marglik.results.evidence import Evidence


class MarglikError(Exception):
    """The base class of marglik's exceptions.

    Examples
    --------
    >>> issubclass(ml.InputError, ml.MarglikError)
    True
    """


class InputError(MarglikError, ValueError):
    """The input cannot be used. The message names the cause and the remedy.

    Examples
    --------
    >>> issubclass(ml.InputError, ValueError)
    True
    """


class UnreliableEstimate(MarglikError):
    """The estimate of log Z failed a check.

    Parameters
    ----------
    message : str
        The failed checks and their remedies.
    estimate : Evidence
        The unreliable result, kept as the attribute `estimate`.

    Examples
    --------
    >>> ml.UnreliableEstimate("failed", ml.Evidence(-1.0, 0.5, reliable=False)).estimate.log_z
    -1.0
    """

    def __init__(self, message: str, estimate: "Evidence") -> None:
        super().__init__(message)
        self.estimate = estimate

    def __reduce__(self) -> "tuple[type[UnreliableEstimate], tuple[str, Evidence]]":
        # Makes the exception picklable, so that a worker process can raise it.
        return type(self), (str(self), self.estimate)


class Stopped(MarglikError):
    """The run was stopped before it ended. With a checkpoint, the same call resumes it.

    Examples
    --------
    >>> issubclass(ml.Stopped, ml.MarglikError)
    True
    """


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an `InputError` that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module} ({error}). Install it, or marglik with its extra [{extra}]."
        ) from error
