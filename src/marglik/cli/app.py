"""The `marglik` command: its subcommands, and the exit status of each error."""

import gc
import io
import os
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

import marglik
from marglik.cli.flags import StrictCommand, expand_option_groups
from marglik.cli.model_files import format_user_traceback
from marglik.errors import MarglikError, Stopped, UnreliableEstimate
from marglik.reporting.blocks import escape_control_characters
from marglik.reporting.command_line import COMMAND_LINE

COMMANDS = (
    "evidence",
    "compare",
    "anova",
    "hypotheses",
    "ttest",
    "correlation",
    "contingency",
    "proportion",
    "meta-analysis",
    "fit",
    "derive",
    "posterior",
    "variance",
)
EXIT_INTERNAL_ERROR, EXIT_BAD_INPUT, EXIT_UNRELIABLE, EXIT_STOPPED = 1, 2, 3, 4

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Rich alone would take longer to import than the rest of `--help`.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name in COMMANDS:
    _command = import_module(f"marglik.cli.{_name.replace('-', '_')}").run_command
    # By default Typer truncates the summary.
    _summary = (_command.__doc__ or "").split("\n")[0]
    app.command(_name, cls=StrictCommand, short_help=_summary)(expand_option_groups(_command))


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"marglik {marglik.__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Bayesian marginal likelihoods and Bayes factors with honest error bars."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status. Typer gives 130 for Ctrl-C."""
    if arguments is None:
        # Only as the main program: garbage collection slows SciPy's import and frees nothing.
        gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command_arguments = sys.argv[1:] if arguments is None else arguments
        with COMMAND_LINE.set(shlex.join(["marglik", *command_arguments])):
            app(arguments, prog_name="marglik")
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except Exception as error:
        if os.environ.get("MARGLIK_TRACEBACK"):
            raise
        status, message = _describe_error(error)
        print(escape_control_characters(format_user_traceback(error) + message), file=sys.stderr)
        return status
    return 0


def _describe_error(error: Exception) -> tuple[int, str]:
    if isinstance(error, UnreliableEstimate):
        return EXIT_UNRELIABLE, f"Unreliable: {error}"
    if isinstance(error, Stopped):
        return EXIT_STOPPED, str(error)
    if isinstance(error, MarglikError | OSError):
        return EXIT_BAD_INPUT, f"Error: {error}"
    if isinstance(error, MemoryError):
        return EXIT_BAD_INPUT, "Error: Out of memory. Use a smaller input, or allow more memory."
    return EXIT_INTERNAL_ERROR, (
        f"Unexpected {type(error).__name__}: {error}\nSet MARGLIK_TRACEBACK=1 for the traceback."
    )
