data {
  int N;
  vector[N] y;
}
parameters {
  real<lower=0> q;
  vector[N] shock;
}
transformed parameters {
  vector[N] x = q * shock;
  x[1] = shock[1];
  for (t in 2:N) x[t] += 0.9 * x[t - 1];
}
model {
  q ~ lognormal(log(0.3), 0.5);
  shock ~ std_normal();
  y ~ normal(x, 0.5);
}
