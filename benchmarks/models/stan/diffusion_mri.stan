data {
  vector[12] y;
}
transformed data {
  vector[12] minus_b = -[0, 10, 20, 40, 60, 80, 100, 150, 200, 400, 600, 800]';
}
parameters {
  real<lower=0> S0;
  real<lower=0, upper=1> f;
  real<lower=0> D, delta, sigma;
}
model {
  S0 ~ lognormal(0, 0.3);
  f ~ beta(2, 10);
  D ~ lognormal(log(0.001), 0.5);
  delta ~ lognormal(log(0.02), 0.8);
  sigma ~ lognormal(log(0.03), 0.5);
  y ~ normal((S0 * f) * exp(minus_b * (D + delta)) + (S0 * (1 - f)) * exp(minus_b * D), sigma);
}
