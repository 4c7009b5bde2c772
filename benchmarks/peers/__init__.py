"""sccnf beside its peers on the same core, models and data: `speed` has NUTS, and `neural` sbi and BayesFlow."""
