"""Scaling the cotangent scales the gradient, from tiny to huge."""

import jax.numpy as jnp
import numpy as np

from refgrad.certifier import jaxprs
from refgrad.certifier.agreement import agreement
from refgrad.certifier.certificate import Certificate
from refgrad.certifier.layout import largest
from refgrad.certifier.trial import Trial

# How far the cotangent is scaled, up and down, in binary orders of magnitude. An iterative solver
# in a rule stops at a tolerance, so it is linear only roughly and only nearby.
FURTHEST = 30, 50
FURTHEST_WITH_A_LOOP = 6, 6


def check(trial: Trial) -> Certificate:
    loops = trial.subject.backward_has_loop
    headroom = _headroom(trial)
    up, down = (min(orders, headroom) for orders in (FURTHEST_WITH_A_LOOP if loops else FURTHEST))
    rough = np.sqrt(trial.subject.eps) * trial.inputs.largest(trial.got[0]) if loops else 0.0
    for factor in (2.0**up, -(2.0**-down)):  # powers of two, which commute with rounding
        got = trial.rule(factor * trial.cotangents[:1])[0] / factor
        cause = (
            f"not linear in the cotangent: scaling that by {factor:.3g} does not scale the "
            "gradient alike. Look for clipping, a threshold, or a cast to a narrow dtype"
        )
        floor = rough + np.sqrt(trial.outputs.size) * trial.floor / min(1, abs(factor))
        result = agreement(
            "linearity", trial, got, trial.got[0], cause, recompiled=False, floor=floor
        )
        if result.findings:
            return result
    return Certificate()


def _headroom(trial: Trial) -> int:
    """Half the orders of magnitude between the data and the limits of its dtypes."""
    function = trial.subject.function.jaxpr
    dtypes = {leaf.dtype for leaf in (*trial.inputs.leaves, *trial.outputs.leaves)}
    dtypes |= jaxprs.produced_dtypes(function) if function else set()
    limit = min(jnp.finfo(dtype).maxexp for dtype in dtypes)
    sizes = [
        size
        for layout, vector in (
            (trial.inputs, trial.x),
            (trial.inputs, trial.got[0]),
            (trial.outputs, trial.true_values),
        )
        for leaf in layout
        if (size := largest(vector[leaf.span]))
    ]
    extreme = np.abs(np.log2(sizes or [1])).max()
    return int(max(0, (limit - extreme) / 2))
