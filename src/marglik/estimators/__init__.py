"""Pure functions from log weights to log Z, its standard error and its diagnostics."""
