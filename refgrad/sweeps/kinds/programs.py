"""A digest of what a user's function computes, however it came to be chosen."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from refgrad.certifier.tracing.jaxprs import is_jaxs_own
from refgrad.core.dtypes import is_inexact
from refgrad.core.partition import is_array, partition
from refgrad.sweeps.jobs import Program
from refgrad.sweeps.store.fingerprints import digest, settings

Function = Callable[..., Any]

# JAX's own primitives that run code which the program does not show.
CALLS_OUT = re.compile("callback|debug_print|ffi_call|call_exported|custom_partitioning|hi_prim")
CUSTOM_CALL = re.compile(r'custom_call @"?([\w.$]+)')
# Custom calls into jaxlib, and Pallas's, which carry their kernels with them.
SELF_CONTAINED = re.compile(
    r"(lapack|(cu|hip)(solver|blas|sparse)?)_\w+|mhlo\.\w+|Sharding|ApproxTopK"
    r"|tpu_custom_call|mosaic_gpu\w*|__gpu\$xla\.gpu\.triton"
)
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def traced(
    functions: Sequence[Function],
    args: tuple,
    argnums: Sequence[int],
    undifferentiated: Sequence[Function] = (),
) -> Program:
    """The functions and their pullbacks, with these arguments and JAX's settings."""
    try:
        stages = [stage for f in functions for stage in _stages(f, args, argnums)]
        stages += [next(_stages(f, args, argnums)) for f in undifferentiated]
        # Only the jaxpr marks rules and stopped gradients, and only StableHLO has index maps.
        printed = [ADDRESS.sub("", str(stage.jaxpr)) for stage in stages]
        lowered = [stage.lower().as_text() for stage in stages]
        jaxprs = [jaxpr for stage in stages for jaxpr in _nested(stage.jaxpr)]
        constants = [_contents(x) for jaxpr in jaxprs for x in _constants(jaxpr)]
    except Exception:  # the certifier reports it, or runs the function without tracing it
        return Program()
    options = sorted(jax.config.values.items()), settings()
    inputs = jax.tree.map(lambda x: _contents(x) if is_array(x) else x, args)
    calls = [target for text in lowered for target in CUSTOM_CALL.findall(text)]
    hidden = (
        any(_hides_code(eqn) for jaxpr in jaxprs for eqn in jaxpr.eqns)
        or not all(map(SELF_CONTAINED.fullmatch, calls))
        # The certifier may differentiate a Python number, which here is a constant.
        or any(isinstance(x, float | complex) for i in argnums for x in jax.tree.leaves(args[i]))
    )
    described = ADDRESS.sub("", ascii((inputs, options)))
    return Program(digest(printed, lowered, constants, described), complete=not hidden)


def _stages(function: Function, args: tuple, argnums: Sequence[int]) -> Iterator[jax.stages.Traced]:
    """The function, and then its pullback."""
    arrays, rebuild = partition(args)
    chosen = [i in argnums for i, argument in enumerate(args) for _ in partition(argument)[0]]
    variables = {i: x for i, x in enumerate(arrays) if chosen[i] and is_inexact(x)}

    def forward(variables: dict[int, Any], arrays: list) -> list:
        result = function(*rebuild([variables.get(i, x) for i, x in enumerate(arrays)]))
        return partition(result, is_inexact)[0]

    def pullback(variables: dict[int, Any], arrays: list, cotangents: list) -> tuple:
        results, pull = jax.vjp(lambda xs: forward(xs, arrays), variables)
        return results, pull(cotangents)

    primal = jax.jit(forward).trace(variables, arrays)
    yield primal
    cotangents = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in primal.out_info]
    yield jax.jit(pullback).trace(variables, arrays, cotangents)


def _nested(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    yield jaxpr
    for eqn in jaxpr.eqns:
        for inner in jaxprs_in_params(eqn.params):
            yield from _nested(inner)


def _constants(jaxpr: Jaxpr) -> list[Any]:
    """A jaxpr's text leaves them out, and StableHLO may take them as arguments."""
    atoms = [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]
    return [*jaxpr.consts, *(x.val for x in atoms if isinstance(x, Literal))]


def _contents(x: Any) -> str:
    is_key = is_array(x) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(x) if is_key else x)
    if array.dtype == object:
        raise TypeError(f"a {type(x).__name__} has no bytes to digest")
    return f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"


def _hides_code(eqn: Any) -> bool:
    """A rule that asks for symbolic zeros has paths that the whole pullback does not take."""
    foreign = not is_jaxs_own(eqn.primitive) or CALLS_OUT.search(eqn.primitive.name)
    return bool(foreign or eqn.params.get("symbolic_zeros"))
