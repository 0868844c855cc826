"""Tables for other programs: LaTeX, Markdown and pandas."""
