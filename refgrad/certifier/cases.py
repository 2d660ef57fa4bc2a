"""Certifies a function on a case of an op. It takes the same path as any user's function."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from refgrad.certifier.certifier import certify
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.findings.opinions import AUTODIFF, DIFFERENCES
from refgrad.core import Case, Op, Rule
from refgrad.core.calls import OnArrays
from refgrad.core.dtypes import is_inexact, needs_x64
from refgrad.core.partition import partition


def certify_case(
    rule: Rule,
    case: Case,
    dtype: str,
    *,
    order: int = 1,
    checks: Sequence[str] = (),
    backend: str | None = None,
    seed: int = 0,
) -> Certificate:
    """On a smooth case both oracles must agree with the rule; on others, `order` stays 1."""
    with jax.enable_x64(needs_x64(dtype)):
        drawn = case.draw(dtype, seed)
        fn, reference = (OnArrays(f, *drawn, rule.op) for f in (rule.function, rule.specification))
        options: dict[str, Any] = {"checks": checks, "backend": backend, "seed": seed}
        order = order if case.smooth else 1
        certificate = certify(fn, fn.args, reference=reference, order=order, **options)
    if certificate and case.smooth and (silent := {AUTODIFF, DIFFERENCES} - {*certificate.oracles}):
        reason = f"a smooth case needs both oracles, but {' and '.join(silent)} could not judge it."
        certificate = replace(certificate, reason=reason)
    reproduce = f"refgrad certify {rule.op.name} --dtype {dtype}"
    return replace(certificate, subject=f"{rule.op.name}({case}) in {dtype}", reproduce=reproduce)


def certify_external(
    op: Op, case: Case, dtype: str, vjp: Callable[..., tuple[Any, Callable]], *, seed: int = 0
) -> Certificate:
    """Checks the values and gradients of another framework against the op's plain forward.

    `vjp` takes the op's arguments, with NumPy arrays. It returns a list of the float results, and
    a function from a list of their cotangents to a list of the gradients of the float arrays among
    the arguments, in order. Whatever either of them raises on a first call is passed on.
    """
    with jax.enable_x64(needs_x64(dtype)):
        args, kwargs = case.draw(dtype, seed)
        plain, foreign = (OnArrays(f, args, kwargs, op) for f in (op.forward, vjp))
        arrays = plain.args
        _, rebuild = partition(arrays, is_inexact)
        results, pull = foreign(*arrays)
        pull([np.ones_like(y) for y in results])

        def run(floats: list) -> tuple[list, Callable]:
            return foreign(*rebuild([np.array(x) for x in floats]))

        wrapped = jax.custom_vjp(lambda floats: list(run(floats)[0]))
        wrapped.defvjp(
            lambda floats: (list(run(floats)[0]), floats),
            lambda floats, gs: (list(run(floats)[1]([np.array(g) for g in gs])),),
        )

        def fn(*current: Any) -> list:
            return wrapped(
                [x for x, was in zip(*map(jax.tree.leaves, (current, arrays))) if is_inexact(was)]
            )

        def reference(*current: Any) -> list:
            leaves = zip(*map(jax.tree.leaves, (current, arrays)))
            return plain(*rebuild([x for x, was in leaves if is_inexact(was)]))

        fn.__name__, fn.__signature__ = op.name, inspect.signature(plain)  # type: ignore[attr-defined]
        certificate = certify(fn, arrays, reference=reference, seed=seed)
    return replace(certificate, subject=f"{op.name}({case}) in {dtype}")
