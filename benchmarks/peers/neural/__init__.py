"""The guides of sccnf, sbi and BayesFlow after equal CPU times."""
