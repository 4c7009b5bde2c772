data {
  int N;
  vector[N] place, ndvi;
}
transformed data {
  vector[N] day = 1 + 8 * place;
}
parameters {
  real<multiplier=0.08> winter;
  real<lower=0> amplitude;
  real<offset=125, multiplier=18> green_up;
  real<lower=0> season, pace, sigma;
}
model {
  vector[N] elapsed = (day - green_up) / pace;
  winter ~ normal(0.25, 0.08);
  amplitude ~ lognormal(log(0.4), 0.3);
  green_up ~ normal(125, 18);
  season ~ lognormal(log(160), 0.12);
  pace ~ lognormal(log(10), 0.35);
  sigma ~ lognormal(log(0.04), 0.35);
  ndvi ~ normal(winter + amplitude * (inv_logit(elapsed) - inv_logit(elapsed - season / pace)), sigma);
}
