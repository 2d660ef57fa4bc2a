"""Scores and times gradient checkers on the corpus: python -m benchmarks.certification

Each checker runs cold, in a process of its own, and they take turns. PyTorch's `gradcheck` takes
part, in its fast mode and in float64, if it is installed.
"""

import importlib.util
import multiprocessing
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np

import refgrad
from refgrad.certifier.tracing.widening import wide
from refgrad.core.calls import OnArrays
from refgrad.core.dtypes import is_inexact
from refgrad.core.partition import partition
from tests.corpus.cases import CASES

ROUNDS = 3


def on_floats(fn: Callable, args: tuple) -> tuple[Callable, list]:
    """The other checkers take and return nothing but floats."""
    call = OnArrays(lambda *args: fn(*jax.tree.map(jnp.asarray, args)), args, {})
    function, floats, others = call.split()
    return lambda *xs: function(xs, others), floats


def certify(fn: Callable, args: tuple) -> str:
    return str(refgrad.certify(fn, args).verdict)


def check_grads(fn: Callable, args: tuple) -> str:
    try:
        jax.test_util.check_grads(*on_floats(fn, args), order=1, modes=["rev"])
    except AssertionError:
        return "refuted"
    return "certified"


def gradcheck(fn: Callable, args: tuple) -> str:
    import torch

    jax.config.update("jax_enable_x64", True)
    call, floats = on_floats(fn, args)

    def tensors(arrays: Any) -> tuple:
        copies = (torch.tensor(np.array(x, wide(x.dtype))) for x in arrays)
        return tuple(x.clone(memory_format=torch.contiguous_format) for x in copies)

    class Bridge(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *xs: Any) -> tuple:
            context.results, context.pull = jax.vjp(
                call, *(jnp.array(x.numpy(force=True)) for x in xs)
            )
            return tensors(context.results)

        @staticmethod
        def backward(context: Any, *gs: Any) -> tuple:  # PyTorch's cotangents are the conjugates
            gs = [
                jnp.conj(g.numpy(force=True)).astype(y.dtype) for g, y in zip(gs, context.results)
            ]
            return tensors(map(jnp.conj, context.pull(gs)))

    torch.manual_seed(0)
    inputs = [x.requires_grad_() for x in tensors(floats)]
    module = importlib.import_module("torch.autograd.gradcheck")
    # To word a failure it would build the whole Jacobian, which does not fit in memory.
    with mock.patch.object(module, "_run_slow_mode_and_get_error", return_value=""):
        passed = module.gradcheck(Bridge.apply, inputs, fast_mode=True, raise_exception=False)
    return "certified" if passed else "refuted"


def score(checker: Callable[[Callable, tuple], str]) -> tuple[np.ndarray, Counter]:
    warnings.simplefilter("ignore")
    seconds, verdicts = np.zeros(2), Counter()  # on the float32 rules, and on all
    for case in CASES:
        jax.config.update("jax_enable_x64", case.x64)
        fn, args = case.build()
        start = time.perf_counter()
        verdicts[case.sound, checker(fn, args)] += 1
        narrow = any(x.dtype.itemsize < 4 for x in partition(args, is_inexact)[0])
        seconds += (time.perf_counter() - start) * np.array([not (narrow or case.x64), True])
    return seconds, verdicts


def main() -> None:
    turns = [certify, check_grads] * ROUNDS + [gradcheck] * bool(importlib.util.find_spec("torch"))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        scores = pool.map(score, turns, chunksize=1)
    sound = sum(case.sound for case in CASES)
    print(f"jax {jax.__version__}: {len(CASES) - sound} faulty rules, {sound} sound ones")
    for checker in dict.fromkeys(turns):
        seconds, verdicts = min(
            (s for c, s in zip(turns, scores) if c is checker), key=lambda s: s[0][1]
        )
        undecided = verdicts[True, "inconclusive"] + verdicts[False, "inconclusive"]
        print(
            f"{checker.__name__:12} {verdicts[False, 'refuted']} caught, "
            f"{verdicts[True, 'refuted']} false alarms, {undecided} inconclusive, "
            f"{seconds[0]:.1f} s in float32, {seconds[1]:.1f} s in all"
        )


if __name__ == "__main__":
    main()
