"""Running a density, as torch operations or as native code."""
