"""Variances of evidence estimators, and normal approximations."""
