// Many small models in one program, to be compiled once. A size of zero leaves a part out.
data {
  int n_free, n_positive, n_flat, n_chance, n_shares, n_ordered, n_matrix;
  int corr_size;
  real eta;
  int N;
  vector[N] y;
  int successes, trials;
  array[3] int counts;
  int tilde, sequence, prior_only;
}
parameters {
  vector[n_free] mu;
  vector<lower=0>[n_positive] positive;
  vector<lower=0>[n_flat] flat;
  vector<lower=0, upper=1>[n_chance] theta;
  array[n_shares] simplex[3] shares;
  ordered[n_ordered] sorted;
  matrix[n_matrix, 3] grid;
  cholesky_factor_corr[corr_size] L;
}
transformed parameters {
  real location = sum(mu) + sum(positive);
}
model {
  positive ~ std_normal();
  sorted ~ std_normal();
  for (i in 1 : n_matrix) {
    grid[i] ~ normal([1, 2, 3] * i, 0.5);
  }
  for (k in 1 : n_shares) {
    shares[k] ~ dirichlet(rep_vector(1, 3));
  }
  if (corr_size > 0) {
    L ~ lkj_corr_cholesky(eta);
  }
  if (tilde) {
    mu ~ normal(0, 1);
    y ~ normal(location, 1);
  } else {
    target += normal_lpdf(mu | 0, 1) + normal_lpdf(y | location, 1);
  }
  if (!prior_only) {
    for (k in 1 : n_shares) {
      counts ~ multinomial(shares[k]);
    }
    for (k in 1 : n_chance) {
      successes ~ binomial(trials, theta[k]);
      target += -sequence * lchoose(trials, successes);
    }
  }
}
generated quantities {
  real noise = normal_rng(location, 1);
}
