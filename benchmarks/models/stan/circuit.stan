data {
  real x0, x1;
}
parameters {
  real z0, z1;
  real<offset=tanh(z0 + z1 - 2.8), multiplier=0.1> z2;
  real z3, z4;
  real<offset=tanh(z3 + z4), multiplier=0.1> z5;
}
model {
  z0 ~ double_exponential(5, 1);
  z1 ~ double_exponential(-2, 1);
  z4 ~ normal(7, 2);
  [z2, z3, z5, x0, x1] ~ normal([tanh(z0 + z1 - 2.8), z0 * z1, tanh(z3 + z4), z3, z5], 0.1);
}
