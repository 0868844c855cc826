"""A model of another library, whose priors can be replaced by name."""

from collections.abc import Callable, Collection, Mapping

from marglik.errors import InputError
from marglik.model.model import Model
from marglik.model.target import Target


class LibraryModel(Model):
    """`rebuild` returns the model with some priors replaced by the library's distributions.

    `scale` returns the replacements that multiply the priors' widths by a factor, with None for a
    prior that cannot be scaled.
    """

    def __init__(
        self,
        target: Target,
        rebuild: Callable[[Mapping[str, object]], Model],
        scale: Callable[[float], Mapping[str, object]],
    ) -> None:
        self.target, self._replace_priors, self._scale_priors = target, rebuild, scale

    def with_prior(self, prior: object) -> Model:
        """Return this model with the priors in the dict `prior` replaced, as `Model.with_prior`."""
        if not isinstance(prior, Mapping):
            raise InputError(
                f"prior is a {type(prior).__name__}. Pass a dict of the library's distributions "
                "by variable name."
            )
        return self._replace_priors(prior)

    def scale_prior(
        self, width: float, excluded: Collection[str] = ()
    ) -> tuple[dict[str, object] | None, list[str]]:
        """Return the priors scaled by `width` (None if none can be), and the unscaled names."""
        priors = self._scale_priors(width)
        scaled = {
            name: prior
            for name, prior in priors.items()
            if prior is not None and name not in excluded
        }
        return scaled or None, [name for name in priors if name not in scaled]

    def __repr__(self) -> str:
        return repr(Model.from_target(self.target))


def require_known_names(priors: Mapping[str, object], names: list[str]) -> None:
    if unknown := [name for name in priors if name not in names]:
        raise InputError(f"The model has no parameter {unknown[0]!r}. Use {', '.join(names)}.")
