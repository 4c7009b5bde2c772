data {
  int N;
  array[N] int choice;
  vector[N] outcome;
}
parameters {
  real<lower=0, upper=1> A;
  real<lower=0, upper=5> tau;
}
model {
  array[2] real Q = {0, 0};
  vector[N] advantage;
  for (t in 1:N) {
    advantage[t] = Q[2] - Q[1];
    Q[choice[t] + 1] += A * (outcome[t] - Q[choice[t] + 1]);
  }
  choice ~ bernoulli_logit(tau * advantage);
}
