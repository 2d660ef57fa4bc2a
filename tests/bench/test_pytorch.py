"""The benchmarks race against these functions, so they must compute what the ops do."""

import jax
import numpy as np
import pytest

from refgrad.rules import CATALOGUE

torch = pytest.importorskip("torch")

from refgrad.bench.pytorch import FUNCTIONS  # noqa: E402

CORE = [
    pytest.param(rule.op, case, id=f"{name}: {label}")
    for name, rule in CATALOGUE.items()
    for case in rule.op.cases
    for label in [label for label in case.benchmarks if label.startswith("core")][:1]
]


def tensors(tree):
    return jax.tree.map(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, tree)


def test_every_function_is_named_after_an_op():
    assert FUNCTIONS.keys() <= CATALOGUE.keys()


@pytest.mark.parametrize(("op", "case"), CORE)
def test_every_core_benchmark_has_a_peer_with_the_same_values(op, case):
    args, options = case.draw()
    got = jax.tree.leaves(FUNCTIONS[op.name](*tensors(args), **tensors(options)))
    expected = jax.tree.leaves(jax.jit(lambda: op(*args, **options))())
    for ours, theirs in zip(expected, got, strict=True):
        np.testing.assert_allclose(theirs, ours, rtol=1e-4, atol=1e-4)


def test_an_option_that_pytorch_lacks_is_not_ignored():
    with pytest.raises(NotImplementedError):
        FUNCTIONS["sum"](torch.ones(2), where=torch.tensor([True, False]))
