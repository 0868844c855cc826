"""Models, priors, and the transforms to unconstrained coordinates."""
