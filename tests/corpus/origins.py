"""Whole functions with one fault each (model-labelled). A builder returns `(fn, args)`.

With `faulty=False` it gives the sound twin. A report must name the line that ends in `# fault`.
"""

import inspect
from dataclasses import dataclass
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.experimental import pallas as pl

import refgrad
from tests.corpus.cases import normal

f32 = np.float32


@dataclass(frozen=True)
class Fault:
    build: object
    expected: dict  # fields of the origin

    @property
    def name(self):
        return self.build.__name__

    @property
    def lines(self):
        lines, first = inspect.getsourcelines(self.build)
        return {first + i for i, line in enumerate(lines) if line.rstrip().endswith("# fault")}

    def is_named(self, origin):
        named = origin and {
            x.number for x in (origin.line, origin.in_rule) if x and x.file.endswith("origins.py")
        }
        return bool(named and named & self.lines) and all(
            wanted in getattr(origin, key)
            if isinstance(wanted, str)
            else wanted == getattr(origin, key)
            for key, wanted in self.expected.items()
        )


FAULTS = []


def fault(**expected):
    return lambda build: FAULTS.append(Fault(build, expected)) or build


# ---------------------------------------------------------------- after public reports


@fault(kind="nan", name="sqrt", iteration=(0,), remedy="refgrad.norm")
def unused_spring_of_length_zero(faulty):
    ends, used = np.array([[0, 1], [1, 2], [0, 0]]), np.array([[1], [1], [0]], bool)

    def step(x, _):
        d = x[ends[:, 1]] - x[ends[:, 0]]
        d = d if faulty else jnp.where(used, d, 1.0)
        length = jnp.linalg.norm(d, axis=1, keepdims=True)  # fault
        pull = used * (length - 1) * d / (length + 1e-6)
        return x.at[ends[:, 0]].add(0.1 * pull).at[ends[:, 1]].add(-0.1 * pull), None

    return lambda x: jnp.sum(lax.scan(step, x, length=20)[0] ** 2), (normal(0, 3, 3),)


@fault(kind="nan", summary="log(-1) is NaN", cause="where")
def likelihood_of_padded_data(faulty):
    y, seen = f32([0.2, 0.9, -1 if faulty else 0.5]), np.arange(3) < 2

    def log_density(raw):
        terms = (jnp.exp(raw) - 1) * jnp.log(y) + raw  # fault
        return jnp.sum(jnp.where(seen, terms, 0))

    return log_density, (f32(0.3),)


@fault(kind="nan", name="sqrt")
def meta_gradient_through_adam(faulty):
    x, adam = normal(0, 8, 3) * f32([1, 1, 0]), optax.adam(0.01, eps_root=0 if faulty else 1e-8)

    def loss(w):
        return jnp.mean((jnp.tanh(x @ w) - 0.5) ** 2)

    def adapted(w):
        change, _ = adam.update(jax.grad(loss)(w), adam.init(w))  # fault
        return loss(w + change)

    return adapted, (normal(1, 3),)


@fault(kind="guard", name="where")
def rotation_guarded_at_no_angle(faulty):
    def turned(w):
        square = w @ w
        angle = jnp.sqrt(jnp.where(square > 0, square, 1))
        if faulty:
            sinc = jnp.sin(jnp.where(square > 0, angle, 0)) / angle  # fault
        else:
            sinc = jnp.where(square > 0, jnp.sin(angle) / angle, 1 - square / 6)
        return jnp.sum(jnp.sin(normal(0, 3) + sinc * jnp.cross(w, normal(1, 3))))

    return turned, (np.zeros(3, f32),)


@fault(kind="stop_gradient")
def detached_bonds_beside_a_harmless_stop(faulty):
    def energy(x):
        bonds = x[1:] - x[0]
        pair = jnp.sum(bonds**2, 1)
        weights = jnp.exp(lax.stop_gradient(pair.min()) - pair)
        angular = lax.stop_gradient(bonds) if faulty else bonds  # fault
        return weights @ pair / weights.sum() + 0.1 * jnp.sum(jnp.tanh(angular @ angular.T))

    return energy, (normal(0, 4, 3),)


# ---------------------------------------------------------------- NaNs


@fault(kind="nan", name="acos")
def angle_between_parallel_vectors(faulty):
    def loss(a, b):
        cosine = jnp.sum(a * b, -1)
        same = jnp.all(a == b, -1)
        angle = jnp.arccos(cosine if faulty else jnp.where(same, 0, cosine))  # fault
        return jnp.sum(jnp.where(jnp.arange(2) == 0, 0, angle))

    return loss, (f32([[1, 0], [0.6, 0.3]]), f32([[1, 0], [0.1, 0.7]]))


