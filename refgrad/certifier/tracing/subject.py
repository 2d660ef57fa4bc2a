"""The function under test and its rule, as the user runs them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from refgrad.certifier.tracing import devices, jaxprs
from refgrad.certifier.tracing.arguments import Arguments
from refgrad.certifier.tracing.failures import Hidden, Raised, users_code
from refgrad.certifier.tracing.layout import Layout
from refgrad.certifier.tracing.opening import opened
from refgrad.certifier.tracing.program import NEEDS_VALUES, Flat, UsersProgram, with_pullback
from refgrad.core import rule_of

UNTRACEABLE = Hidden("it needs concrete values, so it cannot be traced")


class Traced:
    """A function of the subject's arguments, in the user's dtypes and settings."""

    def __init__(self, subject: Subject, fn: Callable[..., Any], role: str) -> None:
        self.subject, self.role = subject, role
        paths: dict[str, bool] = {}
        self.function = self.unjitted = subject.arguments.flatten(fn, paths)
        self.jaxpr: Jaxpr | None = None
        types: list[Any]
        with self.must_run(), users_code(), subject.on_device():
            try:
                jitted = jax.jit(self.function)
                self.jaxpr = jitted.trace(*subject.example).jaxpr
                self.function, types = jitted, self.jaxpr.out_avals
            except NEEDS_VALUES:
                results = self.function(*jax.tree.map(jnp.asarray, subject.example))
                types = [jax.typeof(y) for y in results]
        if not types:
            raise ValueError(f"nothing to differentiate: the {role} returns no float array")
        self.layout = Layout([(None, "result", path) for path in paths if paths[path]], types)
        self.integer_paths = [path for path in paths if not paths[path]]
        self._with_integers = subject.arguments.with_integers(fn)

    @contextmanager
    def must_run(self) -> Iterator[None]:
        """A function that raises at the chosen point is wrong use, and no verdict on its rule."""
        try:
            yield
        except Raised as error:
            raise ValueError(f"the {self.role} raised {error}") from error.__cause__

    @cached_property
    def opened(self) -> Jaxpr | Hidden:
        return opened(self.jaxpr, self.subject.device) if self.jaxpr else UNTRACEABLE

    @cached_property
    def forward(self) -> UsersProgram:
        return UsersProgram(self.function, self.subject.example, self.subject.on_device)

    @cached_property
    def integers(self) -> UsersProgram:
        subject = self.subject
        return UsersProgram(
            lambda *args: self._with_integers(*args)[1], subject.example, subject.on_device
        )

    @cached_property
    def integers_under_differentiation(self) -> UsersProgram:
        def integers(variables: list, constants: list) -> list:
            return jax.vjp(lambda xs: self._with_integers(xs, constants), variables, has_aux=True)[
                2
            ]

        return UsersProgram(integers, self.subject.example, self.subject.on_device)

    @cached_property
    def coarsest(self) -> float:
        """The relative spacing of the coarsest rounding that is seen on the way to any result."""
        seen, platform = self.opened or self.jaxpr, self.subject.device.platform
        inner = devices.coarsest_spacing(seen, platform) if seen else 0.0
        return max(inner, *(y.eps for y in self.layout.leaves))

    @cached_property
    def dtypes(self) -> set[np.dtype]:
        """The float dtypes of its arguments, of its results, and of all that is seen between."""
        seen = self.opened or self.jaxpr
        ends = {leaf.dtype for leaf in (*self.subject.inputs.leaves, *self.layout.leaves)}
        return ends | (jaxprs.produced_dtypes(seen) if seen else set())


class Subject:
    """`function` is judged against the gradient of `truth` and the values of `reference`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple,
        *,
        reference: Callable[..., Any] | None = None,
        surrogate: Callable[..., Any] | None = None,
        argnums: int | Sequence[int] | None = None,
        backend: str | None = None,
    ) -> None:
        for given in (fn, reference or fn, surrogate or fn):
            if not callable(given):
                raise TypeError(f"a function must be callable, not a {type(given).__name__}")
        if (rule := rule_of(fn)) and not reference:  # its kernel is no oracle for itself
            reference = rule.specification
        self.device = devices.device_for(backend)
        devices.host()
        try:
            self._trace(fn, args, argnums, nested_floats=True)
            if self.function.jaxpr is None or self._refuses_nested_floats():
                self._trace(fn, args, argnums, nested_floats=False)
        except ValueError as error:
            try:
                self._trace(fn, args, argnums, nested_floats=False)
            except ValueError:
                raise error from error.__cause__
        self.outputs = self.function.layout
        self.reference = reference and self._counterpart(reference, "reference")
        self.surrogate = surrogate and self._counterpart(surrogate, "surrogate")
        self.truth: Traced = self.surrogate or self.reference or self.function

    def _trace(self, fn: Callable[..., Any], args: tuple, argnums: Any, **options: bool) -> None:
        self.arguments = Arguments(fn, args, argnums, **options)
        self.inputs = self.arguments.layout
        self.example = self.arguments.split(args)
        self.function = Traced(self, fn, "function")

    def _refuses_nested_floats(self) -> bool:
        """A module's float may be a setting that has no gradient, such as a pool's `-inf`."""
        if not any(leaf.weak and leaf.path for leaf in self.inputs.leaves):
            return False
        results = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in self.function.layout.leaves]
        try:
            with users_code(), self.on_device():
                jax.eval_shape(with_pullback(self.function.function), *self.example, results)
        except Raised:
            return not all(leaf.weak and leaf.path for leaf in self.inputs.leaves)
        return False

    def _counterpart(self, fn: Callable[..., Any], role: str) -> Traced:
        traced = Traced(self, fn, role)
        theirs, ours = ([y.shape for y in t.layout.leaves] for t in (traced, self.function))
        if theirs != ours or traced.layout.size != self.outputs.size:
            raise ValueError(
                f"the {role} returns {_types(traced.layout)}, "
                f"but the function returns {_types(self.outputs)}"
            )
        return traced

    @contextmanager
    def on_device(self) -> Iterator[None]:
        with jax.default_device(self.device), devices.unguarded():
            yield

    @property
    def pullback_example(self) -> tuple[list, list, list]:
        """Variables, constants, and the types of the cotangents."""
        return *self.example, [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in self.outputs.leaves]

    @cached_property
    def rule(self) -> UsersProgram:
        """The rule as its user runs it: their dtypes, settings, backend and compiler options.

        It gives the value under differentiation, the cotangents, and the plain value.
        """

        def program(function: Flat) -> UsersProgram:
            def pullback(variables: list, constants: list, cotangents: list) -> tuple[list, ...]:
                pulled = with_pullback(function)(variables, constants, cotangents)
                return *pulled, function(variables, constants)

            return UsersProgram(pullback, self.pullback_example, self.on_device)

        # JAX cannot differentiate all that it can jit, such as a rule that names an axis.
        with suppress(Raised):
            if (compiled := program(self.function.function)).jaxpr:
                return compiled
        return program(self.function.unjitted)

    @cached_property
    def opened_rule(self) -> Jaxpr | Hidden:
        """From variables, constants and cotangents to the variables' cotangents."""
        count = len(self.outputs.leaves)
        return self._opened(slice(count, -count))

    @cached_property
    def opened_fwd(self) -> Jaxpr | Hidden:
        """From the same to the value under differentiation."""
        return self._opened(slice(len(self.outputs.leaves)))

    def _opened(self, results: slice) -> Jaxpr | Hidden:
        return opened(self.rule.jaxpr, self.device, results) if self.rule.jaxpr else UNTRACEABLE

    @cached_property
    def backward_has_solver(self) -> bool:
        if self.rule.jaxpr is None or not jaxprs.has_solver(self.rule.jaxpr):
            return False

        def pull(variables: list, constants: list) -> Any:
            return jax.vjp(lambda xs: self.function.function(xs, constants), variables)[1]

        with self.on_device():
            saved = jax.eval_shape(pull, *self.example)
            backward = jax.make_jaxpr(lambda pull, g: pull(g))(saved, self.pullback_example[2])
        return jaxprs.has_solver(backward)


def _types(layout: Layout) -> str:
    return ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in layout.leaves)
