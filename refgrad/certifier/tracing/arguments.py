"""Sorts a user's arguments into what is differentiated, what is only traced, and the rest."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from refgrad.certifier.tracing.devices import to_host, unguarded
from refgrad.certifier.tracing.layout import Layout
from refgrad.certifier.tracing.program import Flat
from refgrad.core.dtypes import is_inexact
from refgrad.core.partition import is_array


class Arguments:
    """`variables` are differentiated, `constants` are other arrays, and other leaves are static.

    A Python float is a variable, as for `jax.grad`. Inside a pytree it may be a module's setting,
    so there it is one only if `nested_floats`. Unless `argnums` asks for it, an array with a NaN
    after the first argument is `padded` data, and a constant.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple,
        argnums: int | Sequence[int] | None,
        nested_floats: bool,
    ) -> None:
        if not isinstance(args, tuple):
            raise TypeError(
                f"args must be a tuple of the function's arguments, not a {type(args).__name__}; "
                "for one argument, write (x,)"
            )
        chosen = _positions(argnums, len(args))
        names = _parameter_names(fn, len(args))
        entries, self.structure = jax.tree.flatten_with_path(args)
        self.leaves = [x for _, x in entries]
        self.variables, self.constants, labels = [], [], []
        names_of, padded = {}, []
        for slot, ((first, *path), x) in enumerate(entries):
            if isinstance(x, jax.core.Tracer):
                raise TypeError("certify needs concrete arguments: call it outside jit and vmap")
            scalar = type(x) in (float, complex) and (nested_floats or not path)
            label = first.idx, names[first.idx], jax.tree_util.keystr(tuple(path))
            names_of[slot], is_float = "".join(label[1:]), is_array(x) and is_inexact(x)
            if argnums is None and first.idx and is_float and np.isnan(_on_host(x)).any():
                self.constants.append(slot)
                padded.append(names_of[slot])
            elif first.idx in chosen and (scalar or is_float):
                self.variables.append(slot)
                labels.append(label)
            elif is_array(x):
                self.constants.append(slot)
        if not labels:
            raise ValueError("nothing to differentiate: no chosen argument holds a float")
        if argnums is not None and (idle := set(chosen) - {argnum for argnum, _, _ in labels}):
            raise ValueError(f"argnums names argument {min(idle)}, which holds no float")
        self.names = [names_of[slot] for slot in self.variables + self.constants]
        self.padded = tuple(padded)
        self.layout = Layout(labels, [jax.typeof(self.leaves[slot]) for slot in self.variables])

    def split(self, args: tuple) -> tuple[list[Any], list[Any]]:
        """The variables in `args` and the constants, on the host."""
        leaves = self._alike(args)
        variables = [
            leaf.given(_on_host(leaves[i])) for leaf, i in zip(self.layout.leaves, self.variables)
        ]
        for leaf, x in zip(self.layout.leaves, variables):
            if (missing := np.isnan(x)).any():
                index = tuple(np.argwhere(missing)[0].tolist())
                raise ValueError(
                    f"{leaf} is NaN at {index}, where it has no gradient. If it is padded data, "
                    "choose the arguments to differentiate with argnums="
                )
        return variables, [_on_host(leaves[slot]) for slot in self.constants]

    def _alike(self, args: tuple) -> list[Any]:
        """The leaves of `args`, which must fit what was traced: another call is not checked."""
        entries, structure = jax.tree.flatten_with_path(args)
        if structure != self.structure:  # type: ignore[operator]
            raise TypeError(f"args must have the structure {self.structure}, not {structure}")
        traced = {*self.variables, *self.constants}
        for slot, ((path, x), first) in enumerate(zip(entries, self.leaves)):
            given, wanted = (_type(x), _type(first)) if slot in traced else (x, first)
            if given is not wanted and (is_array(given) or given != wanted):
                raise TypeError(
                    f"args{jax.tree_util.keystr(path)} is {given}, "
                    f"but this Certifier was made for {wanted}"
                )
        return [x for _, x in entries]

    def join(self, variables: Sequence[Any], constants: Sequence[Any]) -> tuple:
        leaves = list(self.leaves)
        for slot, x in zip(self.variables + self.constants, [*variables, *constants], strict=True):
            leaves[slot] = x
        return jax.tree.unflatten(self.structure, leaves)

    def flatten(self, fn: Callable[..., Any], paths: dict[str, bool]) -> Flat:
        """`fn` from variables and constants to its float results. `paths` gets those of all its
        numeric results, and whether each is a float."""

        def flat(variables: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
            results = jax.tree.leaves_with_path(fn(*self.join(variables, constants)))
            numeric = ((p, y) for p, y in results if is_inexact(y) or is_discrete(y))
            paths.update((jax.tree_util.keystr(path), is_inexact(y)) for path, y in numeric)
            return [y for _, y in results if is_inexact(y)]

        return flat

    def with_integers(self, fn: Callable[..., Any]) -> Callable[[list, list], tuple[list, list]]:
        """`fn` from variables and constants to its float results, and its integer ones."""

        def both(variables: list, constants: list) -> tuple[list, list]:
            results = jax.tree.leaves(fn(*self.join(variables, constants)))
            return list(filter(is_inexact, results)), list(filter(is_discrete, results))

        return both


def is_discrete(x: Any) -> bool:
    return is_array(x) and (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer))


def _type(x: Any) -> str:
    like = jax.typeof(x)
    return f"{like.dtype}{list(like.shape)}"


def _on_host(x: Any) -> Any:
    """`x` as JAX would take it under the user's x64 setting."""
    with jax.set_mesh(None), unguarded():
        x = to_host(x) if is_array(x) else np.asarray(x)
    return np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)) if isinstance(x, np.ndarray) else x


def _positions(argnums: int | Sequence[int] | None, count: int) -> Sequence[int]:
    if argnums is None:
        return range(count)
    positions = [argnums] if isinstance(argnums, int | np.integer) else list(argnums)
    if any(not -count <= position < count for position in positions):
        raise ValueError(f"argnums={argnums} is out of range for {count} arguments")
    return [position % count for position in positions]


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(
            inspect.signature(fn, annotation_format=Format.STRING).parameters.values()
        )
    except ValueError:  # some built-in callables have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"args[{i}]" for i in range(len(names), count)]
