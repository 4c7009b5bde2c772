data {
  vector[8] x;
}
transformed data {
  vector[4] first = x[{1, 3, 5, 7}], second = x[{2, 4, 6, 8}];
}
parameters {
  vector<lower=-3, upper=3>[5] theta;
}
model {
  // The bivariate normal as a marginal and a conditional, which spares a Cholesky factorisation.
  real variance_1 = theta[3] ^ 4 + 1e-6, variance_2 = theta[4] ^ 4 + 1e-6;
  real covariance = tanh(theta[5]) * square(theta[3] * theta[4]), slope = covariance / variance_1;
  first ~ normal(theta[1], sqrt(variance_1));
  second ~ normal(theta[2] + slope * (first - theta[1]), sqrt(variance_2 - slope * covariance));
}
