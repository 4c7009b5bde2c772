data {
  int N;
  vector[N] decade, oscillation, peak;
}
transformed data {
  matrix[N, 3] design = append_col(append_col(ones_vector(N), decade), oscillation);
  row_vector[3] totals = ones_row_vector(N) * design;
}
parameters {
  real<lower=0> typical, spread;
  real<multiplier=0.05> trend;
  real<multiplier=0.15> climate;
}
model {
  vector[3] minus_effects = -[log(typical), trend, climate]';
  typical ~ lognormal(log(200), 0.8);
  spread ~ lognormal(log(0.3), 0.3);
  trend ~ normal(0, 0.05);
  climate ~ normal(0, 0.15);
  // Each peak relative to its mode, and the Jacobian of that.
  target += gumbel_lupdf(peak .* exp(design * minus_effects) | 1, spread) + totals * minus_effects;
}
