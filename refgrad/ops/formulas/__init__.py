"""Plain formulas that JAX lacks or gets wrong, for the specifications."""
