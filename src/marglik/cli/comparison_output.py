"""Print a `Comparison`, and write its plot and report."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from marglik.comparison.result import Comparison
    from marglik.comparison.sensitivity import Sensitivity


def output_comparison(
    comparison: "Comparison",
    sensitivity: "Sensitivity | None",
    as_json: bool,
    plot: Path | None,
    report: Path | None,
) -> None:
    from marglik.reporting.blocks import render_blocks, render_text
    from marglik.reporting.strict_json import dump_strict_json
    from marglik.reporting.text.comparison import serialize_comparison
    from marglik.reporting.text.sensitivity import render_sensitivity, serialize_sensitivity

    if as_json:
        extra = {"sensitivity": serialize_sensitivity(sensitivity)} if sensitivity else {}
        print(dump_strict_json(serialize_comparison(comparison) | extra), flush=True)
    else:
        sensitivity_blocks = render_sensitivity(sensitivity) if sensitivity else []
        print(render_text([*render_blocks(comparison), *sensitivity_blocks]), flush=True)
    if report is not None:
        comparison.report(report, sensitivity)
    if plot is not None:
        (sensitivity or comparison).plot(plot)
