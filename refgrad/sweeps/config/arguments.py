"""Turns a config's `args` and `kwargs` into a `Case`."""

import inspect
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from refgrad.core import INEXACT, MASK, REALS, Case, Domain, Op, between
from refgrad.core.calls import signature_of
from refgrad.core.cases import Input
from refgrad.sweeps.config.settings import DOMAINS, INTEGERS, Argument
from refgrad.sweeps.mistakes import UsageError


def described(args: Sequence[Any], kwargs: Mapping[str, Argument], op: Op | None) -> Case:
    """The call that a config spells out. An op's first case lends its operands' domains."""
    if op is None or not op.cases:
        return Case(*jax.tree.map(_argument, (tuple(args), dict(kwargs))))
    typical = op.cases[0]
    models = op.signature.bind(*typical.args, **typical.kwargs).arguments
    bound = _bind(op.signature, args, kwargs)
    pairs = [
        (argument, model)
        for name, given in bound.arguments.items()
        for argument in jax.tree.leaves(given)
        for model in jax.tree.leaves(models.get(name))[:1]
        if isinstance(model, Input) and argument.shape is not None
    ]
    # The model's bounds name its own dimensions, which line up with the user's from the right.
    renamed = {name: str(size) for name, size in typical.sizes.items()} | {
        theirs: ours
        for argument, model in reversed(pairs)
        for theirs, ours in zip(model.dimensions[::-1], argument.shape.split()[::-1])
    }
    lent = {id(argument): _renamed(model, renamed) for argument, model in pairs}
    return Case(*jax.tree.map(lambda a: _argument(a, lent.get(id(a))), (tuple(args), dict(kwargs))))


def with_options(case: Case, kwargs: Mapping[str, Argument], op: Op) -> Case:
    """One of the op's own cases, with some of its arguments replaced by name."""
    options = {name: _argument(argument) for name, argument in kwargs.items()}
    positional = list(op.signature.bind_partial(*case.args).arguments)
    args = [options.pop(name, x) for name, x in zip(positional, case.args)]
    return replace(case, args=(*args, *case.args[len(args) :]), kwargs={**case.kwargs, **options})


def check_call(function: Any, case: Case) -> None:
    """Raise `UsageError` unless the function's signature takes the case."""
    if signature := signature_of(function):
        _bind(signature, case.args, case.kwargs)


def check_sizes(case: Case, dtypes: Sequence[str]) -> None:
    sizes = case.sizes
    for x in case.inputs:
        if min(x.shape(sizes), default=0) < 0:
            raise UsageError(f"the shape {' '.join(x.dimensions)!r} is negative at {sizes}")
        if x.domain.name in ("between", "integers") and 0 not in x.shape(sizes):
            low, high = x.bounds(sizes)
            if low > high or (low == high and x.domain.name == "integers"):
                raise UsageError(f"the range {list(x.domain.bounds)} is empty at {sizes}")
            if x.domain.name == "between":
                _check_finite(low, high, [x.dtype] if x.dtype in INEXACT else dtypes)


def _check_finite(low: float, high: float, dtypes: Sequence[str]) -> None:
    """Inputs that overflow would refute a sound rule."""
    for dtype in dtypes:
        if max(-low, high) > float(jnp.finfo(dtype).max):
            raise UsageError(f"the range [{low:g}, {high:g}] does not fit in {dtype}")


def _bind(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise UsageError(f"args and kwargs do not fit its parameters ({names}): {error}") from error


def _argument(argument: Argument, model: Input | None = None) -> Any:
    if argument.shape is None:
        return argument.value
    dimensions = tuple(argument.shape.split())
    if model and not (argument.range or argument.domain):
        if not _draws_any_shape(model, len(dimensions)):
            raise UsageError(f"args: give {argument.shape!r} a range or a domain")
        if argument.dtype not in INTEGERS or _is_discrete(model):
            return Input(model.domain, dimensions, argument.dtype or model.dtype)
    discrete = argument.dtype in INTEGERS or bool(
        model and not argument.dtype and _is_discrete(model)
    )
    return Input(_domain(argument, discrete), dimensions, argument.dtype)


def _domain(argument: Argument, discrete: bool) -> Domain:
    if argument.domain:
        return DOMAINS[argument.domain]
    if argument.range and discrete:
        dtype = argument.dtype or "int32"
        bounds = tuple(argument.range)
        return Domain("integers", lambda rng, shape, a, b: rng.integers(a, b, shape, dtype), bounds)
    if argument.range:
        return between(*argument.range)
    if discrete and argument.dtype != "bool":
        raise UsageError(f'args: the integers {argument.shape!r} need a range, as in [0, "v"]')
    return MASK if discrete else REALS


def _sample(model: Input, rank: int) -> np.ndarray:
    bounds = model.bounds(Case((model,), {}).sizes)
    return np.asarray(model.domain.draw(np.random.default_rng(0), (2,) * rank, *bounds))


def _is_discrete(model: Input) -> bool:
    return _sample(model, len(model.dimensions)).dtype.kind in "iub"


def _draws_any_shape(model: Input, rank: int) -> bool:
    """False for a domain of literal values, or one of matrices that is asked for a vector."""
    try:
        return _sample(model, rank).shape == (2,) * rank
    except ValueError, IndexError:
        return False


def _renamed(model: Input, names: Mapping[str, str]) -> Input:
    bounds = tuple(_substituted(b, names) if isinstance(b, str) else b for b in model.domain.bounds)
    return replace(model, domain=replace(model.domain, bounds=bounds))


def _substituted(dimension: str, names: Mapping[str, str]) -> str:
    """`2*n` with `t+1` for `n` is `2*t+2*1`: dimensions have no brackets, so multiply out."""

    def terms(text: str) -> list[tuple[int, str]]:
        return [(-1 if s == "-" else 1, term) for s, term in re.findall(r"([+-]?)([^+-]+)", text)]

    parts = []
    for sign, term in terms(dimension):
        for factors in itertools.product(*(terms(names.get(f, f)) for f in term.split("*"))):
            signs, words = zip(*factors)
            parts.append(("+" if sign * math.prod(signs) > 0 else "-") + "*".join(words))
    return "".join(parts).removeprefix("+")
