"""The forward recursion of connectionist temporal classification, which JAX lacks."""

import jax.numpy as jnp
from jax import Array, lax

from refgrad.ops.formulas.exponentials import logsumexp


def log_likelihood(
    log_p: Array, skipped: Array, labels: Array, padded: Array, blank: int, log_epsilon: float
) -> Array:
    """The log-probability that the frames `log_p`, `[frames, classes]`, spell the labels.

    The states are the labels with a blank before, between and after them. At each frame a path
    stays, moves on one state, or leaps over a blank. A leap between equal labels, and a start
    anywhere but at the first blank, have the log-weight `log_epsilon`.
    """
    position = jnp.arange(2 * len(labels) + 1)
    states = jnp.full(len(position), blank, labels.dtype)
    states = states.at[1::2].set(jnp.where(padded, blank, labels))
    repeated = (states - jnp.roll(states, 2)) % log_p.shape[1] == 0
    leap = jnp.where(position % 2 == 0, -jnp.inf, jnp.where(repeated, log_epsilon, 0))

    def earlier(alpha: Array, by: int) -> Array:
        return jnp.where(position < by, -jnp.inf, jnp.roll(alpha, by))

    def step(alpha: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        emitted, skip = frame
        ways = jnp.stack([alpha, earlier(alpha, 1), earlier(alpha, 2) + leap])
        return jnp.where(skip, alpha, logsumexp(ways, 0)[0] + emitted), None

    emitted = jnp.take(log_p, states, 1, mode="fill")
    start = jnp.full_like(emitted, log_epsilon, shape=len(position)).at[0].set(0)
    alpha, _ = lax.scan(step, start, (emitted, skipped))
    last = 2 * jnp.sum(~padded)
    return logsumexp(alpha, 0, (position == last) | (position == last - 1))[0]
