data {
  matrix[100, 10] x;
  array[100, 10] int y;
}
transformed data {
  matrix[1000, 1] predictor = to_matrix(to_vector(x'));
  array[1000] int outcome = to_array_1d(y), group;
  for (i in 1:1000) group[i] = 1 + (i - 1) %/% 10;
}
parameters {
  real mu;
  real<lower=0> tau;
  real slope;
  vector<offset=mu, multiplier=tau>[100] a;
}
model {
  mu ~ normal(0, 1.5);
  tau ~ std_normal();
  slope ~ std_normal();
  a ~ normal(mu, tau);
  outcome ~ bernoulli_logit_glm(predictor, a[group], [slope]');
}
