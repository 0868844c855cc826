"""The Bayesian t test."""
