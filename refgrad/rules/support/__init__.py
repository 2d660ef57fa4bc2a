"""Formulas and tuned kernels that the rules are built from."""
