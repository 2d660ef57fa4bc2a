"""Makes the tables of coefficients in `refgrad.rules.kernels`. Each module prints its own.

Run one as `python -m scripts.chebyshev_series`. `tests/ops/test_series.py` checks the tables.
"""
