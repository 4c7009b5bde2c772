data {
  vector[20] k;
}
transformed data {
  // For each change point, the counts and the times before and after it.
  vector[20] before = cumulative_sum(k) - k, times = linspaced_vector(20, 0, 19);
  matrix[20, 4] statistics = append_col(append_col(before, sum(k) - before), append_col(-times, times - 20));
}
parameters {
  real<lower=0> a, b;
}
model {
  [a, b] ~ gamma(2, 0.5);
  target += log_sum_exp(statistics * [log(a), log(b), a, b]');
}
