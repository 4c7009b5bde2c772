data {
  int N;
  vector[N] x, y;
}
parameters {
  real<offset=100, multiplier=10> top;
  real<multiplier=20> bottom;
  real m;
  real<lower=0> h, sigma;
}
model {
  top ~ normal(100, 10);
  bottom ~ normal(0, 20);
  m ~ normal(-6, 1.5);
  h ~ lognormal(0, 0.4);
  sigma ~ lognormal(log(6), 0.5);
  y ~ student_t(4, bottom + (top - bottom) * inv_logit((log(10) * h) * (m - x)), sigma);
}
