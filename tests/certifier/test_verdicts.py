"""Points and functions at which a checker is easily misled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import refgrad
from tests.corpus.cases import rule

f32 = np.float32


def normal(seed, *shape, dtype=f32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def expect(certificate, verdict):
    assert certificate.verdict == verdict, f"wanted {verdict}, got {certificate}"


def test_at_the_edge_of_the_domain():
    """A rule for the incomplete gamma function divides by x, and is NaN at x = 0.

    Right: refuted at 0, where the one-sided slope is 1 for a = 1 and 0 for a = 2, and the rule
    that takes the limit certified.
    """
    a = f32([1, 2, 1.5])

    def build(limit):
        @jax.custom_vjp
        def lower(x):
            return lax.igamma(a, x)

        def backward(x, g):
            slope = jnp.exp(a * jnp.log(x) - x - lax.lgamma(a)) / x
            return (g * (jnp.where(x == 0, a == 1, slope) if limit else slope),)

        lower.defvjp(lambda x: (lower(x), x), backward)
        return lower

    faulty, fixed = (refgrad.certify(build(limit), (f32([0, 0, 0.7]),)) for limit in (0, 1))
    expect(faulty, "refuted")
    expect(fixed, "certified")


def test_a_bfloat16_carry():
    """A cotangent that is carried in bfloat16 stops decaying, and ends up 12% too large."""

    def build(carry):
        @jax.custom_vjp
        def recur(rate, x, start):
            def step(h, now):
                h = jnp.exp(-now[0].astype(f32)) * h + now[1].astype(f32)
                return h, h

            return lax.scan(step, start.astype(f32), (rate, x))[1].astype(x.dtype)

        def backward(saved, g):
            rate, x, start = (a.astype(f32) for a in saved)
            before = jnp.concatenate([start[None], recur(rate, x, start)[:-1]])

            def step(later, now):
                total = later + now[1].astype(carry)
                return jnp.exp(-now[0]).astype(carry) * total, total

            dstart, dx = lax.scan(step, jnp.zeros(start.shape, carry), (rate, g), reverse=True)
            return tuple(a.astype(g.dtype) for a in (-dx * jnp.exp(-rate) * before, dx, dstart))

        recur.defvjp(lambda *x: (recur(*x), x), backward)
        return recur

    def at(n):
        arrays = 1e-3 * jnp.exp(normal(0, n, 4) / 4), normal(1, n, 4), normal(2, 4)
        return tuple(a.astype(jnp.bfloat16) for a in arrays)

    args = at(256)
    faulty, fixed = (refgrad.Certifier(build(carry), args) for carry in (jnp.bfloat16, f32))
    assert all(fixed(args, seed=seed) for seed in range(5))
    missed = [seed for seed in range(5) if faulty(args, seed=seed).verdict != "refuted"]
    assert not missed, f"not refuted under seeds {missed}"


def test_two_percent_in_bfloat16():
    fn = rule(
        jnp.tanh,
        lambda g, x: ((1.02 * g.astype(f32) / jnp.cosh(x.astype(f32)) ** 2).astype(x.dtype),),
    )
    expect(refgrad.certify(fn, (normal(0, 40, 64, dtype=jnp.bfloat16),)), "refuted")


def test_a_branch_for_another_platform_excuses_nothing():
    def forward(x):
        coarse = lambda x: jnp.sin(x.astype(jnp.bfloat16)).astype(x.dtype)
        return lax.platform_dependent(x, cpu=jnp.sin, default=coarse)

    fn = rule(forward, lambda g, x: (1.01 * g * jnp.cos(x),))
    expect(refgrad.certify(fn, (normal(0, 6),)), "refuted")


def test_reduce_precision_is_a_rounding():
    expect(
        refgrad.certify(lambda x: jnp.sin(lax.reduce_precision(x, 8, 7)), (normal(0, 6),)),
        "certified",
    )


def test_a_sampler_draws_the_same_in_the_oracle():
    fn = lambda x: x * jax.random.poisson(jax.random.key(0), 20.0, x.shape)
    expect(refgrad.certify(fn, (normal(0, 512),)), "certified")


def test_an_integer_product_with_a_wider_result():
    fn = lambda x, i: x * lax.mul(i, i, out_dtype=jnp.int32)
    expect(refgrad.certify(fn, (normal(0, 3), np.int8([100, 50, 3]))), "certified")


def test_a_function_that_is_nan_has_no_gradient_to_refute():
    expect(refgrad.certify(jnp.linalg.cholesky, (-jnp.eye(3),)), "inconclusive")


def test_a_backward_pass_that_raises_at_run_time():
    def solver(g):
        if (np.asarray(g) < 0).any():
            raise RuntimeError("did not converge")
        return g

    fn = rule(
        lambda x: x, lambda g, x: (jax.pure_callback(solver, g, g, vmap_method="sequential"),)
    )
    expect(refgrad.certify(fn, (normal(0, 8),)), "refuted")


def test_conjugate_gradients_at_their_default_tolerance():
    a = normal(1, 32, 32)
    a = a @ a.T / 32 + jnp.eye(32)
    fn = lambda a, b: jax.scipy.sparse.linalg.cg(lambda v: (a + a.T) @ v, b)[0]
    certificate = refgrad.certify(fn, (a, normal(0, 32)))
    assert certificate.verdict != "refuted", certificate


def test_cost_counts_every_turn_of_a_loop():
    def by_rows(g, x):
        row = lambda i: jnp.sum(jnp.where(jnp.arange(len(x)) == i, g * jnp.cos(x + 0 * i), 0))
        return (lax.map(row, jnp.arange(len(x))),)

    expect(refgrad.certify(rule(jnp.sin, by_rows), (normal(0, 512),), checks=["cost"]), "refuted")
    looped = rule(lambda x, w: lax.map(lambda r: r @ w, x), lambda g, x, w: (g @ w.T, x.T @ g))
    expect(
        refgrad.certify(looped, (normal(0, 256, 64), normal(1, 64, 64)), checks=["cost"]),
        "certified",
    )


def test_a_saturated_value_does_not_overrule_autodiff():
    def backward(g, z):
        p = jax.nn.sigmoid(z)
        return (-g * jax.nn.sigmoid(-z) * p / (p + 1e-10),)

    fn = rule(lambda z: -jnp.log(jax.nn.sigmoid(z) + 1e-10), backward)
    certificate = refgrad.certify(fn, (normal(9, 12) + 30,))
    assert certificate.verdict != "refuted", certificate


def test_rounding_at_a_stationary_point_is_no_kink():
    cofactors = lambda g, a: (g * jnp.cross(jnp.roll(a, -1, 0), jnp.roll(a, -2, 0)),)
    fn = rule(lambda a: jnp.sum(a[0] * jnp.cross(a[1], a[2])), cofactors)
    for entry in (0.615, 0.9, 1.3):
        certificate = refgrad.certify(fn, (np.full((3, 3), entry, f32),))
        assert certificate.verdict != "refuted", certificate


def test_underflow_under_small_rows_is_no_lost_gradient():
    x = 30 * normal(0, 8, 16, dtype=jnp.float16)
    expect(refgrad.certify(jax.nn.standardize, (x,)), "certified")


def test_half_precision_near_saturation_is_not_refuted():
    x = (2.75 + normal(0, 256) / 8).astype(jnp.bfloat16)
    assert refgrad.certify(jax.nn.sigmoid, (x,)).verdict != "refuted"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("scale", [1.0, 2.0**-140])
def test_one_percent_in_any_dtype_and_below_its_floor(dtype, scale):
    def sine(factor):
        half = f32(scale**0.5)
        forward = lambda x: (jnp.sin(x.astype(f32)) * half * half).astype(x.dtype)
        slope = lambda g, x: factor * g.astype(f32) * jnp.cos(x.astype(f32)) * half * half
        return rule(forward, lambda g, x: (slope(g, x).astype(x.dtype),))

    args = (normal(0, 16).astype(dtype),)
    assert refgrad.certify(sine(1.0), args).resolution <= 0.01
    assert "constant factor: 1.0" in refgrad.certify(sine(1.01), args).findings[0].cause


def test_an_exact_zero_beside_the_oracles_noise():
    x, w = normal(0, 1, 1), np.float32([0.37])
    for seed in range(4):
        fn = lambda x, w: refgrad.average(x, 0, w, returned=True)
        expect(refgrad.certify(fn, (x + seed, w), seed=seed), "certified")


def test_a_zero_row_beside_large_ones():
    def length(x):
        squares = jnp.sum(x * x, -1, keepdims=True)
        return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))

    def backward(g, x):
        n = length(x)
        unit, bend = x / jnp.where(n == 0, 1, n), (1 - n * n) / (1 + n * n)
        return (n / (1 + n * n) * (g + bend * unit * jnp.sum(g * unit, -1, keepdims=True)),)

    fn = rule(lambda x: x * (length(x) / (1 + length(x) ** 2)), backward)
    certificate = refgrad.certify(fn, (jnp.clip(normal(12, 4, 6).at[2].set(0) * 1e6, -1e6, 1e6),))
    assert certificate.verdict != "refuted", certificate
