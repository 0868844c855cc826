"""Likelihood evaluation: budgets, workers, checkpoints and progress."""
