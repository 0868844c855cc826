"""Bayes factors and model probabilities from several evidences."""

from marglik.comparison.result import Comparison

__all__ = ["Comparison"]