@fault(kind="nan", name="exp")
def softplus_with_an_outer_guard_only(faulty):
    def loss(x):
        harmless = jnp.where(x > 0, 1.0, lax.stop_gradient(jnp.log(-x)) * 0)
        grown = jnp.exp(x if faulty else jnp.minimum(x, 20))  # fault
        return jnp.sum(harmless * jnp.where(x > 20, x, jnp.log1p(grown)))

    return loss, (f32([0.5, 100, -2]),)


@fault(kind="nan", name="log", iteration=(37,))
def one_bad_step_of_a_long_scan(faulty):
    rates = np.abs(normal(0, 200)) + 0.1
    rates = np.where(np.arange(200) == 37, 0, rates).astype(f32)

    def loss(w):
        def step(h, rate):
            seen = rate > 0
            drive = jnp.log(w * (rate if faulty else jnp.where(seen, rate, 1)))  # fault
            return 0.99 * h + 0.1 * jnp.where(seen, jnp.tanh(drive), 0), None

        return lax.scan(step, jnp.zeros(3), rates)[0].sum()

    return loss, (f32([1, 2, 3]),)


@fault(kind="nan", name="sqrt", iteration=(2, 1))
def nested_scans_under_checkpoint(faulty):
    gates = np.ones((4, 3), f32)
    gates[2, 1] = 0

    def loss(x):
        @jax.checkpoint
        def inner(h, gate):
            energy = gate * h * h + (0 if faulty else 1e-3)
            return h + 0.1 * jnp.sqrt(energy), None  # fault

        return lax.scan(lambda h, row: lax.scan(inner, h, row), x, gates)[0].sum()

    return loss, (f32([1, 2]),)


@fault(kind="nan", name="div")
def empty_segment_under_cond_and_vmap(faulty):
    ids = np.array([0, 0, 2, 2, 2])

    def pooled(x):
        counts = jax.ops.segment_sum(jnp.ones(5), ids, 3)
        totals = jax.ops.segment_sum(x, ids, 3) + 0 * x[0]
        means = totals / (counts if faulty else jnp.maximum(counts, 1))  # fault
        return jnp.sum(means[ids] ** 2)

    def loss(x, on):
        return lax.cond(on, lambda: jax.vmap(pooled)(x).sum(), lambda: x.sum())

    return loss, (normal(0, 2, 5), np.True_)


@fault(kind="nan", remedy="refgrad.softmax")
def fully_masked_attention_row(faulty):
    real = np.array([True, True, False])

    def loss(q, k):
        scores = jnp.where(real[:, None] & real, q @ k.T, -jnp.inf if faulty else -1e9)
        weights = jax.nn.softmax(scores)  # fault
        return jnp.sum(jnp.where(real[:, None], weights @ k, 0) ** 2)

    return loss, (normal(0, 3, 4), normal(1, 3, 4))


@fault(kind="nan", remedy="hermitian_function")
def whitening_at_the_identity(faulty):
    def loss(a):
        w, v = jnp.linalg.eigh(a if faulty else a + jnp.diag(jnp.arange(3.0)))  # fault
        return jnp.sum(jnp.sin((v / jnp.sqrt(w)) @ v.T + normal(0, 3, 3)))

    return loss, (np.eye(3, dtype=f32),)


@fault(kind="nan", summary="batch['features']")
def nan_padding_into_a_dense_layer(faulty):
    features = np.array(normal(0, 4, 3))
    features[3] = np.nan if faulty else 0

    def loss(params, batch):
        scores = jnp.tanh(batch["features"] @ params["w"])  # fault
        return jnp.sum(jnp.where(batch["real"][:, None], scores, 0))

    return loss, ({"w": normal(1, 3, 2)}, {"features": features, "real": np.arange(4) < 3})


@fault(kind="nan", layer="pool")
def deviation_of_a_dead_channel_in_flax(faulty):
    class Pool(nn.Module):
        def __call__(self, x):
            spread = jnp.std(x, 0) if faulty else refgrad.std(x, 0)  # fault
            return x.mean(0) + spread

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(Pool(name="pool")(nn.Dense(4)(x) * f32([1, 1, 0, 1]))).sum()

    x = normal(0, 5, 3)
    return lambda params: Net().apply(params, x), (Net().init(jax.random.key(0), x),)


