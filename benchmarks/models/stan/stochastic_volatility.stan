data {
  int N;
  vector[N] y;
}
transformed data {
  vector[N] squares = square(y);
}
parameters {
  real mu;
  real<lower=0, upper=1> phi;
  real<lower=0> sigma;
  vector[N] shock;
}
transformed parameters {
  vector[N] h = sigma * shock;
  h[1] /= sqrt(1 - square(phi));
  for (t in 2:N) h[t] += phi * h[t - 1];
  h += mu;
}
model {
  mu ~ normal(-1, 1);
  phi ~ beta(20, 1.5);
  sigma ~ lognormal(log(0.25), 0.4);
  shock ~ std_normal();
  target += -0.5 * (sum(h) + dot_product(squares, exp(-h)));
}
