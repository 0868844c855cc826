// Group effects without centring: the eight schools if `turtles` is 0, and else the turtles.
data {
  int turtles, N, J, K;
  array[N] int group;
  matrix[N, K] X;
  vector[N] y, se;
  int prior_only;
}
parameters {
  vector[K] beta;
  real<lower=0> spread;
  vector[J] z;
}
transformed parameters {
  vector[J] effect = (turtles ? sqrt(spread) : spread) * z;
}
model {
  z ~ std_normal();
  if (turtles) {
    beta ~ normal(0, sqrt(10));
    target += -2 * log1p(spread);
  } else {
    beta ~ normal(0, 5);
    spread ~ cauchy(0, 5);
  }
  if (!prior_only) {
    vector[N] predicted = X * beta + effect[group];
    if (turtles) {
      target += std_normal_lcdf((2 * y - 1) .* predicted);
    } else {
      y ~ normal(predicted, se);
    }
  }
}
