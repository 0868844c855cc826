"""Readers of samplers' output, in memory or in files."""
