data {
  vector[24] depth;
  array[24] int counts;
}
transformed data {
  vector[24] log_depth = log(depth);
  matrix[24, 4] design;
  for (i in 1:24) {
    int treated = ((i - 1) %/% 6) % 2, mutant = i > 12;
    design[i] = [1, treated, mutant, treated * mutant];
  }
}
parameters {
  real baseline, treatment, genotype, interaction;
  real<lower=0> precision;
}
model {
  vector[4] effects = [baseline, treatment, genotype, interaction]';
  effects ~ normal([4, 0, 0, 0], [1.8, 0.8, 0.8, 0.4]);
  precision ~ lognormal(log(10), 0.8);
  counts ~ neg_binomial_2_log_glm(design, log_depth, effects, precision);
}
