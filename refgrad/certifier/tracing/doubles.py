"""The subject's programs in double precision, on the host. Each is compiled on first use."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr

from refgrad.certifier.tracing import devices, jaxprs
from refgrad.certifier.tracing.failures import Hidden
from refgrad.certifier.tracing.loops import Looping
from refgrad.certifier.tracing.opening import opened
from refgrad.certifier.tracing.program import Flat, Program, with_pullback
from refgrad.certifier.tracing.subject import Subject, Traced
from refgrad.certifier.tracing.widening import (
    Differentiable,
    Jittering,
    JitteringForward,
    Noise,
    Widening,
    key_of,
    wide,
    widened,
)
from refgrad.core.dtypes import is_inexact

SMALL = 2**16  # elements, below which a program's compile time outweighs its run time
HUGE = 2**22  # elements, above which results that nobody asked for cost too much memory
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}


class Double:
    """An opened program. It takes variables, constants and cotangents, as many as it needs.

    The program's own constants are inputs too, so that their rounding can be varied.
    """

    def __init__(self, jaxpr: Jaxpr, doubles: Doubles) -> None:
        self.jaxpr, self.doubles = jaxpr, doubles
        inexact = (x for x in jaxprs.literals(jaxpr) if looks_rounded(x))
        found = (*filter(is_inexact, jaxpr.consts), *inexact)
        self.constants = list({key_of(x): x for x in found}.values())
        self.wide_constants = [widened(np.asarray(x)) for x in self.constants]

    def __call__(
        self, *args: list, constants: list | None = None, noise: Noise | None = None
    ) -> list[Any]:
        constants = self.wide_constants if constants is None else constants
        if noise is None:
            return self.exact(constants, *args)
        return self.noisy(noise, constants, *args)

    @cached_property
    def exact(self) -> Program:
        return self.doubles.compiled(self._exact, self.wide_constants)

    @cached_property
    def noisy(self) -> Program:
        return self.doubles.compiled(self._noisy, Noise(), self.wide_constants)

    def _exact(self, constants: list, *args: list) -> list:
        return self._run(Widening, constants, *args)

    def _noisy(self, noise: Noise, constants: list, *args: list) -> list:
        platform = self.doubles.subject.device.platform
        return self._run(Jittering, constants, *args, noise=noise, platform=platform)

    def _run(self, kind: type[Widening], constants: list, *args: list, **options: Any) -> list:
        given = dict(zip(map(key_of, self.constants), constants))
        walker = kind.of(self.jaxpr, run_on=self.doubles.run_on, given=given, **options)
        return walker.run(self.jaxpr, jax.tree.leaves(args)[: len(self.jaxpr.invars)])


class Reversed(Double):
    """Autodiff of an opened function: its values unless the problem is huge, then its gradients."""

    def _exact(self, constants: list, *args: list) -> list:
        values, gradients = with_pullback(
            lambda variables, others: self._run(Differentiable, constants, variables, others)
        )(*args)
        return gradients if self.doubles.size > HUGE else [*values, *gradients]

    def _noisy(self, noise: Noise, constants: list, *args: list) -> list:
        jaxpr = self.exact.jaxpr
        return Jittering.of(jaxpr, noise=noise).run(jaxpr, jax.tree.leaves((constants, args)))


class Drifting(Double):
    """Exact autodiff of an opened function, at the values that its rounding leads to."""

    def _noisy(self, noise: Noise, constants: list, *args: list) -> list:
        options = {"noise": noise, "platform": self.doubles.subject.device.platform}
        return with_pullback(
            lambda variables, others: self._run(
                JitteringForward, constants, variables, others, **options
            )
        )(*args)[1]


class Doubles:
    """Their solvers stop as the user's do. In those of `converged`, they run on."""

    def __init__(self, subject: Subject, as_run: Doubles | None = None) -> None:
        self.subject, self.as_run, self.run_on = subject, as_run or self, as_run is not None
        self.size = subject.inputs.size + subject.outputs.size
        self._values: dict[Traced, Double | Hidden] = {}

    @cached_property
    def converged(self) -> Doubles:
        return Doubles(self.subject, as_run=self)

    def values(self, function: Traced) -> Double | Hidden:
        if function not in self._values:
            self._values[function] = self._started(Double, function.opened)
        return self._values[function]

    @cached_property
    def truth(self) -> Double | Hidden:
        """The true function's values, by the program that is compiled anyway."""
        return (self.size <= HUGE and self.oracle) or self.values(self.subject.truth)

    @cached_property
    def oracle(self) -> Double | Hidden:
        """Autodiff of the true function."""
        return self._started(Reversed, self.subject.truth.opened)

    @cached_property
    def oracle_with_stops(self) -> Double | Hidden:
        """Autodiff of the function, with each `stop_gradient` that no custom rule overrides."""
        jaxpr = self.subject.function.jaxpr
        if jaxpr and jaxprs.uses(jaxpr, "stop_gradient"):
            stopping = opened(jaxpr, self.subject.device, keep_stops=True)
            if not isinstance(stopping, Hidden) and jaxprs.uses(stopping, "stop_gradient"):
                return self._started(Reversed, stopping)
        return Hidden("it stops no gradient")

    @cached_property
    def formula(self) -> Double | Hidden:
        """The rule's gradient, without its rounding errors."""
        return self._started(Double, self.subject.opened_rule)

    @cached_property
    def fwd(self) -> Double | Hidden:
        """The value under differentiation, without its rounding errors."""
        return self._started(Double, self.subject.opened_fwd)

    @cached_property
    def _pullbacks(self) -> dict[Traced, Jaxpr]:
        """Plain autodiff of the function, unless its gradient is not meant, and of the truth."""
        subject = self.subject
        functions = dict.fromkeys([subject.surrogate or subject.function, subject.truth])
        traced = {f: self._traced(with_pullback(p)) for f in functions if (p := self.plain(f))}
        return {f: jaxpr for f, jaxpr in traced.items() if not isinstance(jaxpr, Hidden)}

    @cached_property
    def yardsticks(self) -> list[Double]:
        """Plain autodiff, to be rounded as its dtypes say."""
        return [Double(jaxpr, self) for jaxpr in self._pullbacks.values()]

    @cached_property
    def drifting(self) -> list[Double]:
        return [Drifting(f.opened, self) for f in self._pullbacks if f.opened]

    @cached_property
    def plain_autodiff(self) -> Program | None:
        """The first yardstick, run as the rule is."""
        subject = self.subject
        for function in self._pullbacks:
            if plain := self.plain(function):
                return Program(with_pullback(plain), subject.pullback_example, subject.on_device)
        return None

    def plain(self, function: Traced) -> Flat | Hidden:
        """The function with no rule in it, in the user's dtypes."""
        jaxpr, dtypes = function.opened, [y.dtype for y in self.subject.outputs.leaves]
        if isinstance(jaxpr, Hidden):
            return jaxpr

        def run(variables: list, constants: list) -> list:
            return list(map(jnp.asarray, Looping().run(jaxpr, [*variables, *constants]), dtypes))

        return run

    def compiled(self, function: Callable[..., list], *leading: Any) -> Program:
        args = (*leading, *self._types(wide))
        options = QUICK_TO_COMPILE if self.size < SMALL else None
        # One location for every operation, since recording each one's stack is slow.
        with source_info_util.user_context(source_info_util.current().traceback):
            return Program(function, args, devices.on_host, options)

    def _types(self, dtype: Callable[[Any], Any]) -> Sequence[list]:
        inputs, (_, constants, cotangents) = self.subject.inputs, self.subject.pullback_example
        return [
            [jax.ShapeDtypeStruct(x.shape, dtype(x.dtype)) for x in group]
            for group in (inputs.leaves, constants, cotangents)
        ]

    def _started(self, kind: type[Double], jaxpr: Jaxpr | Hidden) -> Double | Hidden:
        """The program with its compilation under way, if JAX takes it."""
        if isinstance(jaxpr, Hidden):
            return jaxpr
        double = kind(jaxpr, self)
        program = _unless_refused(lambda: double.exact)
        return program if isinstance(program, Hidden) else double

    def _traced(self, pullback: Callable[..., Any]) -> Jaxpr | Hidden:
        with devices.on_host():
            trace = jax.make_jaxpr(lambda *args: pullback(*args)[1])
            return _unless_refused(lambda: trace(*self._types(lambda dtype: dtype)))


def looks_rounded(x: np.ndarray) -> np.ndarray:
    """Whether each constant is likely to stand for another number, as 0.1 does but not 0.75."""
    bits = jnp.finfo(x.dtype).nmant
    size = np.nan_to_num(np.abs(widened(x)), posinf=0)
    fraction = np.frexp(size)[0] * 2 ** ((bits + 1) // 2) % 1
    return (fraction > 0) & ((size % 1 > 0) | (size > 2 ** (bits + 1)))


def _unless_refused[T](build: Callable[[], T]) -> T | Hidden:
    """JAX refuses to reverse a solver, and has no derivative or no CPU kernel for some primitives.

    Any other exception is the certifier's own, and must not pass for a missing oracle.
    """
    try:
        return build()
    except NotImplementedError as error:
        return Hidden(f"JAX says: {str(error).splitlines()[0].rstrip('.')}")
    except ValueError as error:
        if "Reverse-mode differentiation does not work" not in str(error):
            raise
        return Hidden("it iterates to a tolerance")
