"""The backward pass over the CTC lattice.

It carries alpha times beta, the probability that a path is in each state. That lies between 0 and
1, so it needs no logarithms: each state hands its share back in proportion to the ways into it.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from refgrad.ops.support.alignments import Lattice, Paths, States, routes, shifted

Odds = tuple[list[Array], list[Array]]


def posteriors(lattice: Lattice, paths: Paths, classes: int) -> Array:
    """[B, T, K]: the probability that each frame emits each class."""

    def step(occupancy: States, frame: tuple[Odds, Array]) -> tuple[States, Array]:
        odds, skipped = frame
        earlier = _handed_back(occupancy, odds)
        kept = States(*(jnp.where(skipped, old, new) for old, new in zip(occupancy, earlier)))
        blank = jnp.sum(occupancy.blanks, 0, keepdims=True)
        return kept, jnp.concatenate([blank, occupancy.labels])

    end = States(lattice.end.astype(lattice.leaps.dtype), jnp.zeros_like(paths.after.labels))
    last = _handed_back(end, _odds(paths.after, lattice.leaps))
    frames = _odds(paths.before, lattice.leaps), lattice.skipped
    _, emissions = lax.scan(step, last, frames, reverse=True)
    one_hot = (lattice.classes[..., None] == jnp.arange(classes)).astype(emissions.dtype)
    return jnp.einsum("tnb,nbk->btk", emissions, one_hot, precision=lax.Precision.HIGHEST)


def _odds(states: States, leaps: Array) -> Odds:
    """The weight of each way into each state, relative to the likeliest."""

    def relative(ways: list[Array]) -> list[Array]:
        largest = lax.stop_gradient(functools.reduce(jnp.maximum, ways))
        return [jnp.exp(way - largest) for way in ways]

    into_blanks, into_labels = routes(states, leaps)
    return relative(into_blanks), relative(into_labels)


def _handed_back(occupancy: States, odds: Odds) -> States:
    """The occupancy one frame earlier."""
    (wait, leave), (hold, enter, leap) = odds
    blanks = occupancy.blanks / (wait + leave)
    labels = occupancy.labels / (hold + enter + leap)
    leaping = shifted(labels * leap, 0, 1, 0)
    return States(
        blanks * wait + shifted(labels * enter, 0, 1, 0),
        labels * hold + (blanks * leave + leaping)[1:],
    )
