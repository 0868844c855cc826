"""Array mathematics that knows nothing of models."""
