"""`while` loops that the oracles can trust: they end, and those that count can be reversed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from refgrad.certifier.tracing import jaxprs
from refgrad.core.dtypes import is_inexact
from refgrad.core.partition import partition
from refgrad.core.walker import Walker, chosen, loop_operands

LONGEST = 2**20  # turns after which a loop gives NaN: away from the chosen point, it might not end
LONGEST_REVERSED = 2**11  # reversing takes time in the square of the turns
RUN_ON = 4  # times as many turns as a solver takes by itself


class Looping(Walker):
    """If `run_on`, each solver goes on past its own test, towards its limit."""

    run_on = False

    def loop(self, eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        tests, steps, start = loop_operands(eqn, list(map(jnp.asarray, inputs)))

        def going(tests: list, carry: list) -> Any:
            return self.run(eqn.params["cond_jaxpr"], [*tests, *carry])[0]

        def turn(tests: list, steps: list, carry: list) -> list:
            flags, after = going(tests, carry), self.run(eqn.params["body_jaxpr"], [*steps, *carry])
            return chosen(flags, after, carry) if flags.ndim else after

        def further(_: Any, carry: list) -> list:
            after = self.run(eqn.params["body_jaxpr"], [*steps, *carry])
            sound = [jnp.isfinite(x).all() for x in after if is_inexact(x)]
            return chosen(jnp.array(sound, bool).all(), after, carry)

        count, end = lax.while_loop(
            lambda state: jnp.any(going(tests, state[1])) & (state[0] < LONGEST),
            lambda state: (state[0] + 1, turn(tests, steps, state[1])),
            (np.int32(0), start),
        )
        if not jaxprs.is_solver(eqn):
            end = _reversible(turn, count, tests, steps, start)
        elif self.run_on:
            end = lax.fori_loop(np.int32(0), (RUN_ON - 1) * (count % LONGEST), further, end)
        return [jnp.where(count < LONGEST, x, np.nan) if is_inexact(x) else x for x in end]


def _reversible(step: Callable[..., list], count: Any, *operands: list) -> list:
    """`count` steps. The backward pass recomputes each step's carry from the start."""
    body = jax.make_jaxpr(step)(*operands)  # a custom rule must not close over traced values

    def turn(fixed: tuple[list, list], steps: list, carry: list) -> list:
        return jax.core.eval_jaxpr(body, fixed[0], *fixed[1], *steps, *carry)

    def after(count: Any, fixed: tuple[list, list], steps: list, start: list) -> list:
        return lax.fori_loop(np.int32(0), count, lambda _, x: turn(fixed, steps, x), start)

    def backward(saved: tuple, cotangents: list) -> tuple:
        count, fixed, steps, start = saved

        def undo(done: Any, state: tuple[list, list]) -> tuple[list, list]:
            d_steps, d_carry = state
            carry = after(count - 1 - done, fixed, steps, start)
            floats, rebuild = partition((steps, carry), is_inexact)
            (pulled,) = jax.vjp(lambda xs: _floats(turn(fixed, *rebuild(xs))), floats)[1](d_carry)
            return list(map(jnp.add, d_steps, pulled)), pulled[len(d_steps) :]

        affordable = count <= LONGEST_REVERSED
        state = list(map(jnp.zeros_like, _floats(steps))), _floats(cotangents)
        d_steps, d_start = lax.fori_loop(np.int32(0), count * affordable, undo, state)
        supply = (jnp.where(affordable, d, np.nan) for d in (*d_steps, *d_start))
        gradients = ([next(supply) if is_inexact(x) else None for x in xs] for xs in (steps, start))
        return None, None, *gradients

    function = jax.custom_vjp(after)
    function.defvjp(lambda *args: (after(*args), args), backward)
    return function(count, (list(body.consts), operands[0]), *operands[1:])


def _floats(values: list) -> list:
    return [x for x in values if is_inexact(x)]
