"""Command-line options for reading files of draws."""

from typing import Annotated

import typer

from marglik.errors import InputError

DrawsFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--draws", metavar="FILE ...", help="Posterior draws: files, a root or a run's directory."
    ),
]
Normalized = Annotated[
    bool, typer.Option("--normalized", help="The draws' stored densities hold every constant.")
]
Stored = Annotated[
    str | None,
    typer.Option(metavar="posterior|likelihood", help="Which density the draws' files store."),
]
Prior = Annotated[
    str | None,
    typer.Option("--prior", metavar="FILE.py[:NAME]", help="The sampler's prior."),
]
Columns = Annotated[
    str | None, typer.Option(metavar="A,B,...", help="The draws' parameter columns.")
]
LogDensity = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The draws' column of log densities.")
]
Weights = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="The draws' column of weights.")
]
Bounds = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=LOW:HIGH", help="A column's support; an empty end is open. Repeatable."
    ),
]
Discard = Annotated[
    float | None,
    typer.Option(metavar="X", help="Warm-up to drop: a fraction if below 1, else rows per chain."),
]
Temperature = Annotated[
    float | None,
    typer.Option(metavar="T", help="The chains' temperature, if their files do not record it."),
]
LogDensityScale = Annotated[
    float | None,
    typer.Option(metavar="X", help="Multiplies the stored log densities: 0.5 for -2 log L."),
]


def parse_bounds(texts: list[str]) -> dict[str, tuple[float | None, float | None]]:
    bounds = {}
    for text in texts:
        name, _, limits = text.rpartition("=")
        try:
            low, high = (float(end) if end.strip() else None for end in limits.split(":"))
        except ValueError:
            name = ""
        if not name.strip():
            raise InputError(f"--bounds {text} is not NAME=LOW:HIGH, as in p=0:1 or sigma=0:")
        if name.strip() in bounds:
            raise InputError(f"--bounds gives {name.strip()} twice. Pass it once.")
        bounds[name.strip()] = low, high
    return bounds
