"""The renderers of the classes in `marglik.theory`."""

RENDERERS = {
    "EstimatorVariance": {"blocks": "text.variance:render_estimator_variance"},
    "NormalApproximation": {"blocks": "text.posterior:render_approximation"},
}
