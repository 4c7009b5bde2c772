functions {
  // The logs of the susceptible and the infected shares, which need fewer steps than the counts.
  vector spread(real t, vector y, real beta, real gamma) {
    return [-beta * exp(y[2]), beta * exp(y[1]) - gamma]';
  }
}
data {
  array[10] int x;
}
transformed data {
  vector[2] start = log([1 - 1e-6, 1e-6]');
  array[9] real times = linspaced_array(9, 17, 153);
}
parameters {
  vector<lower=0>[2] theta;
}
model {
  array[9] vector[2] y = ode_rk45_tol(spread, start, 0, times, 1e-5, 1e-5, 2000, theta[1], theta[2]);
  theta ~ lognormal(log([0.4, 0.125]), [0.5, 0.2]);
  x[2:] ~ binomial(1000, exp(y[:, 2]));
}
