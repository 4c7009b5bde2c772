"""The report of `sccnf check`: how far a trained guide can be trusted."""
