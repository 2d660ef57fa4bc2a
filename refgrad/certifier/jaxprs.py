"""All that the certifier knows about jaxprs: how to inspect them, strip them and widen them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params

from refgrad.certifier import slopes
from refgrad.core.dtypes import is_complex, is_inexact

CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call", "linear_call"}
CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "custom_vmap_call", *CUSTOM_RULES}
CONTROL_FLOW = {"scan", "while", "cond", "custom_linear_solve", "reduce", "reduce_window"}
FOREIGN = {"pure_callback", "io_callback", "ffi_call", "buffer_callback"}
DEBUGGING = {"debug_callback", "debug_print"}
PLACEMENT = {"device_put", "sharding_constraint", "optimization_barrier"}
BITWISE = {"bitcast_convert_type", "nextafter", "random_gamma"}  # other functions if widened
EXACT = {
    "abs", "broadcast_in_dim", "ceil", "clamp", "concatenate", "conj", "convert_element_type",
    "copy", "cummax", "cummin", "dynamic_slice", "dynamic_update_slice", "floor", "gather", "imag",
    "iota", "max", "min", "neg", "pad", "real", "reduce_max", "reduce_min", "reduce_window_max",
    "reduce_window_min", "reshape", "rev", "round", "scatter", "scatter-max", "scatter-min",
    "select_n", "sign", "slice", "sort", "split", "squeeze", "stack", "stop_gradient", "tile",
    "top_k", "transpose", "unstack", *CONTROL_FLOW,
}  # fmt: skip


LONGEST_LOOP = 2**20


def equations(jaxpr: Any, stop_at: set[str] | None = None) -> Iterator[JaxprEqn]:
    """Every equation, nested ones included, except those inside the primitives `stop_at`."""
    for eqn in jaxpr.eqns:
        yield eqn
        if not stop_at or eqn.primitive.name not in stop_at:
            for inner in jaxprs_in_params(eqn.params):
                yield from equations(inner, stop_at)


def body_of(jaxpr: Any) -> Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def callee(eqn: JaxprEqn) -> Any:
    """The jaxpr that one of the `CALLS` runs."""
    return next(filter(_is_jaxpr, eqn.params.values()))


def value_of(literal: Any) -> np.ndarray:
    return np.asarray(literal.val, literal.aval.dtype)


def opaque_primitive(jaxpr: ClosedJaxpr) -> str | None:
    """The first primitive that cannot be seen through.

    An unknown primitive with a body is one: a custom rule could survive in it and certify itself.
    """
    for eqn in equations(jaxpr):
        name = eqn.primitive.name
        known = name in CALLS or name in CONTROL_FLOW or name.startswith("scatter")
        has_body = any(True for _ in jaxprs_in_params(eqn.params))
        if name in FOREIGN or "hi_primitive" in name or (has_body and not known):
            return name
    return None


def stops_gradient(jaxpr: ClosedJaxpr) -> bool:
    """Whether a `stop_gradient` stands where no custom rule overrides it."""
    return any(e.primitive.name == "stop_gradient" for e in equations(jaxpr, CUSTOM_RULES))


def has_loop(jaxpr: ClosedJaxpr) -> bool:
    return any(eqn.primitive.name == "while" for eqn in equations(jaxpr))


def reads_bits(jaxpr: ClosedJaxpr) -> bool:
    """Whether a float is read as bits, which keep their own precision when it is widened."""
    casts = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "bitcast_convert_type")
    return any(is_inexact(eqn.invars[0].aval) for eqn in casts)


def sees_symbolic_zeros(jaxpr: ClosedJaxpr) -> bool:
    return any(eqn.params.get("symbolic_zeros") for eqn in equations(jaxpr))


def produced_dtypes(
    jaxpr: ClosedJaxpr, among: Callable[[Any], Iterator[JaxprEqn]] = equations
) -> set[np.dtype]:
    avals: Iterator[Any] = (var.aval for eqn in among(jaxpr) for var in eqn.outvars)
    return {aval.dtype for aval in avals if is_inexact(aval) and not aval.weak_type}


def roundings(jaxpr: Any) -> Iterator[JaxprEqn]:
    """The equations that may round, of those that the results depend on."""
    body = body_of(jaxpr)
    needed = set(map(id, body.outvars))
    for eqn in reversed(body.eqns):
        if eqn.effects or needed.intersection(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            if _rounds(eqn):
                yield eqn
            for inner in jaxprs_in_params(eqn.params):
                yield from roundings(inner)


def _rounds(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name != "convert_element_type":
        return name == "iota" or name not in EXACT | CALLS
    source: Any = eqn.invars[0].aval
    return not np.can_cast(source.dtype, eqn.params["new_dtype"])


def wide(dtype: Any) -> Any:
    """float64 for a float, complex128 for a complex dtype, and any other as it is."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


