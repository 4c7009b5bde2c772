data {
  int N;
  vector[N] x;
  array[N] int n, k;
}
parameters {
  real alpha;
  real<lower=0> s;
  real<lower=0, upper=1> lapse;
}
model {
  alpha ~ normal(-1.3, 0.5);
  s ~ lognormal(log(0.2), 0.5);
  lapse ~ beta(1.5, 40);
  k ~ binomial(n, 0.5 + (0.5 * (1 - lapse)) * Phi((x - alpha) / s));
}
