"""Observations, and their reduction to sufficient statistics."""
