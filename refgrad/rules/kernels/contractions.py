"""Sums of products that accumulate half types in float32, and their gradients.

Each operand's gradient is the product of `g` with the other operands.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import DotDimensionNumbers, PrecisionLike

from refgrad.core import Array, DTypeLike, accumulator
from refgrad.ops.arguments.subscripts import Labels, check_diagonals, parse


def matmul(
    a: Array, b: Array, precision: PrecisionLike, preferred_element_type: DTypeLike | None
) -> tuple[Array, None]:
    product = partial(jnp.matmul, a, b, precision=precision)
    return _accumulated(product, preferred_element_type), None


def dense(x: Array, w: Array, b: Array | None, precision: PrecisionLike) -> tuple[Array, None]:
    def affine(preferred_element_type: DTypeLike | None) -> Array:
        y = jnp.matmul(x, w, precision=precision, preferred_element_type=preferred_element_type)
        return y if b is None else y + b

    return _accumulated(affine, None), None


def dot_general(
    lhs: Array,
    rhs: Array,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike,
    preferred_element_type: DTypeLike | None,
) -> tuple[Array, None]:
    product = partial(lax.dot_general, lhs, rhs, dimension_numbers, precision)
    return _accumulated(product, preferred_element_type), None


def einsum(
    subscripts: str,
    operands: Sequence[Array],
    out: None,
    optimize: str | bool | Sequence[tuple[int, ...]],
    precision: PrecisionLike,
    preferred_element_type: DTypeLike | None,
) -> tuple[Array, None]:
    options: dict[str, Any] = {"out": out, "optimize": optimize, "precision": precision}
    product = partial(jnp.einsum, subscripts, *operands, **options)
    result = _accumulated(product, preferred_element_type)
    check_diagonals(subscripts, [x.shape for x in operands])
    return result, None


def tensordot(
    a: Array,
    b: Array,
    axes: int | Sequence[int] | Sequence[Sequence[int]],
    precision: PrecisionLike,
    preferred_element_type: DTypeLike | None,
) -> tuple[Array, None]:
    product = partial(jnp.tensordot, a, b, axes, precision=precision)
    return _accumulated(product, preferred_element_type), None


def _accumulated(contract: Callable[..., Array], preferred: DTypeLike | None) -> Array:
    """What `contract` gives, added up in float32 and rounded once if that is a half type."""
    dtype = jax.eval_shape(lambda: contract(preferred_element_type=preferred)).dtype
    if accumulator(dtype) == dtype:
        return contract(preferred_element_type=preferred)
    return contract(preferred_element_type=accumulator(dtype)).astype(dtype)


class Term(NamedTuple):
    """An array with a label on each axis."""

    value: Array
    labels: Labels

    def squeezed(self) -> Self:
        """Without axes of size 1, so that nothing broadcasts and a label has one size."""
        labels = tuple(label for label, n in zip(self.labels, self.value.shape) if n != 1)
        return type(self)(self.value.squeeze(), labels)


def of_subscripts(
    g: Array, subscripts: str, operands: Sequence[Array], precision: PrecisionLike
) -> tuple[Array, ...]:
    inputs, output = parse(subscripts, [x.shape for x in operands])
    return of_terms(Term(g, output), list(map(Term, operands, inputs)), precision)


def of_matmul(g: Array, a: Array, b: Array, precision: PrecisionLike) -> tuple[Array, ...]:
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return of_subscripts(g, f"...{rows}k,...k{columns}->...{rows}{columns}", (a, b), precision)


def of_dimension_numbers(
    g: Array, lhs: Array, rhs: Array, numbers: DotDimensionNumbers, precision: PrecisionLike
) -> tuple[Array, ...]:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
    shared = dict(zip([*rhs_summed, *rhs_batch], [*lhs_summed, *lhs_batch]))
    left = tuple(range(lhs.ndim))
    right = tuple(shared.get(axis, lhs.ndim + axis) for axis in range(rhs.ndim))
    output = (*lhs_batch, *(label for label in left + right if label not in shared.values()))
    return of_terms(Term(g, output), [Term(lhs, left), Term(rhs, right)], precision)


def of_terms(g: Term, terms: Sequence[Term], precision: PrecisionLike) -> tuple[Array, ...]:
    """The cotangent of each term of a product whose result has the labels of `g`."""
    g, squeezed = g.squeezed(), [term.squeezed() for term in terms]
    path = jnp.einsum_path(*_interleaved(squeezed, g.labels))[0] if len(terms) > 2 else []
    cotangents = _along_path(g, squeezed, path, precision)
    return tuple(c.reshape(term.value.shape) for c, term in zip(cotangents, terms))


def _along_path(
    g: Term, terms: list[Term], path: Sequence[Sequence[int]], precision: PrecisionLike
) -> list[Array]:
    """Goes back through a product taken a pair at a time, so that operands share their work."""
    if len(path) < 2:
        return [
            _cotangent(term, [g, *terms[:i], *terms[i + 1 :]], precision)
            for i, term in enumerate(terms)
        ]
    chosen = sorted(path[0])
    pair = [terms[i] for i in chosen]
    others = [term for i, term in enumerate(terms) if i not in chosen]
    # In the order that `jnp.einsum` gives it, so that XLA can reuse the forward pass's product.
    merged = _product(pair, _common(pair[::-1], [g, *others]), precision)
    *cotangents, g_merged = _along_path(g, [*others, merged], path[1:], precision)
    for i, c in zip(chosen, _along_path(Term(g_merged, merged.labels), pair, [], precision)):
        cotangents.insert(i, c)
    return cotangents


def _cotangent(term: Term, factors: list[Term], precision: PrecisionLike) -> Array:
    """Constant along a label that only `term` has, and zero off the diagonal of one it repeats."""
    product = _product(factors, _common([term], factors), precision)
    shape, first_axis = term.value.shape, term.labels.index
    result = lax.broadcast_in_dim(product.value, shape, list(map(first_axis, product.labels)))
    for axis, first in enumerate(map(first_axis, term.labels)):
        if axis != first:
            i, j = (lax.broadcasted_iota(int, shape, along) for along in (first, axis))
            result = jnp.where(i == j, result, 0)
    return result


def _common(terms: Sequence[Term], others: Sequence[Term]) -> Labels:
    """The labels of `terms` that `others` have too, in order and once each."""
    wanted = {label for term in others for label in term.labels}
    return tuple(dict.fromkeys(label for t in terms for label in t.labels if label in wanted))


def _product(terms: Sequence[Term], labels: Labels, precision: PrecisionLike) -> Term:
    dtype = accumulator(jnp.result_type(*(term.value for term in terms)))
    # Vectors go first: at the highest precision, XLA's CPU has no kernel for matrix times vector.
    arguments = _interleaved(sorted(terms, key=lambda term: term.value.ndim > 1), labels)
    return Term(jnp.einsum(*arguments, precision=precision, preferred_element_type=dtype), labels)


def _interleaved(terms: Sequence[Term], output: Labels) -> list[Any]:
    return [*(part for term in terms for part in term), output]
