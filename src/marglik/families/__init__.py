"""Families of distributions and their sufficient statistics."""
