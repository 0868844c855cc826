"""Estimates of a family's parameters."""
