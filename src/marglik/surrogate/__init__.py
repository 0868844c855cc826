"""A regression model of an expensive log-likelihood, used as a proposal and a control variate."""
