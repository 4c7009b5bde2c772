data {
  int N;
  real dose, weight;
  vector[N] time, y;
}
transformed data {
  // The measured values come first, and those below the limit last.
  array[N] int order = sort_indices_desc(y);
  int M = 0;
  for (i in 1:N) M += y[i] > 0.5;
  vector[N] minus_time = -time[order];
  vector[M] log_y = log(y[order[1:M]]);
  real usual_clearance = log(3 * (weight / 70) ^ 0.75), usual_volume = log(35 * weight / 70);
}
parameters {
  real<lower=0> ka, clearance, volume, sigma;
}
model {
  real ke = clearance / volume;
  vector[N] loc = log((dose * ka / (volume * (ka - ke))) * (exp(ke * minus_time) - exp(ka * minus_time)));
  ka ~ lognormal(log(1.2), 0.7);
  clearance ~ lognormal(usual_clearance, 0.4);
  volume ~ lognormal(usual_volume, 0.3);
  sigma ~ lognormal(log(0.15), 0.3);
  log_y ~ normal(head(loc, M), sigma);
  if (M < N) target += normal_lcdf(log(0.5) | tail(loc, N - M), sigma);
}
