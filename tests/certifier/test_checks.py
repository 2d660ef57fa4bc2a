"""Each optional check refutes a rule that the others certify."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from refgrad import assert_certified, certify
from tests.corpus.cases import normal, on_host, pointwise, rule, softmax_bwd, unary

X = normal(1, 8)


def only_refuted_with(fn, args, **options):
    assert_certified(fn, args)
    (finding, *_) = certify(fn, args, **options).findings
    return finding


def test_second_order():
    assert_certified(pointwise(jnp.sin, jnp.cos), (X,), order=2)
    frozen = pointwise(jnp.sin, lambda x: lax.stop_gradient(jnp.cos(x)))
    finding = only_refuted_with(frozen, (X,), order=2)
    assert (finding.check, finding.argnum) == ("second order", 0)


def test_vmap():
    cos = jax.custom_batching.custom_vmap(jnp.cos)
    cos.def_vmap(lambda size, batched, x: (-jnp.cos(x), True))
    assert only_refuted_with(pointwise(jnp.sin, cos), (X,), checks="vmap").check == "vmap"


def test_eager():
    fn = pointwise(jnp.sin, lambda x: jnp.cos(x) * (1 if isinstance(x, jax.core.Tracer) else 2))
    assert only_refuted_with(fn, (X,), checks="eager").check == "eager"


def test_repeatability():
    calls = itertools.count()
    drifting = on_host(lambda xp, x: xp.cos(x) + 1e-3 * next(calls))
    assert certify(pointwise(jnp.sin, drifting), (X,)).findings[0].check == "repeatability"


def test_cost():
    def by_jacobian(g, x):
        p = jax.nn.softmax(x)
        return (jnp.diag(p) - jnp.outer(p, p)) @ g

    x = normal(1, 256)
    assert (
        only_refuted_with(unary(jax.nn.softmax, by_jacobian), (x,), checks="cost").check == "cost"
    )
    lean = unary(jax.nn.softmax, lambda g, x: softmax_bwd(g, jax.nn.softmax(x)))
    assert set(assert_certified(lean, (x,), checks="cost").costs) == {"rule", "autodiff"}


def test_cost_of_a_needless_reduction():
    def backward(g, x):
        return jnp.mean(jnp.cos(x[:, None] + 0 * x) * g[:, None], 1)

    assert (
        only_refuted_with(unary(jnp.sin, backward), (normal(1, 256),), checks="cost").check
        == "cost"
    )


def test_a_missing_psum():
    def scale(total):
        return rule(lambda x, w: x * w, lambda g, x, w: (g * w, total(g * x)))

    def psum(x):
        return lax.psum(x, tuple(jax.typeof(x).mat.varying))

    assert_certified(scale(psum), (X, X + 1), checks="sharding")
    assert only_refuted_with(scale(lambda x: x), (X, X + 1), checks="sharding").check == "sharding"


def test_lowering():
    fn = pointwise(jnp.sin, lambda x: jnp.cos(x) + 0 * jax.scipy.linalg.schur(jnp.diag(x))[0][0])
    assert "does not lower for cuda" in only_refuted_with(fn, (X,), checks="lowering").cause


def test_lowering_does_not_need_a_rule_that_can_be_serialised():
    assert_certified(pointwise(jnp.sin, on_host(lambda xp, x: xp.cos(x))), (X,), checks="lowering")


def test_cost_counts_the_turns_of_a_while():
    def slowly(g, x):
        add = lambda state: (state[0] + 1 / 256, state[1] + g * jnp.cos(x + 0 * state[0]) / 256)
        return lax.while_loop(lambda state: state[0] < 1, add, (0.0, 0 * g))[1]

    assert (
        certify(unary(jnp.sin, slowly), (normal(1, 512),), checks="cost").findings[0].check
        == "cost"
    )
