"""Evidence under a prior that is conditioned on equality and inequality constraints."""