@fault(kind="nan", name="entropy")
def nan_in_the_backward_kernel_of_pallas(faulty):
    def backward(p_ref, g_ref, out_ref):
        p = p_ref[...]
        slope = -jnp.log(p if faulty else jnp.maximum(p, 1e-30)) - 1  # fault
        out_ref[...] = g_ref[...] * slope

    def launch(p, g):
        block = pl.BlockSpec((4,), lambda i: (i,))
        like = jax.ShapeDtypeStruct(p.shape, p.dtype)
        return pl.pallas_call(
            backward, like, grid=(2,), in_specs=[block] * 2, out_specs=block, interpret=True
        )(p, g)

    @jax.custom_vjp
    def entropy(p):
        return -p * jnp.log(jnp.maximum(p, 1e-30))

    entropy.defvjp(lambda p: (entropy(p), p), lambda p, g: (launch(p, g),))
    keep = f32(np.arange(8) != 6)
    return lambda x: jnp.sum(keep * entropy(keep * jax.nn.sigmoid(x))), (normal(0, 8),)


@fault(kind="nan", iteration=(3,))
def nan_in_a_rules_while_loop(faulty):
    @jax.custom_vjp
    def power_sum(x):
        return x + x**2 + x**3 + x**4

    def backward(x, g):
        def add(state):
            n, total = state
            ratio = (3.0 - n) / (3.0 - n) if faulty else 1  # fault
            return n + 1, total + (n + 1) * x**n * ratio

        return (g * lax.while_loop(lambda s: s[0] < 4, add, (0, jnp.zeros_like(x)))[1],)

    power_sum.defvjp(lambda x: (power_sum(x), x), backward)
    return lambda x: jnp.sum(jnp.sin(power_sum(x))), (f32([0.3, 0.5]),)


@fault(kind="nan", name="pow")
def gradient_penalty_at_a_flat_point(faulty):
    x = normal(0, 4, 3) * f32([[1], [0], [1], [1]])

    def loss(w):
        slopes = jax.vmap(jax.grad(lambda x: jnp.sum((x @ w) ** 2)))(x)
        size = (jnp.sum(slopes**2, 1) + (0 if faulty else 1e-6)) ** 0.5  # fault
        return jnp.mean((size - 1) ** 2)

    return loss, (normal(1, 3, 2),)


# ---------------------------------------------------------------- rules


@fault(kind="rule", name="activation", iteration=(4,))
def rule_wrong_in_one_layer_of_a_scanned_stack(faulty):
    @jax.custom_vjp
    def activation(x):
        return jnp.logaddexp(x, 0)

    def backward(x, g):
        slope = jax.nn.sigmoid(x)
        return (g * (jnp.where(x > 6, 0.9, slope) if faulty else slope),)  # fault

    activation.defvjp(lambda x: (activation(x), x), backward)

    def loss(biases, x):
        return lax.scan(lambda h, b: (jnp.sin(activation(h + b)) + h / 2, None), x, biases)[0].sum()

    return loss, (jnp.asarray(normal(0, 6, 3)).at[4, 1].set(9), normal(1, 3))


@fault(kind="rule", name="gate", argument="x", call=2)
def rule_behind_a_tiny_layer_scale_in_bfloat16(faulty):
    @partial(jax.custom_vjp, nondiff_argnums=(1,))
    def gate(x, factor):
        return jnp.tanh(x)

    gate.defvjp(
        lambda x, _: (jnp.tanh(x), x), lambda factor, x, g: (g / jnp.cosh(x) ** 2 * factor,)
    )

    def loss(x):
        x = x + 1e-3 * gate(x, 1.0)
        x = x + 1e-3 * gate(x, 1.05 if faulty else 1.0)  # fault
        return jnp.sum(jnp.sin(x))

    return loss, (normal(0, 16, dtype=jnp.bfloat16),)


@fault(kind="rule", name="ratio", argument="b")
def custom_jvp_under_vmap_jit_and_cond(faulty):
    @jax.custom_jvp
    def ratio(a, b):
        return a / b

    @ratio.defjvp
    def _(primals, tangents):
        (a, b), (da, db) = primals, tangents
        return a / b, da / b - db * a / (b if faulty else b * b)  # fault

    @jax.jit
    def row(a, b):
        return lax.cond(a.sum() > 0, lambda: ratio(a, jnp.exp(b)), lambda: a * b)

    return lambda a, b: jax.vmap(row)(a, b).sum(), (f32([[1, 2], [-1, -2]]), normal(1, 2, 2))


