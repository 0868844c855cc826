"""The evidence methods that use the caller's posterior draws."""
