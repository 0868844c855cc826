"""The command line that is running, which `cli/` sets and reports cite."""

from contextvars import ContextVar

COMMAND_LINE: ContextVar[str] = ContextVar("command_line", default="")