@fault(kind="rule", name="scale", argument="w", near="layers[1]")
def broadcast_averaged_in_an_nnx_layer(faulty):
    @jax.custom_vjp
    def scale(x, w):
        return x * w

    def backward(saved, g):
        x, w = saved
        dw = (jnp.mean if faulty else jnp.sum)(g * x, 0)  # fault
        dx = g * w
        return dx, dw

    scale.defvjp(lambda x, w: (x * w, (x, w)), backward)

    class Scale(nnx.Module):
        def __init__(self):
            self.gain = nnx.Param(normal(2, 3))

        def __call__(self, x):
            return scale(x, self.gain[...])

    model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), Scale(), jnp.tanh)
    return lambda model: model(normal(0, 5, 3)).sum(), (model,)


@fault(kind="rule", name="square")
def pallas_backward_kernel_with_a_wrong_constant(faulty):
    def backward(x_ref, g_ref, out_ref):
        out_ref[...] = (2.1 if faulty else 2) * x_ref[...] * g_ref[...]  # fault

    @jax.custom_vjp
    def square(x):
        return x * x

    def launch(x, g):
        block = pl.BlockSpec((2, 4), lambda i: (i, 0))
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(
            backward, like, grid=(2,), in_specs=[block] * 2, out_specs=block, interpret=True
        )(x, g)

    square.defvjp(lambda x: (x * x, x), lambda x, g: (launch(x, g),))
    return lambda w: jnp.tanh(square(normal(0, 4, 4) @ w)).sum(), (normal(1, 4, 4) / 3,)


@fault(kind="rule", name="custom_linear_solve")
def solve_that_is_wrongly_called_symmetric(faulty):
    a = normal(0, 3, 3) + 4 * np.eye(3, dtype=f32)

    def loss(b):
        solve, transposed = (
            (lambda _, b: jnp.linalg.inv(a) @ b),
            (lambda _, b: jnp.linalg.inv(a.T) @ b),
        )
        given = None if faulty else transposed
        x = lax.custom_linear_solve(lambda x: a @ x, b, solve, given, symmetric=faulty)  # fault
        return jnp.sum(jnp.sin(x))

    return loss, (normal(1, 3),)


@fault(kind="rule", name="clipped", cause="not linear")
def clipping_rule_beside_a_sound_one(faulty):
    @jax.custom_vjp
    def clipped(x):
        return x

    def backward(_, g):
        return (jnp.clip(g, -50, 50) if faulty else g,)  # fault

    clipped.defvjp(lambda x: (x, None), backward)
    return lambda x: jnp.sum(refgrad.tanh(clipped(jnp.sin(x))) ** 2), (normal(0, 5),)


@fault(kind="rule", name="exponential")
def callback_rule_inside_a_function(faulty):
    @jax.custom_vjp
    def exponential(x):
        return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def backward(y, g):
        return (g * (y + (0.2 if faulty else 0)),)  # fault

    exponential.defvjp(lambda x: (exponential(x),) * 2, backward)
    return lambda x: jnp.sum(jnp.cos(exponential(x / 2))), (normal(0, 4),)


# ---------------------------------------------------------------- silent zeros and missing terms


@fault(kind="guard")
def cross_entropy_at_a_logit_of_zero(faulty):
    def loss(x):
        stable = jax.nn.relu(x) + jnp.log1p(jnp.exp(-jnp.abs(x)))  # fault
        return jnp.sum((stable if faulty else jnp.logaddexp(x, 0)) - 0.3 * x)

    return loss, (f32([0.5, 0, -1]),)


@fault(kind="guard", name="==")
def mask_by_multiplying_with_a_comparison(faulty):
    def loss(x):
        zero = x == 0  # fault
        expm1_over_x = jnp.expm1(x + zero) / (x + zero) * ~zero
        return jnp.sum(expm1_over_x + zero * (1 if faulty else 1 + x / 2))

    return loss, (f32([0.5, 0, -1]),)


@fault(kind="stop_gradient", iteration=(5,))
def truncated_backpropagation(faulty):
    def loss(w, xs):
        def step(h, row):
            t, x = row
            h = lax.cond(faulty & (t == 5), lambda: lax.stop_gradient(h), lambda: h)  # fault
            return jnp.tanh(h @ w + x), None

        return lax.scan(step, jnp.zeros(3), (jnp.arange(8), xs))[0].sum()

    return loss, (normal(0, 3, 3) / 2, normal(1, 8, 3) / 2)


@fault(kind="stop_gradient", near="layers[1]")
def detached_statistics_in_equinox(faulty):
    def loss(model, x):
        x = jax.nn.softmax(model.layers[1](jnp.tanh(model.layers[0](x))))
        mean = lax.stop_gradient(x[:2].mean()) if faulty else x[:2].mean()  # fault
        return optax.l2_loss(model.layers[2](x - mean)).sum()

    return loss, (eqx.nn.MLP(3, 2, 4, 2, key=jax.random.key(0)), normal(0, 3))
