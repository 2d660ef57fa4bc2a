"""Times a training step of the two example models against their plain-JAX twins.

Run it from the repository's root: `python -m benchmarks.models`.
"""

import argparse
import time
from functools import partial

import jax
import numpy as np
from rich import print
from rich.table import Table

import refgrad
from examples import digits_convnet, transformer


def transformer_problem(rng):
    """4 blocks of width 256, a vocabulary of 8,192, and one sequence of 1,024 tokens."""
    parameters = transformer.initial_parameters(rng, vocabulary=8192, width=256, depth=4)
    return transformer, parameters, (rng.integers(8192, size=(1, 1025)),)


def convnet_problem(rng):
    """3 blocks of 32 to 256 channels, and 8 colour images of 64 by 64."""
    parameters = digits_convnet.initial_parameters(rng, channels=3, widths=(32, 64, 128, 256))
    images = rng.standard_normal((8, 64, 64, 3), np.float32)
    return digits_convnet, parameters, (images, rng.integers(10, size=8))


PROBLEMS = {"transformer": transformer_problem, "convnet": convnet_problem}


def descend(loss, parameters, batch):
    value, gradients = jax.value_and_grad(loss)(parameters, *batch)
    return value, jax.tree.map(lambda p, g: p - 0.01 * g, parameters, gradients)


def measure(model, parameters, batch, repeats):
    """The least seconds of a step, and its temporary bytes, with refgrad and with plain JAX."""
    arguments = jax.device_put((parameters, batch))
    steps = [
        jax.jit(partial(descend, partial(model.loss, ops))).lower(*arguments).compile()
        for ops in (refgrad, model.PLAIN)
    ]

    def seconds(step):
        start = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        return time.perf_counter() - start

    times = np.min([[seconds(step) for step in steps] for _ in range(repeats)], 0)
    return times, np.array([step.memory_analysis().temp_size_in_bytes for step in steps])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PROBLEMS, help="time this one alone")
    parser.add_argument("--repeats", type=int, default=8)
    options = parser.parse_args()
    table = Table("model", "ms", "plain ms", "speed-up", "temporary MB", "plain MB", "share")
    for name in [options.model] if options.model else PROBLEMS:
        times, sizes = measure(*PROBLEMS[name](np.random.default_rng(0)), options.repeats)
        figures = (*times * 1e3, times[1] / times[0], *sizes / 1e6, sizes[0] / sizes[1])
        table.add_row(name, *(f"{figure:.2f}" for figure in figures))
    print(table)


if __name__ == "__main__":
    main()
