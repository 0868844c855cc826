"""Densities that can be fitted, sampled and evaluated."""
