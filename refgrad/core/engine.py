"""The engine: everything that would otherwise be repeated in every rule."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from refgrad.core import sharding
from refgrad.core.broadcasting import sum_to
from refgrad.core.dtypes import accumulator, as_array, converted, is_complex, is_inexact, widened
from refgrad.core.op import Op, Role
from refgrad.core.types import Shaped, Static

Arrays = dict[str, Any]  # a pytree of arrays for each parameter's name
Kernel = Callable[..., tuple[Any, Any]]  # gives the result, and what the rule will need


class Call:
    """One traced call of an op."""

    def __init__(self, op: Op, arguments: dict[str, Any]) -> None:
        self.op = op
        self.operands = [name for name, role in op.roles.items() if role is Role.OPERAND]
        options = {n: x for n, x in arguments.items() if op.roles[n] is Role.OPTION}
        self.options = {n: _without_dtypes(x) for n, x in options.items()}
        self.options |= {n: x.value for n, x in arguments.items() if isinstance(x, Static)}
        arrays = {n: x for n, x in arguments.items() if op.roles[n] is not Role.OPTION}
        self.arrays = sharding.varying_alike(jax.tree.map(jnp.asarray, arrays))
        self.types = jax.tree.map(jax.typeof, self.arrays)

    def specified(self) -> Any:
        """The op's own forward, in the dtypes that its kernel would see."""
        return self._run(lambda arrays: self._narrowed(self._plain(self._working(arrays)), arrays))

    def ruled(
        self,
        kernel: Kernel | None,
        backward: Callable[..., Any],
        needs: dict[str, bool],
        symbolic_zeros: bool = False,
    ) -> Any:
        self.kernel, self.backward, self.needs = kernel, backward, needs

        def primal(arrays: Arrays) -> Any:
            return self._fwd(arrays, differentiated=False)[0]

        primal.__name__ = self.op.name  # by which a jaxpr, and so a report, knows the rule
        function = jax.custom_vjp(primal)
        if symbolic_zeros:
            function.defvjp(self._symbolic_fwd, self._symbolic_bwd, symbolic_zeros=True)
        else:
            function.defvjp(self._fwd, self._bwd)
        return self._run(function)

    def _run(self, function: Callable[[Arrays], Any]) -> Any:
        arrays = self.arrays
        del self.arrays  # JAX keeps the methods below, which must not keep tracers alive
        operands = jax.tree.leaves([arrays[name] for name in self.operands])
        if not any(map(is_inexact, operands)):
            return self._plain(arrays)
        if self.op.promote:
            self.common_type = jax.dtypes.result_type(*operands, return_weak_type_flag=True)
        return sharding.automatically(function, arrays, like=self._plain_promoted)

    def _fwd(self, arrays: Arrays, differentiated: bool = True) -> tuple[Any, Arrays]:
        working, saved = self._working(arrays), None
        if self.kernel:
            available: Arrays = {"differentiated": differentiated} | working | self.options
            wanted = inspect.signature(self.kernel).parameters
            result, saved = self.kernel(**{name: available[name] for name in wanted})
        else:
            result = self._plain(working)
        self.shapes = jax.tree.map(lambda x: Shaped(x.shape, x.dtype), working | {"result": result})
        available = arrays | {"result": result, "saved": saved}
        kept = {name: x for name, x in available.items() if self.needs.get(name)}
        return self._narrowed(result, arrays), kept

    def _bwd(self, kept: Arrays, g: Any) -> tuple[Arrays]:
        kept, g = jax.tree.map(as_array, (kept, g))
        available = kept | self._working({n: kept[n] for n in self.types if n in kept})
        available = self.shapes | available | self.options
        wanted = {name: available[name] for name in self.needs}
        cotangents = self.backward(jax.tree.map(widened, g) if self.op.widen else g, **wanted)
        if len(self.operands) == 1:
            cotangents = (cotangents,)
        elif not isinstance(cotangents, tuple) or len(cotangents) != len(self.operands):
            raise TypeError(
                f"the rule of {self.op.name} must return a tuple with a cotangent for each of "
                f"{', '.join(self.operands)}"
            )
        given = dict(zip(self.operands, cotangents))
        return ({name: _fitted(given.get(name), like) for name, like in self.types.items()},)

    def _symbolic_fwd(self, arrays: Arrays) -> tuple[Any, Arrays]:
        return self._fwd(custom_vjp_primal_tree_values(arrays))

    def _symbolic_bwd(self, kept: Arrays, g: Any) -> tuple[Arrays | None]:
        g = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, g)
        return self._bwd(kept, g) if jax.tree.leaves(g) else (None,)

    def _plain(self, arrays: Arrays) -> Any:
        return self.op.evaluate(arrays | self.options)

    def _plain_promoted(self, arrays: Arrays) -> Any:
        return self._plain(self._promoted(arrays))

    def _promoted(self, arrays: Arrays) -> Arrays:
        if not self.op.promote:
            return arrays
        return self._map_operands(lambda x: converted(x, *self.common_type), arrays)

    def _working(self, arrays: Arrays) -> Arrays:
        """The arrays in the dtypes that the forward and the rule compute in."""
        arrays = self._promoted(arrays)
        return self._map_operands(widened, arrays) if self.op.widen else arrays

    def _map_operands(self, f: Callable[[Array], Array], arrays: Arrays) -> Arrays:
        return {n: jax.tree.map(f, x) if n in self.operands else x for n, x in arrays.items()}

    def _narrowed(self, result: Any, arrays: Arrays) -> Any:
        """`result` in the dtypes that the plain forward gives when nothing is widened."""
        dtypes = [x.dtype for x in jax.tree.leaves([arrays[name] for name in self.operands])]
        if not self.op.widen or all(accumulator(dtype) == dtype for dtype in dtypes):
            return result
        declared = jax.eval_shape(self._plain_promoted, arrays)
        return jax.tree.map(lambda y, like: y.astype(like.dtype), result, declared)


def _without_dtypes(option: Any) -> Any:
    """Python's integers for NumPy's, which would wrap or overflow against an array's size."""
    if type(option) is tuple:
        return tuple(map(_without_dtypes, option))
    return option.item() if isinstance(option, np.integer) else option


def _fitted(cotangent: Any, like: Any) -> Any:
    """A cotangent with the structure, shapes and dtypes of its operand."""
    if cotangent is None or not jax.tree.leaves(like):
        return None
    if isinstance(like, list | tuple):
        return type(like)(_fitted(c, item) for c, item in zip(cotangent, like, strict=True))
    if not is_inexact(like):
        return None
    fitted: Array = jnp.asarray(cotangent)
    if is_complex(fitted) and not is_complex(like):
        fitted = fitted.real
    return sharding.varying_like(sum_to(fitted, like.shape).astype(like.dtype), like)
