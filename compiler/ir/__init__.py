"""The density as loops over scalar formulas, with its distributions and its derivatives."""
