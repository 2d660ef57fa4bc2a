"""Certifies a function on a case of an op. It takes the same path as any user's function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from refgrad.certifier.certifier import certify
from refgrad.certifier.findings.certificate import Certificate
from refgrad.certifier.findings.opinions import AUTODIFF, DIFFERENCES
from refgrad.core import Case, Rule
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
    rule: Rule, case: Case, dtype: str, vjp: Callable[..., tuple[Any, Callable]], *, seed: int = 0
) -> Certificate:
    """Checks the values and gradients of another framework against the op's specification.

    `vjp` takes the op's arguments, with NumPy arrays. It returns a list of the float results, and
    a function from a list of their cotangents to a list of the gradients of the float arrays among
    the arguments, in order. Whatever either of them raises on a first call is passed on.
    """
    with jax.enable_x64(needs_x64(dtype)):
        drawn = case.draw(dtype, seed)
        plain, foreign = (OnArrays(f, *drawn, rule.op) for f in (rule.specification, vjp))
        _, rebuild = partition(plain.args, is_inexact)
        results, pull = foreign(*plain.args)
        pull([np.ones_like(y) for y in results])

        def run(floats: list) -> tuple[list, Callable]:
            return foreign(*rebuild([np.array(x) for x in floats]))

        wrapped = jax.custom_vjp(lambda floats: list(run(floats)[0]))
        wrapped.defvjp(
            lambda floats: (list(run(floats)[0]), floats),
            lambda floats, gs: (list(run(floats)[1]([np.array(g) for g in gs])),),
        )

        def floats_of(args: tuple) -> list:
            """Those that were drawn as float arrays, and not a Python number that JAX made one."""
            leaves = zip(*map(jax.tree.leaves, (args, plain.args)))
            return [x for x, as_drawn in leaves if is_inexact(as_drawn)]

        def fn(*args: Any) -> list:
            return wrapped(floats_of(args))

        def reference(*args: Any) -> list:
            return plain(*rebuild(floats_of(args)))

        fn.__name__, fn.__signature__ = plain.__name__, plain.__signature__  # type: ignore[attr-defined]
        certificate = certify(fn, plain.args, reference=reference, seed=seed)
    return replace(certificate, subject=f"{rule.op.name}({case}) in {dtype}")