@dataclass(frozen=True)
class Stripped:
    """Calls a jaxpr with each custom rule replaced by its primal, and no `stop_gradient`."""

    jaxpr: ClosedJaxpr
    keep_stops: bool = False

    def __call__(self, *args: Any) -> list[Any]:
        return self.run(self.jaxpr, args)

    def dtype(self, dtype: Any) -> Any:
        return dtype

    def apply(self, eqn: JaxprEqn, inputs: list[Any], params: dict[str, Any]) -> Any:
        return eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))

    def finish(self, eqn: JaxprEqn, output: Array, original: Any) -> Array:
        """A hook on each float that an equation produces; `original` is its type in the jaxpr."""
        return output

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        body = body_of(jaxpr)
        constants = [self._constant(c) for c in getattr(jaxpr, "consts", ())]
        values = dict(zip([*body.constvars, *body.invars], [*constants, *args], strict=True))

        def read(var: Any) -> Any:
            return self._constant(value_of(var)) if isinstance(var, Literal) else values[var]

        for eqn in body.eqns:
            values.update(zip(eqn.outvars, self._step(eqn, [read(v) for v in eqn.invars])))
        return [read(var) for var in body.outvars]

    def _constant(self, x: Any) -> Any:
        if isinstance(x, jax.core.Tracer) or jnp.issubdtype(x.dtype, jax.dtypes.extended):
            return x
        return np.asarray(x).astype(self.dtype(x.dtype))

    def _step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in CALLS:
            return self.run(callee(eqn), inputs)
        if name in DEBUGGING or name in PLACEMENT:
            return inputs[: len(eqn.outvars)]
        if name == "stop_gradient" and not self.keep_stops:
            return inputs
        params = {key: self._parameter(value) for key, value in eqn.params.items()}
        outputs = self.apply(eqn, inputs, params)
        outputs = outputs if eqn.primitive.multiple_results else [outputs]
        return [
            self.finish(eqn, y, var.aval) if is_inexact(y) else y
            for y, var in zip(outputs, eqn.outvars)
        ]

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return self.dtype(value)
        if isinstance(value, tuple) and any(map(_is_jaxpr, value)):
            rewritten = [self._parameter(item) for item in value]
            return type(value)(*rewritten) if hasattr(value, "_fields") else tuple(rewritten)
        if not _is_jaxpr(value):
            return value
        avals = value.in_avals if isinstance(value, ClosedJaxpr) else [v.aval for v in value.invars]
        types = [jax.ShapeDtypeStruct(a.shape, self.dtype(a.dtype)) for a in avals]
        body = jax.make_jaxpr(lambda *args: self.run(value, args))(*types)
        return body if isinstance(value, ClosedJaxpr) else body.jaxpr


class Widened(Stripped):
    """`Stripped`, with every float in double precision. Needs x64."""

    def dtype(self, dtype: Any) -> Any:
        return wide(dtype)

    def apply(self, eqn: JaxprEqn, inputs: list[Any], params: dict[str, Any]) -> Any:
        name = eqn.primitive.name
        if name == "reduce_precision":
            return inputs[0]
        if name in slopes.ON_REALS and jnp.issubdtype(inputs[0].dtype, jnp.floating):
            return slopes.ON_REALS[name](*inputs, **params)
        if name == "while":
            return _bounded_loop(inputs, **params)
        if name in BITWISE:
            originals: list[Any] = [var.aval for var in eqn.invars]
            narrow = [
                lax.convert_element_type(x, like.dtype) if is_inexact(like) else x
                for x, like in zip(inputs, originals)
            ]
            bits = super().apply(eqn, narrow, eqn.params)
            return bits.astype(wide(bits.dtype))
        if "precision" in params:
            params = params | {"precision": None}
        return super().apply(eqn, inputs, params)


class WidenedInRange(Widened):
    """`Widened`, except that it overflows where the original would."""

    def finish(self, eqn: JaxprEqn, output: Array, original: Any) -> Array:
        if eqn.primitive.name in EXACT - {"convert_element_type"} or is_complex(output):
            return output
        limit = float(jnp.finfo(original.dtype).max)
        return jnp.where(jnp.abs(output) > limit, output * np.inf, output)


@dataclass(frozen=True)
class Jittered(Widened):
    """`Widened`, with each inexact result off by a relative error of about `amplitude`.

    As in real rounding, the error is a function of the value, so equal values stay equal.
    """

    amplitude: float = 0.0

    def finish(self, eqn: JaxprEqn, output: Array, original: Any) -> Array:
        if eqn.primitive.name in EXACT:
            return output
        bits = lax.bitcast_convert_type(output.real, np.uint64)
        mixed = (bits ^ (bits >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
        uniform = (mixed >> np.uint64(40)).astype(np.float64) / 2**24 - 0.5
        return output * (1 + self.amplitude * (uniform + jnp.copysign(0.5, uniform)))


def _bounded_loop(
    inputs: list[Any], cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
) -> list[Any]:
    """A `while` that gives NaN rather than hang, as it might away from the chosen point."""
    test = partial(jaxpr_as_fun(cond_jaxpr), *inputs[:cond_nconsts])
    step = partial(jaxpr_as_fun(body_jaxpr), *inputs[cond_nconsts:][:body_nconsts])

    def advance(state: tuple[Any, list]) -> tuple[Any, list]:
        count, carry = state
        (going,) = test(*carry)  # under vmap, one flag a member

        def kept(new: Any, old: Any) -> Any:
            return lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)

        return count + 1, list(map(kept, step(*carry), carry)) if going.ndim else step(*carry)

    count, carry = lax.while_loop(
        lambda state: jnp.any(test(*state[1])[0]) & (state[0] < LONGEST_LOOP),
        advance,
        (0, inputs[cond_nconsts + body_nconsts :]),
    )
    return [jnp.where(count < LONGEST_LOOP, x, np.nan) if is_inexact(x) else x for x in carry]


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)
