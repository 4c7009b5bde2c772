"""sccnf beside sbi, BayesFlow and NumPyro: the same core, models and held-out data."""
