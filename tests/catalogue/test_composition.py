"""Every op works inside JAX's transformations, in both modes."""

import jax
import jax.numpy as jnp
import numpy as np

import refgrad
from refgrad.certifier.tracing import jaxprs
from refgrad.core.calls import OnArrays
from refgrad.core.dtypes import is_inexact
from refgrad.core.partition import partition
from tests.catalogue import every_rule, typical

QUICK = {"xla_backend_optimization_level": 0}


def along_a_line(rule, function, case, dtype):
    """A nonlinear real function of one number, which moves all the op's operands."""
    call = OnArrays(function, *case.draw(dtype), rule.op)
    floats, rebuild = partition(call.args, is_inexact)

    def ripple(x):
        return np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape)

    def scalar(t):
        results = call(*rebuild([x * (1 + t * ripple(x)) for x in floats]))
        results = [y.real + y.imag for y in jax.tree.leaves(results) if is_inexact(y)]
        return sum(
            jnp.sum(jnp.arctan(jnp.where(jnp.isfinite(y), y, 0)) * ripple(y)) for y in results
        )

    return scalar


@every_rule
def test_scan_checkpoint_forward_mode_and_hessian(rule):
    f = along_a_line(rule, rule.function, *typical(rule))
    forward_mode = along_a_line(rule, refgrad.with_jvp(rule.function), *typical(rule))

    def in_scan(t):
        return jax.lax.scan(lambda s, _: (s + jax.checkpoint(f)(t), None), 0 * t, length=2)[0] / 2

    def derivatives(t):
        first = jax.grad(f)(t), jax.grad(in_scan)(t), jax.jacfwd(forward_mode)(t)
        return first, (jax.grad(jax.grad(f))(t), jax.hessian(f)(t))

    for expected, *others in jax.jit(derivatives, compiler_options=QUICK)(np.float32(0)):
        assert np.isfinite(expected)
        np.testing.assert_allclose(others, expected, rtol=1e-3, atol=1e-4)


@every_rule
def test_every_case_transposes_and_stays_out_of_float64(rule):
    dtype = typical(rule)[1]
    for case in rule.op.cases_for(dtype):
        assert np.dtype("float64") not in jaxprs.produced_dtypes(pushed_forward(rule, case, dtype))


def pushed_forward(rule, case, dtype):
    call = OnArrays(refgrad.with_jvp(rule.function), *case.draw(dtype), rule.op)
    floats, rebuild = partition(call.args, is_inexact)
    return jax.make_jaxpr(lambda xs: jax.jvp(lambda xs: call(*rebuild(xs)), (xs,), (xs,)))(floats)
