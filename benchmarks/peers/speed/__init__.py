"""CPU seconds from CSV to CSV, for sccnf and for the NUTS of NumPyro and of CmdStan."""
