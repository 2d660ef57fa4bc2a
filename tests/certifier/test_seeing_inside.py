"""Kernels, refs and meshes are rewritten as plain arithmetic, and judged like any other code."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from refgrad import assert_certified, certify
from refgrad.certifier.tracing.opening import opened
from refgrad.core.walker import Walker
from tests.corpus.cases import BF16, F32, normal, on_host, pointwise, rule, unary

X = normal(1, 12, 8)
call = partial(pl.pallas_call, interpret=True)


def like(x, shape=None):
    return jax.ShapeDtypeStruct(shape or x.shape, x.dtype)


def ragged_tiles(x):
    def kernel(x, y):
        y[...] = jnp.sin(x[...]) * (1 + pl.program_id(0) + pl.num_programs(1))

    block = pl.BlockSpec((5, 3), lambda i, j: (i, j))
    return call(kernel, like(x), grid=(3, 3), in_specs=[block], out_specs=block)(x)


def accumulated_in_scratch(x):
    def kernel(x, y, total):
        @pl.when(pl.program_id(0) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...] ** 2
        y[...] = total[...]

    row, scratch = pl.BlockSpec((None, 8), lambda i: (i, 0)), [pltpu.VMEM((8,), x.dtype)]
    return call(kernel, like(x, (8,)), grid=(12,), in_specs=[row], scratch_shapes=scratch)(x)


def prefetched_rows(x):
    def kernel(_, x, y):
        y[...] = jnp.exp(x[...])

    spec = pltpu.PrefetchScalarGridSpec(
        1,
        grid=(3,),
        in_specs=[pl.BlockSpec((2, 8), lambda i, rows: (rows[i], 0))],
        out_specs=pl.BlockSpec((2, 8), lambda i, rows: (i, 0)),
    )
    return call(kernel, like(x, (6, 8)), grid_spec=spec)(np.int32([4, 0, 4]), x)


def aliased(x):
    def kernel(x, y):
        y[2:5, 1] = 3 * x[7:10, 0] ** 2

    return call(kernel, like(x), input_output_aliases={0: 0})(x)


def copied(x):
    def kernel(x, y):
        def scoped(buffer, semaphore):
            rows = x.at[pl.ds(4 * pl.program_id(0), 4)]
            pltpu.async_copy(rows, buffer, semaphore).wait()
            y[...] = jnp.tanh(pltpu.roll(buffer[...], 1, 1))

        pl.run_scoped(scoped, pltpu.VMEM((4, 8), x.dtype), pltpu.SemaphoreType.DMA)

    specs = [pl.BlockSpec(memory_space=pl.ANY)]
    block = pl.BlockSpec((4, 8), lambda i: (i, 0))
    options = {"in_specs": specs, "out_specs": block, "interpret": pltpu.InterpretParams()}
    return call(kernel, like(x), grid=(3,), **options)(x)


def masked(x):
    def kernel(x, y):
        kept = lax.broadcasted_iota(jnp.int32, x.shape, 1) < 5
        y[...] = x[...]
        pltpu.store(y, jnp.cos(x[...]), mask=kept)

    return call(kernel, like(x))(x)


def causal_loop(x):
    def kernel(x, y):
        add = lambda i, total: jnp.sin(total) + 0.3 * x[i]
        y[...] = lax.fori_loop(0, pl.program_id(0) + 1, add, jnp.zeros(8, x.dtype))

    return call(kernel, like(x), grid=(12,), out_specs=pl.BlockSpec((None, 8), lambda i: (i, 0)))(x)


def with_a_halo(x):
    def kernel(x, y):
        y[...] = x[:4] * x[2:]

    halo = pl.BlockSpec((pl.Element(6), pl.Element(8)), lambda i: (4 * i, 0))
    block = pl.BlockSpec((4, 8), lambda i: (i, 0))
    return call(kernel, like(x, (8, 8)), grid=(2,), in_specs=[halo], out_specs=block)(x)


def batched(x):
    return jax.vmap(ragged_tiles)(jnp.stack([x, 2 * x]))


def refs_in_a_loop(x):
    ref = jax.new_ref(x)

    def step(i, _):
        ref[i] = jnp.sin(ref[i - 1]) * ref[i]
        lax.cond(i % 2 == 0, lambda: jax.ref.addupdate(ref, (0,), x[i]), lambda: None)

    lax.fori_loop(1, 12, step, None)
    return jax.ref.freeze(ref)


def on_a_mesh(x):
    def body(block, row):
        passed = lax.ppermute(block, "i", [(0, 1), (1, 0)]) * (1 + lax.axis_index("j"))
        total = lax.psum(jnp.sin(block) * row, "i")
        return passed * lax.all_gather(block, "j").sum(0), total

    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("i", "j"))
    specs = (jax.P("i", "j"), jax.P("j")), (jax.P(("j", "i")), jax.P(None, "j"))
    return jax.shard_map(body, mesh=mesh, in_specs=specs[0], out_specs=specs[1])(x, x[0])


PROGRAMS = [
    ragged_tiles, accumulated_in_scratch, prefetched_rows, aliased, copied, masked, causal_loop,
    with_a_halo, batched, refs_in_a_loop, on_a_mesh,
]  # fmt: skip


def plain(program):
    jaxpr = opened(jax.make_jaxpr(program)(X), jax.devices()[0])
    assert jaxpr, jaxpr
    return lambda x: Walker().run(jaxpr, [x])


def one_percent_off(fn):
    leak = unary(lambda x: x, lambda g, x: (1.01 * g.astype(F32)).astype(g.dtype))
    return lambda x, *others: fn(leak(x), *others)


def assert_sharp(fn, args):
    certificate = assert_certified(fn, args)
    assert not certificate.hidden and "autodiff" in certificate.oracles
    (finding,) = certify(one_percent_off(fn), args).findings
    assert "constant factor: 1.01" in finding.cause


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_plain_program_computes_the_same(program):
    expected = jax.tree.leaves(jax.jit(program)(X))
    for ours, theirs in zip(jax.jit(plain(program))(X), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_a_counted_loop_in_a_kernel_is_reversed():
    def unrolled(x):
        step = lambda total, row: (jnp.sin(total) + 0.3 * row,) * 2
        return lax.scan(step, jnp.zeros(8), x)[1]

    assert_sharp(unary(causal_loop, lambda g, x: jax.vjp(unrolled, x)[1](g)[0]), (X,))


@pytest.mark.parametrize("program", [refs_in_a_loop, on_a_mesh])
def test_refs_and_meshes_are_judged_sharply(program):
    assert_sharp(program, (X,))


def test_splash_attention_in_bfloat16():
    mask = splash.MultiHeadMask([splash.CausalMask((256, 256))])
    kernel = splash.make_splash_mha_single_device(mask, interpret=True)
    args = tuple(normal(seed, 1, 256, 128, scale=0.3, dtype=BF16) for seed in range(3))
    assert_sharp(lambda q, k, v: kernel(q, k, v), args)


def test_flash_attention_in_bfloat16(monkeypatch):
    monkeypatch.setattr(flash.pl, "pallas_call", call)  # it has no option to be interpreted
    args = tuple(normal(seed, 1, 1, 256, 64, dtype=BF16) for seed in range(3))
    assert_sharp(partial(flash.flash_attention, causal=True, sm_scale=1 / 8), args)


def test_a_layer_norm_kernel_in_bfloat16():
    def standardised(x):
        centred = x[...].astype(F32) - x[...].astype(F32).mean(-1, keepdims=True)
        inverse = lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
        return centred * inverse, inverse

    def forward(x, w, y):
        y[...] = (standardised(x)[0] * w[...]).astype(y.dtype)

    def backward(g, x, w, dx, dw):
        y, inverse = standardised(x)
        h = g[...].astype(F32) * w[...]
        centred = h - h.mean(-1, keepdims=True) - y * (h * y).mean(-1, keepdims=True)
        dx[...] = (inverse * centred).astype(dx.dtype)
        dw[...] = jnp.where(pl.program_id(0), dw[...], 0) + (g[...] * y).sum(0)

    x, w = normal(1, 32, 96, dtype=BF16), normal(2, 96, dtype=BF16)
    rows, whole = pl.BlockSpec((8, 96), lambda i: (i, 0)), pl.BlockSpec((96,), lambda i: (0,))
    norm = call(forward, like(x), grid=(4,), in_specs=[rows, whole], out_specs=rows)
    specs = {"in_specs": [rows, rows, whole], "out_specs": [rows, whole]}
    pull = call(backward, [like(x), like(w.astype(F32))], grid=(4,), **specs)
    assert_sharp(rule(norm, lambda *args: tuple(d.astype(BF16) for d in pull(*args))), (x, w))


def test_the_certificate_says_what_was_hidden():
    forward, slope = on_host(lambda xp, x: xp.sin(x)), on_host(lambda xp, x: xp.cos(x))
    (hidden,) = assert_certified(pointwise(forward, jnp.cos), (X[0],)).hidden
    assert hidden == "the function from autodiff, as it uses pure_callback"
    certificate = assert_certified(pointwise(jnp.sin, slope), (X,))
    assert "the rule's formula, as it uses pure_callback" in str(certificate)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_hidden_rule_shows_a_common_factor(dtype):
    backward = on_host(lambda xp, g, x: g * xp.cos(x))
    fn = unary(jnp.sin, lambda g, x: backward(g, x).astype(dtype))
    args = (X.astype(jnp.dtype(dtype)),)
    assert_certified(fn, args)
    assert certify(one_percent_off(fn), args).verdict == "refuted"
