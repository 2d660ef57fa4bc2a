"""A digest of what a user's function computes, however it came to be chosen."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from refgrad.certifier.tracing.jaxprs import is_jaxs_own
from refgrad.certifier.tracing.program import with_pullback
from refgrad.core.calls import OnArrays
from refgrad.core.partition import is_array
from refgrad.sweeps.jobs import Program
from refgrad.sweeps.store.fingerprints import digest, settings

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
    calls: Sequence[OnArrays], argnums: Sequence[int], undifferentiated: Sequence[OnArrays] = ()
) -> Program:
    """The calls, which share their arguments, and their pullbacks, with JAX's settings."""
    args = calls[0].args
    try:
        stages = [stage for call in calls for stage in _stages(call, argnums)]
        stages += [next(_stages(call, argnums)) for call in undifferentiated]
        # Only the jaxpr marks rules and stopped gradients, and only StableHLO has index maps.
        printed = [ADDRESS.sub("", str(stage.jaxpr)) for stage in stages]
        lowered = [stage.lower().as_text() for stage in stages]
        jaxprs = [jaxpr for stage in stages for jaxpr in _nested(stage.jaxpr)]
        constants = [_contents(x) for jaxpr in jaxprs for x in _constants(jaxpr)]
    except Exception:  # the certifier reports it, or runs the function without tracing it
        return Program()
    options = sorted(jax.config.values.items()), settings()
    inputs = jax.tree.map(lambda x: _contents(x) if is_array(x) else x, args)
    targets = [target for text in lowered for target in CUSTOM_CALL.findall(text)]
    hidden = (
        any(_hides_code(eqn) for jaxpr in jaxprs for eqn in jaxpr.eqns)
        or not all(map(SELF_CONTAINED.fullmatch, targets))
        # The certifier may differentiate a Python number, which here is a constant.
        or any(isinstance(x, float | complex) for i in argnums for x in jax.tree.leaves(args[i]))
    )
    described = ADDRESS.sub("", ascii((inputs, options)))
    return Program(digest(printed, lowered, constants, described), complete=not hidden)


def _stages(call: OnArrays, argnums: Sequence[int]) -> Iterator[jax.stages.Traced]:
    """The function, and then its pullback."""
    forward, variables, constants = call.split(argnums)
    primal = jax.jit(forward).trace(variables, constants)
    yield primal
    cotangents = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in primal.out_info]
    yield jax.jit(with_pullback(forward)).trace(variables, constants, cotangents)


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
