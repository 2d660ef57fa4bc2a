"""The function under test, traced once, and the programs that are compiled from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from refgrad.certifier import devices, jaxprs
from refgrad.certifier.arguments import Arguments, Flat
from refgrad.certifier.layout import Layout, Vector
from refgrad.certifier.program import Program
from refgrad.core.dtypes import is_inexact

SMALL = 2**16  # elements, below which an oracle's compile time outweighs its run time
EPS32 = float(np.finfo(np.float32).eps)


def with_pullback(function: Flat) -> Callable[..., tuple[list, list]]:
    """From variables, constants and cotangents to the results and the variables' cotangents."""

    def pullback(variables: list, constants: list, cotangents: list) -> tuple[list, list]:
        results, pull = jax.vjp(lambda xs: function(xs, constants), variables)
        return results, pull([jnp.asarray(g) for g in cotangents])[0]

    return pullback


def residual_bytes(function: Flat, variables: list, constants: list) -> int:
    """The size of what the forward pass keeps for the backward one."""

    def residuals(variables: list, constants: list) -> list:
        return jax.tree.leaves(jax.vjp(lambda xs: function(xs, constants), variables)[1])

    return sum(x.size * x.dtype.itemsize for x in jax.eval_shape(residuals, variables, constants))


class Traced:
    """A function of the subject's arguments, in the user's dtypes and settings."""

    def __init__(self, subject: Subject, fn: Callable[..., Any], role: str) -> None:
        self.subject = subject
        paths: list[str] = []
        self.function = self.unjitted = subject.arguments.flatten(fn, paths)
        self.jaxpr: ClosedJaxpr | None = None
        types: list[Any]
        try:
            with subject.on_device():
                try:
                    jitted = jax.jit(self.function)
                    self.jaxpr = jitted.trace(*subject.example).jaxpr
                    self.function, types = jitted, self.jaxpr.out_avals
                except jax.errors.JAXTypeError, jax.errors.JAXIndexError:
                    results = self.function(*jax.tree.map(jnp.asarray, subject.example))
                    types = [jax.typeof(y) for y in results]
        except Exception as error:
            raise ValueError(f"the {role} raised {type(error).__name__}: {error}") from error
        if not types:
            raise ValueError(f"nothing to differentiate: the {role} returns no float array")
        self.layout = Layout([(None, "result", path) for path in paths], types)

    @cached_property
    def obstacle(self) -> str | None:
        """What hides the function from the oracles that rewrite it, if anything does."""
        if self.jaxpr is None:
            return "it needs concrete values, so it cannot be traced"
        primitive = jaxprs.opaque_primitive(self.jaxpr)
        return primitive and f"it calls {primitive}"

    @cached_property
    def keeps_its_accuracy(self) -> bool:
        """Whether widening leaves it as rough as it was: a loop's tolerance does, and bits do."""
        return self.jaxpr is None or jaxprs.has_loop(self.jaxpr) or jaxprs.reads_bits(self.jaxpr)

    @cached_property
    def forward(self) -> Program:
        return Program(self.function, self.subject.example, self.subject.on_device)

    @cached_property
    def autodiff(self) -> Program | None:
        """The pullback of the rule-free function in float64."""
        return self.rewritten(lambda jaxpr: with_pullback(flat(jaxprs.Widened(jaxpr))))

    @cached_property
    def widened(self) -> Program | None:
        """The function in float64, with the signature of `autodiff` but no use for cotangents."""
        return self.autodiff or self.rewritten(
            lambda jaxpr: lambda xs, constants, _: (jaxprs.Widened(jaxpr)(*xs, *constants), [])
        )

    @cached_property
    def jittered(self) -> Program | None:
        """`autodiff` with simulated rounding errors."""
        if self.autodiff is None or self.autodiff.jaxpr is None:
            return None
        run = jaxprs.Jittered(self.autodiff.jaxpr, amplitude=self.subject.jitter)
        return self.subject.on_host(self.subject.unflattened(run))

    @cached_property
    def autodiff_with_stops(self) -> Program | None:
        return self.rewritten(lambda j: with_pullback(flat(jaxprs.Widened(j, keep_stops=True))))

    @cached_property
    def stripped(self) -> Flat | None:
        """The rule-free function in the user's dtypes, if autodiff can reverse it."""
        if self.jaxpr is None or self.autodiff is None:
            return None
        run, dtypes = jaxprs.Stripped(self.jaxpr), [y.dtype for y in self.subject.outputs.leaves]
        return lambda xs, cs: [jnp.asarray(y, d) for y, d in zip(run(*xs, *cs), dtypes)]

    @cached_property
    def plain_autodiff(self) -> Program | None:
        subject = self.subject
        if self.stripped is None:
            return None
        args = (*subject.example, subject.example_cotangents)
        return Program(with_pullback(self.stripped), args, subject.on_device)

    def rewritten(self, rewrite: Callable[[ClosedJaxpr], Callable[..., Any]]) -> Program | None:
        if self.jaxpr is None or self.obstacle:
            return None
        return self.subject.on_host(rewrite(self.jaxpr))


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
        self.device = devices.device_for(backend)
        try:
            self._trace(fn, args, argnums, nested_floats=True)
            if self.function.jaxpr is None:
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
        arguments = self.arguments = Arguments(fn, args, argnums, **options)
        self.inputs = arguments.layout
        x, constants = arguments.split(args)
        self.example = (self.inputs.narrowed(x), constants)
        self.function = Traced(self, fn, "function")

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
        with jax.default_device(self.device), jax.debug_nans(False), jax.debug_infs(False):
            yield

    @cached_property
    def eps(self) -> Vector:
        """For each input, the relative spacing of the coarsest format its gradient goes through."""
        return self.inputs.spread(lambda x: max(self.output_eps, float(jnp.finfo(x.dtype).eps)))

    @cached_property
    def output_eps(self) -> float:
        seen = self.function.jaxpr
        inner = 0.0 if seen is None else devices.working_eps(seen, self.device.platform)
        return max(inner, devices.coarsest_eps(y.dtype for y in self.outputs.leaves))

    @property
    def jitter(self) -> float:
        """The size of simulated rounding errors, which float64 must be able to show."""
        return max(self.output_eps, EPS32)

    @property
    def example_cotangents(self) -> list[Any]:
        return [np.zeros(y.shape, y.dtype) for y in self.outputs.leaves]

    @cached_property
    def rule(self) -> Program:
        """The rule as its user runs it: their dtypes, settings, backend and compiler options.

        It gives the value under differentiation, the cotangents, and the plain value.
        """

        def program(function: Flat) -> Program:
            def pullback(variables: list, constants: list, cotangents: list) -> tuple[list, ...]:
                pulled = with_pullback(function)(variables, constants, cotangents)
                return *pulled, function(variables, constants)

            return Program(pullback, (*self.example, self.example_cotangents), self.on_device)

        compiled = program(self.function.function)
        return compiled if compiled.jaxpr is not None else program(self.function.unjitted)

    @cached_property
    def backward_has_loop(self) -> bool:
        if self.rule.jaxpr is None or not jaxprs.has_loop(self.rule.jaxpr):
            return False

        def pull(variables: list, constants: list) -> Any:
            return jax.vjp(lambda xs: self.function.function(xs, constants), variables)[1]

        with self.on_device():
            saved = jax.eval_shape(pull, *self.example)
            backward = jax.make_jaxpr(lambda pull, g: pull(g))(saved, self.example_cotangents)
        return jaxprs.has_loop(backward)

    @cached_property
    def widened_rule(self) -> Program | None:
        """The rule's formula without its rounding errors."""
        jaxpr = self.rule.jaxpr
        if jaxpr is None or jaxprs.opaque_primitive(jaxpr):
            return None
        return self.on_host(self.unflattened(jaxprs.WidenedInRange(jaxpr)))

    @cached_property
    def jittered_rule(self) -> Program | None:
        """`widened_rule` with simulated rounding errors."""
        if self.rule.jaxpr is None:
            return None
        run = jaxprs.Jittered(self.rule.jaxpr, amplitude=self.jitter)
        return self.on_host(self.unflattened(run))

    def unflattened(self, run: Callable[..., list]) -> Callable[..., tuple[list, list]]:
        """Gives the jaxpr of a pullback its signature back."""
        results, variables = len(self.outputs.leaves), len(self.inputs.leaves)

        def pullback(*args: list) -> tuple[list, list]:
            outputs = run(*jax.tree.leaves(args))
            return outputs[:results], outputs[results : results + variables]

        return pullback

    def on_host(self, pullback: Callable[..., Any]) -> Program | None:
        """A pullback compiled in float64, or `None` if JAX cannot transform it."""
        args = jax.tree.map(widened, (*self.example, self.example_cotangents))
        small = self.inputs.size + self.outputs.size < SMALL
        try:
            program = Program(pullback, args, devices.on_host, small)
        except Exception:  # a while_loop, or a primitive with no derivative or no float64
            return None
        return program if program.jaxpr is not None else None


def flat(run: Callable[..., list]) -> Flat:
    return lambda variables, constants: run(*variables, *constants)


def widened(x: Any) -> Any:
    x = np.asarray(x) if isinstance(x, float | complex) else x
    return x.astype(jaxprs.wide(x.dtype)) if is_inexact(x) else x


def _types(layout: Layout) -> str:
    return ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in layout.leaves)
