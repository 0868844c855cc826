"""Convert the model objects of other libraries to a `Model`."""

import sys

from marglik.model.model import Model


def as_model(source: object) -> Model | None:
    """Return `source` as a `Model`, or None unless it is a marglik, PyMC or Bambi model."""
    if isinstance(source, Model):
        return source
    # An instance implies that its library is already imported.
    if (pymc := sys.modules.get("pymc")) and isinstance(source, pymc.Model):
        from marglik.adapters.pymc import from_pymc

        return from_pymc(source)
    if (bambi := sys.modules.get("bambi")) and isinstance(source, bambi.Model):
        from marglik.adapters.bambi import from_bambi

        return from_bambi(source)
    return None
