"""Atomic writes, archives and journals."""
