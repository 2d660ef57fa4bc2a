import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from refgrad import testing
from refgrad.core import REALS, between, case, op, rule
from refgrad.sweeps.targets import Target


def job_of(function, **settings):
    return testing.cases(function, dtypes="float32", **{"args": ["16"]} | settings)[0].job


def with_rule(forward, backward=lambda x, g: g, **options):
    def saving(given):
        x = given.value if options else given
        return forward(x), x

    function = jax.custom_vjp(lambda x: forward(x))
    function.defvjp(saving, lambda x, g: (backward(x, g),), **options)
    return function


def table(switch):
    values = np.ones((4096, 16), np.float32)
    values[2048, 7] += switch
    return values


def tiled(x, scale=1, tile=lambda i: (i,)):
    def kernel(x, y):
        y[...] = scale * x[...]

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(2,),
        in_specs=[pl.BlockSpec((8,), tile)],
        out_specs=pl.BlockSpec((8,), lambda i: (i,)),
        interpret=True,
    )(x)


def in_backward(step):
    return with_rule(jnp.positive, lambda x, g: step(g))


SWITCHED = {
    "backward pass": lambda s: in_backward(lambda g: g * (1 + s)),
    "last bit of a number": lambda s: lambda x: x * (1 + s * 2**-23),
    "large constant": lambda s: in_backward(lambda g: (g * table(s)).mean(0)),
    "constant in a jit": lambda s: in_backward(jax.jit(lambda g: (g * table(s)).mean(0))),
    "constant in a loop": lambda s: lambda x: jax.lax.map(jax.jit(lambda y: y * table(s)), x),
    "constant in a rule": lambda s: with_rule(lambda x: x * table(s).mean(0)),
    "key": lambda s: lambda x, key=jax.random.key(s): x * jax.random.normal(key),  # noqa: B008
    "stopped gradient": lambda s: with_rule(jax.lax.stop_gradient if s else lambda x: x),
    "Pallas body": lambda s: in_backward(lambda g: tiled(g, scale=1 + s)),
    "Pallas index map": lambda s: in_backward(lambda g: tiled(g, tile=lambda i: (i * s,))),
    "matrix for LAPACK": lambda s: lambda x: jnp.linalg.solve(np.eye(16) * (1 + s), x),
}


@pytest.mark.parametrize("make", SWITCHED.values(), ids=SWITCHED)
def test_the_digest_follows_the_program_and_nothing_else(make):
    first, again, other = (job_of(make(switch)).program() for switch in (0, 0, 1))
    assert first.complete
    assert first == again != other


@pytest.mark.parametrize("role", ["reference", "surrogate"])
def test_the_digest_covers_what_the_function_is_compared_with(role):
    aids = (Target("aid", "", given=function) for function in (jnp.sin, jnp.cos))
    first, other = (replace(job_of(jnp.sin), **{role: aid}).program() for aid in aids)
    assert first.complete and first != other


def test_the_digest_covers_the_inputs_that_an_op_draws():
    def program(domain):
        plain = op(cases=[case(domain("n"))])(lambda x: x * x)
        return job_of(rule(plain)(lambda g, x: 2 * g * x), args=None).program()

    shifted = replace(REALS, draw=between(1, 2).draw, bounds=(1, 2))
    assert program(REALS).complete
    assert program(REALS) == program(REALS) != program(shifted)


def test_the_digest_covers_jaxs_settings():
    before = job_of(jnp.sin).program()
    with jax.numpy_rank_promotion("raise"):
        assert job_of(jnp.sin).program() != before


def own_primitive(x):
    primitive = Primitive("sin")  # a name that JAX has too
    primitive.def_abstract_eval(lambda x: x)
    ad.deflinear(primitive, lambda g: [g])
    mlir.register_lowering(primitive, lambda context, x: [x])
    return primitive.bind(x)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def callback(x):
    return jax.pure_callback(np.positive, like(x), x)


def foreign(x):
    return jax.ffi.ffi_call("lapack_of_my_own", like(x))(x)


HIDING = {
    "callback": with_rule(callback),
    "callback in the backward pass": in_backward(callback),
    "callback in a loop": in_backward(lambda g: jax.lax.map(callback, g)),
    "FFI": in_backward(foreign),
    "primitive": own_primitive,
    "concrete values": lambda x: x if x[0] > 0 else -x,
    "concrete backward pass": in_backward(np.asarray),
    "symbolic zeros": with_rule(jnp.positive, symbolic_zeros=True),
}


@pytest.mark.parametrize("function", HIDING.values(), ids=HIDING)
def test_a_program_that_does_not_show_all_that_runs_is_incomplete(function):
    assert not job_of(function).program().complete


@pytest.mark.parametrize(
    "settings", [{"order": 2}, *({"checks": c} for c in ("vmap", "eager", "sharding", "lowering"))]
)
def test_a_check_that_runs_other_paths_makes_it_incomplete(settings):
    assert not job_of(jnp.sin, **settings).program().complete


def test_a_module_with_no_file_is_still_the_users(monkeypatch):
    module = type(sys)("made_at_run_time")
    module.sine = jnp.sin
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert job_of("made_at_run_time:sine").files
