"""What refgrad costs beside `jax.numpy` on small arrays: python -m benchmarks.overheads"""

import itertools
import subprocess
import sys
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

import refgrad
from refgrad.bench.timing import interleaved

PLAIN = SimpleNamespace(
    matmul=jnp.matmul, add=jnp.add, tanh=jnp.tanh, multiply=jnp.multiply, softmax=jax.nn.softmax
)
LIBRARIES = {"refgrad": refgrad, "jax": PLAIN}
WIDTHS = itertools.count(16)  # a new shape each time, so that nothing comes from a cache


def compile_model(ops: Any) -> None:
    """Traces and compiles the gradient of a model of 100 ops."""

    def loss(layers: list, x: jax.Array) -> jax.Array:
        for w, b in layers:
            x = ops.multiply(x, ops.softmax(ops.tanh(ops.add(ops.matmul(x, w), b))))
        return x.sum()

    width = next(WIDTHS)
    w, b, x = (jax.ShapeDtypeStruct(s, "float32") for s in ((width, width), (width,), (8, width)))
    jax.jit(jax.grad(loss)).lower([(w, b)] * 20, x).compile()


def eager(ops: Any, x: jax.Array) -> None:
    for _ in range(100):
        ops.add(ops.tanh(x), x)


def main() -> None:
    x = jnp.ones((8, 16))
    contests = {
        "200 eager calls": lambda name: eager(LIBRARIES[name], x),
        "eager grad": lambda name: jax.grad(lambda x: LIBRARIES[name].tanh(x).sum())(x),
        "trace and compile": lambda name: compile_model(LIBRARIES[name]),
        "import": lambda name: subprocess.run([sys.executable, "-c", f"import {name}"], check=True),
    }
    for title, run in contests.items():
        seconds = interleaved({name: lambda name=name, run=run: run(name) for name in LIBRARIES})
        ours, theirs = seconds.values()
        print(
            f"{title:18} {ours * 1e3:8.2f} ms against {theirs * 1e3:8.2f} ms: {ours / theirs:.2f}x"
        )


if __name__ == "__main__":
    main()
