data {
  vector[65] y;
}
transformed data {
  // The log attenuation is linear in the tensor's nine elements.
  matrix[65, 9] design = rep_matrix(0, 65, 9);
  for (i in 1:64) {
    real height = (i - 0.5) / 64, angle = pi() * (3 - sqrt(5)) * (i - 1);
    vector[3] g = [sqrt(1 - height ^ 2) * cos(angle), sqrt(1 - height ^ 2) * sin(angle), height]';
    design[i + 1] = -to_row_vector(g * g');
  }
  real squares = dot_self(y);
}
parameters {
  real<lower=0> S0;
  vector[3] diagonal, off;
  real<lower=0> sigma;
}
model {
  matrix[3, 3] D = matrix_exp(
    [[diagonal[1], off[1], off[2]], [off[1], diagonal[2], off[3]], [off[2], off[3], diagonal[3]]]
  );
  vector[65] signal = S0 * exp(design * to_vector(D));
  real precision = inv_square(sigma);
  S0 ~ lognormal(0, 0.3);
  diagonal ~ normal(log(0.8), 0.5);
  off ~ normal(0, 0.25);
  sigma ~ lognormal(log(0.05), 0.4);
  target += 65 * log(precision) - 0.5 * precision * (squares + dot_self(signal));
  target += sum(log_modified_bessel_first_kind(0, precision * (y .* signal)));
}
