"""The lattice of connectionist temporal classification (CTC), and the sum over its paths.

A sequence of N labels has N label states, and N + 1 blank states around them. The batch axis
comes last, so that a step along the states is a contiguous slice.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from refgrad.core import widened
from refgrad.ops.arguments.loss import floats, transcripts
from refgrad.ops.formulas.exponentials import below_peak, highest, nonzero
from refgrad.rules.kernels.integer_cross_entropy import below, wrapped

Odds = tuple[list[Array], list[Array]]

IMPOSSIBLE = -1e30  # the logarithm of 0, kept finite so that differences of it are not NaN


class States(NamedTuple):
    """A number for each state."""

    blanks: Array  # [..., N + 1, B]
    labels: Array  # [..., N, B]


class Lattice(NamedTuple):
    classes: Array  # [N + 1, B]: the blank, then the labels
    skipped: Array  # [T, B]: true for a padded frame
    leaps: Array  # [N, B]: the log-weight of reaching a label straight from the one before
    end: Array  # [N + 1, B]: true at the blank after the last label


class Paths(NamedTuple):
    """The log-weight of all the paths into each state, the alpha of the literature."""

    before: States  # each frame
    after: States  # the last frame


def forward(
    logits: Array,
    logit_paddings: Array,
    labels: Array,
    label_paddings: Array,
    blank_id: int,
    log_epsilon: float,
) -> tuple[Array, tuple[Lattice, Paths]]:
    logits = widened(floats(logits))
    labels = transcripts(logits, logit_paddings, labels, label_paddings, blank_id)
    lattice = lattice_of(logits, logit_paddings, labels, label_paddings, blank_id, log_epsilon)
    loss, paths = loss_of(logits, lattice, log_epsilon)
    return loss, (lattice, paths)


def lattice_of(
    logits: Array,
    logit_paddings: Array,
    labels: Array,
    label_paddings: Array,
    blank_id: int,
    log_epsilon: float,
) -> Lattice:
    padded = jnp.transpose(label_paddings) != 0
    labels = jnp.where(padded, blank_id, wrapped(labels, logits.shape[2]).T)
    classes = shifted(labels, 1, 0, blank_id)
    leaps = jnp.where(labels == classes[:-1], max(log_epsilon, IMPOSSIBLE), 0)
    end = jnp.arange(len(classes))[:, None] == jnp.sum(~padded, 0)
    return Lattice(classes, jnp.transpose(logit_paddings) != 0, leaps.astype(logits.dtype), end)


def shifted(x: Array, before: int, after: int, fill: float) -> Array:
    """`x` with this many states added at each end, or removed if negative."""
    widths = [(0, 0, 0)] * (x.ndim - 2) + [(before, after, 0), (0, 0, 0)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths)


def routes(states: States, leaps: Array) -> tuple[list[Array], list[Array]]:
    """The log-weights of the ways into each blank and each label, from the nearest state back."""
    blanks, labels = states
    previous = shifted(labels, 1, 0, IMPOSSIBLE)
    return [blanks, previous], [labels, blanks[..., :-1, :], previous[..., :-1, :] + leaps]


def log_sum(terms: list[Array]) -> Array:
    """The largest term is sorted out, because it needs no exponential."""
    largest, others = terms[0], []
    for term in terms[1:]:
        others.append(jnp.where(term > largest, largest, term))
        largest = jnp.where(term > largest, term, largest)
    return largest + jnp.log(sum((jnp.exp(term - largest) for term in others), 1))


def loss_of(logits: Array, lattice: Lattice, log_epsilon: float) -> tuple[Array, Paths]:
    """Paths are scored from each frame's largest logit, and normalized once at the end."""
    largest = highest(logits, -1)
    emitted = jax.vmap(_emitted, (0, 1), 2)(logits, lattice.classes)
    scores = jnp.maximum(below(emitted, largest.transpose(1, 2, 0)), IMPOSSIBLE)

    def step(states: States, frame: tuple[Array, Array]) -> tuple[States, States]:
        score, skipped = frame
        moves = zip(states, routes(states, lattice.leaps), (score[:1], score[1:]))
        moved = (jnp.where(skipped, old, log_sum(ways) + gain) for old, ways, gain in moves)
        return States(*moved), states

    forbidden = jnp.full_like(lattice.leaps, max(log_epsilon, IMPOSSIBLE))
    start = States(shifted(forbidden, 1, 0, 0), forbidden)
    after, before = lax.scan(step, start, (scores, lattice.skipped))
    weight = jnp.sum(log_sum(routes(after, lattice.leaps)[0]), 0, where=lattice.end)
    totals = nonzero(jnp.sum(jnp.exp(below_peak(logits, -1)), -1))
    loss = jnp.sum(jnp.log(totals), -1, where=~lattice.skipped.T) - weight
    return jnp.where(weight < IMPOSSIBLE / 2, jnp.inf, loss), Paths(before, after)


def _emitted(logits: Array, classes: Array) -> Array:
    """One example's logits for the classes of its states, and NaN for a class out of range."""
    return logits.at[:, classes].get(mode="fill", wrap_negative_indices=False)


def posteriors(lattice: Lattice, paths: Paths, classes: int) -> Array:
    """[B, T, K]: the probability that each frame emits each class.

    The scan carries alpha times beta, the probability that a path is in each state. That lies
    between 0 and 1, so it needs no logarithms: each state hands its share back in proportion to
    the ways into it.
    """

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
