"""The HTML reports of an evidence and of a comparison."""

from collections.abc import Mapping
from dataclasses import replace

from matplotlib.figure import Figure

from marglik.comparison.result import Comparison
from marglik.comparison.sensitivity import Sensitivity
from marglik.reporting.blocks import Block, TextTable
from marglik.reporting.citation import BAYES_FACTOR_REFERENCE, METHOD_REFERENCES
from marglik.reporting.html.page import write_page
from marglik.reporting.plots.comparison import plot_sensitivity
from marglik.reporting.plots.evidence import list_available_plots, plot_evidence
from marglik.reporting.text.comparison import (
    MAX_SHOWN_MODELS,
    render_comparison_details,
)
from marglik.reporting.text.evidence import build_checks_table, build_priors_table, render_evidence
from marglik.reporting.text.numbers import format_with_error
from marglik.reporting.text.sensitivity import render_sensitivity
from marglik.results.display import format_result, get_renderer
from marglik.results.evidence import Evidence
from marglik.storage.atomic import PathLike

_CAPTIONS = {
    "corner": "The posterior.",
    "weights": "The largest importance weights. They should stay below the dashed line.",
    "running": "The running estimate against the number of draws.",
}


def write_evidence_page(
    result: Evidence, path: PathLike, name: str = "", sensitivity: Sensitivity | None = None
) -> None:
    estimate = format_with_error(result.log_z, result.se)
    passed = f", and all {len(result.checks)} checks passed" * (len(result.checks) > 1)
    sentence = (
        f"The log evidence is {estimate}{passed}. It is meaningful only relative to that of "
        "another model of the same data."
        if result.reliable
        else f"The estimate of the log evidence, {estimate}, is not reliable. Do not use it."
    )
    blocks = render_evidence(result)
    if not result.provenance.data:  # otherwise render_evidence includes the priors
        blocks.append(build_priors_table({name: result}))
    figures = [
        (_CAPTIONS[kind], plot_evidence(result, kind)) for kind in list_available_plots(result)
    ]
    title = f"Evidence for {name}" if name else "Evidence"
    _write_report(path, title, sentence, blocks, figures, sensitivity, result.seed, [result])


def write_comparison_page(
    comparison: Comparison, path: PathLike, sensitivity: Sensitivity | None = None
) -> None:
    title, caption = get_renderer(type(comparison), "page_labels")(comparison)
    shown = {name: comparison.results[name] for name in comparison.ranking[:MAX_SHOWN_MODELS]}
    blocks = [*render_comparison_details(comparison), *_render_calculation_details(shown)]
    figures = [(caption, get_renderer(type(comparison), "figure")(comparison))]
    _write_report(
        path,
        title,
        format_result(comparison, "conclusion"),
        blocks,
        figures,
        sensitivity,
        comparison.seed,
        list(shown.values()),
    )


def get_comparison_labels(comparison: Comparison) -> tuple[str, str]:
    """Return the page's title and its plot's caption."""
    return "Model comparison", "Probabilities before and after the data."


def _render_calculation_details(results: Mapping[str, Evidence]) -> list[Block]:
    width = 3 + any(z.n_evaluations for z in results.values())
    rows = [
        [name, z.method, f"{z.se:.2g}", f"{z.n_evaluations:,}"][:width]
        for name, z in results.items()
    ]
    header = ["model", "method", "error of log Z", "evaluations"][:width]
    blocks: list[Block] = [TextTable(header, rows, "Calculation", "<<")]
    for name, result in results.items():
        if result.checks:
            blocks.append(replace(build_checks_table(result.checks), title=f"Checks of “{name}”"))
    return blocks


def _write_report(
    path: PathLike,
    title: str,
    sentence: str,
    blocks: list[Block],
    figures: list[tuple[str, Figure]],
    sensitivity: Sensitivity | None,
    seed: int | None,
    results: list[Evidence],
) -> None:
    if sensitivity is not None:
        blocks = [*blocks, *render_sensitivity(sensitivity)]
        figures = [*figures, ("The result under other priors.", plot_sensitivity(sensitivity))]
    references = [
        reference
        for result in results
        for reference in (*result.provenance.references, *METHOD_REFERENCES.get(result.method, ()))
    ]
    references += [BAYES_FACTOR_REFERENCE] * (len(results) > 1)
    sources = [result.provenance.data_source for result in results]
    write_page(
        path, title, sentence, blocks, figures, seed, data_sources=sources, references=references
    )
