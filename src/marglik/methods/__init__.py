"""The evidence methods, each a function from a `Job` to an `Estimate`."""
