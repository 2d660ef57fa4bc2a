"""Rewrites a program as plain arithmetic on arrays, which is all that the oracles then meet.

Custom rules give way to their primals, kernels and meshes become loops and batches, refs become
values, and of the branches for several platforms only the one that is taken stays.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from refgrad.certifier.tracing import devices, jaxprs, kernels, meshes
from refgrad.certifier.tracing.failures import Hidden, Opaque
from refgrad.certifier.tracing.refs import View, unset
from refgrad.core.walker import CALLS, CUSTOM_RULES, Cell, Walker, cells_in

FOREIGN = {"pure_callback", "io_callback", "ffi_call", "buffer_callback"}
WITH_A_PLAIN_BODY = {"reduce", "reduce_window", "select_and_scatter"}
# These say where or when a value is computed, and not what it is.
PASSIVE = {
    "debug_barrier_p", "debug_callback", "debug_print", "delay", "device_put", "dma_wait",
    "free_ref", "layout_constraint", "max_contiguous", "multiple_of", "name",
    "pvary", "reshard", "semaphore_signal", "semaphore_wait",
    "sharding_constraint", "trace_value",
}  # fmt: skip
KERNEL = "kernel"  # on the name stack, of what comes from a Pallas kernel
SHARDINGS = {"sharding", "out_sharding"}


def opened(
    jaxpr: Jaxpr,
    device: Any,
    results: slice = slice(None),
    *,
    keep_stops: bool = False,
    located: bool = False,
) -> Jaxpr | Hidden:
    """The chosen results of `jaxpr` as `device` computes them, or what hides them.

    If `located`, each equation keeps the lines and the name stack of those that it came from.
    """
    walker = (_Located if located else _Opening)(devices.platform_name(device), keep_stops)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jaxpr.in_avals]  # type: ignore[attr-defined]
    try:
        with devices.on_host(x64=jax.config.jax_enable_x64):  # type: ignore[attr-defined]
            return jax.make_jaxpr(lambda *args: _seen(walker.run(jaxpr, args)[results]))(*types)
    except Opaque as obstacle:
        return Hidden(f"it uses {obstacle}")


def taken(platform: str, platforms: Sequence[Sequence[str] | None]) -> int:
    """Which branch of a `lax.platform_dependent` runs."""
    return next(i for i, names in enumerate(platforms) if not names or platform in names)


def _seen(values: Sequence[Any]) -> list[Any]:
    for x in values:
        if isinstance(x := x.value if isinstance(x, Cell) else x, Hidden):
            raise Opaque(x.reason)
    return list(values)


@dataclass(frozen=True)
class _Opening(Walker):
    platform: str
    keep_stops: bool
    place: kernels.Place | None = None

    def constant(self, x: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return Cell(devices.to_host(x[...])) if isinstance(x, jax.Ref) else devices.to_host(x)

    def step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        """What is hidden hides only the values that depend on it."""
        if eqn.primitive.name in CALLS:
            overridden = self.keep_stops and eqn.primitive.name in CUSTOM_RULES
            return Walker.step(replace(self, keep_stops=False) if overridden else self, eqn, inputs)
        if eqn.primitive.name == "call_hi_primitive":
            return self.run(self._expansion(eqn), inputs)
        if platforms := eqn.params.get("branches_platforms"):
            return self.run(eqn.params["branches"][taken(self.platform, platforms)], inputs[1:])
        try:
            return super().step(eqn, _seen(inputs))
        except Opaque as obstacle:
            for cell in cells_in(inputs):
                cell.value = Hidden(str(obstacle))
            return [Hidden(str(obstacle))] * len(eqn.outvars)

    def inside(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        outputs = self.run(jaxpr, args)
        _seen(args)
        return _seen(outputs)

    body = inside

    def scan(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if cells_in(list(eqn.params["ft_in"].update(inputs).unpack()[-1])):
            raise Opaque("a scan over a ref")
        return super().scan(eqn, inputs)

    def parameter(self, key: str, value: Any) -> Any:
        return None if key in SHARDINGS else super().parameter(key, value)

    def primitive(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in PASSIVE or (name == "stop_gradient" and not self.keep_stops):
            return inputs[: len(eqn.outvars)]
        if cells_in(inputs) or name in ("new_ref", "empty_ref", "run_scoped", "run_state"):
            return self._on_refs(eqn, inputs)
        match name:
            case "platform_index":
                return [np.int32(taken(self.platform, params["platforms"]))]
            case "pallas_call":
                return kernels.run_grid(
                    eqn, inputs, lambda place, *call: replace(self, place=place).inside(*call)
                )
            case "custom_linear_solve":
                # Its transpose is a rule like any other.
                lengths = params["const_lengths"]
                constants = inputs[lengths.matvec + lengths.vecmat :][: lengths.solve]
                return self.inside(params["jaxprs"].solve, [*constants, *inputs[sum(lengths) :]])
            case "shard_map":
                return meshes.run_shards(eqn, inputs, lambda *xs: self.inside(params["jaxpr"], xs))
            case "psum_invariant":
                return [lax.psum(inputs[0], params["axes"])]
            case "all_gather_invariant":
                axis, tiled = params["all_gather_dimension"], params["tiled"]
                return [lax.all_gather(inputs[0], params["axis_name"], axis=axis, tiled=tiled)]
            case "reciprocal":
                return [1 / inputs[0]]
            case "roll" if params["stride"] is None:
                return [jnp.roll(inputs[0], inputs[1], params["axis"])]
            case "broadcast_to":
                return [jnp.broadcast_to(inputs[0], params["shape"])]
            case "program_id" if self.place:
                return [self.place.indices[params["axis"]]]
            case "num_programs" if self.place:
                return [np.int32(self.place.sizes[params["axis"]])]
        # A rule could survive in a body that is not understood, or as a primitive's own, and then
        # it would certify itself.
        understood = name in WITH_A_PLAIN_BODY or name.startswith("scatter")
        if name in FOREIGN or (any(True for _ in jaxprs_in_params(params)) and not understood):
            raise Opaque(name)
        if name not in kernels.PORTABLE and not jaxprs.is_jaxs_own(eqn.primitive):
            raise Opaque(f"the primitive {name}")
        if self.place and name not in kernels.PORTABLE:
            raise Opaque(f"{name} in a kernel")
        return super().primitive(eqn, inputs)

    def _on_refs(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        params = eqn.params
        match eqn.primitive.name, inputs:
            case "new_ref", [value]:
                return [Cell(value)]
            case "empty_ref", []:
                return [Cell(unset(eqn.outvars[0].aval))]
            case "freeze", [ref]:
                return [ref.value]
            case "get", [ref, *indices]:
                return [View.of(ref, params["tree"].unflatten(indices)).read()]
            case "swap", [ref, value, *indices]:
                return [View.of(ref, params["tree"].unflatten(indices)).swap(value)]
            case "addupdate", [ref, value, *indices]:
                View.of(ref, params["tree"].unflatten(indices)).write(value, add=True)
                return []
            case "masked_load", _:
                ref, transforms, mask, other = params["args_tree"].unflatten(inputs)
                value = View.of(ref, transforms, mask).read()
                return [
                    value if other is None else jnp.where(mask, value, other.astype(value.dtype))
                ]
            case "masked_swap", _:
                ref, transforms, value, mask = params["args_tree"].unflatten(inputs)
                return [View.of(ref, transforms, mask).swap(value)]
            case "dma_start", _:
                source, target, *_, device = params["tree"].unflatten(inputs)
                if device is not None:
                    raise Opaque("a copy between devices")
                View.of(target).write(View.of(source).read(), add=params["add"])
                return []
            case "run_scoped", _:
                body = params["jaxpr"]
                scoped = [Cell(unset(var.aval)) for var in body.invars]
                return self.inside(body, [*inputs, *scoped])
            case "run_state", _:
                cells = [x if isinstance(x, Cell) else Cell(x) for x in inputs]
                self.inside(params["jaxpr"], cells)
                return [cell.value for cell in cells]
        raise Opaque(eqn.primitive.name)

    def _expansion(self, eqn: JaxprEqn) -> Jaxpr:
        """What a high-level primitive computes. Its own derivative is a rule like any other."""
        (primitive,) = eqn.params.values()
        expand = jax.make_jaxpr(lambda *xs: primitive.expand(*primitive.in_tree.unflatten(xs)))
        return expand(*(var.aval for var in eqn.invars))


class _Located(_Opening):
    def step(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        own, outer = eqn.source_info, source_info_util.current()
        frames = own.traceback + outer.traceback if own.traceback else outer.traceback
        names = outer.name_stack + own.name_stack
        names = names.transform(KERNEL) if eqn.primitive.name == "pallas_call" else names
        with source_info_util.user_context(frames, name_stack=names):
            return super().step(eqn, inputs)
