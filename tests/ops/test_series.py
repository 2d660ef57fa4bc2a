"""Each table of coefficients is what its script makes."""

import pytest

from refgrad.rules.kernels import bessel, gamma, gated_activations, gaussian
from refgrad.rules.numerics import elementary
from scripts import activation_fits, chebyshev_series, constants


@pytest.mark.parametrize(
    ("script", "modules"),
    [
        (activation_fits, [gated_activations]),
        (chebyshev_series, [bessel, gaussian]),
        (constants, [gamma, elementary]),
    ],
    ids=["activation_fits", "chebyshev_series", "constants"],
)
def test_tables_are_what_the_script_makes(script, modules):
    made = script.tables()
    shipped = {name: table for module in modules for name, table in vars(module).items()}
    assert {name: shipped[name] for name in made} == made
