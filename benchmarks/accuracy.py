"""Prints the float32 accuracy of every elementwise slope: refgrad, `jax.grad` and PyTorch.

Run `python -m benchmarks.accuracy` from the repository's root. The output is Markdown.
"""

import argparse
import importlib.metadata
import importlib.util
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from refgrad.rules import CATALOGUE
from tests.ops.accuracy import ULPS, Sweep, all_truths

HARD_POINTS = Path(__file__).parents[1] / "tests/data/hard_points.json"

# Takes an op's name, operands, cotangent and options, and gives a gradient for each operand.
Gradients = Callable[[str, Sequence[np.ndarray], np.ndarray, dict], Sequence[Any]]


def jax_gradients(find: Callable[[str], Callable]) -> Gradients:
    def gradients(name: str, operands: Sequence, cotangent: np.ndarray, options: dict) -> Any:
        function = partial(find(name), **options)
        return jax.jit(lambda xs, g: jax.vjp(function, *xs)[1](g))(operands, cotangent)

    return gradients


def torch_gradients() -> Gradients:
    import torch
    from torch.nn import functional

    def gelu(x: Any, approximate: bool = True) -> Any:
        return functional.gelu(x, approximate="tanh" if approximate else "none")

    def prelu(x: Any, slope: Any) -> Any:
        return functional.prelu(x[None], slope)[0]

    def unreduced(loss: Callable) -> Callable:
        return partial(loss, reduction="none")

    spelt_differently = {
        "power": torch.pow,
        "gelu": gelu,
        "prelu": prelu,
        "leaky_relu": prelu,
        "log_sigmoid": functional.logsigmoid,
        "soft_sign": functional.softsign,
        "hard_tanh": functional.hardtanh,
        "hard_sigmoid": functional.hardsigmoid,
        "hard_silu": functional.hardswish,
        "swiglu": lambda gate, value: functional.silu(gate) * value,
        "sigmoid_binary_cross_entropy": unreduced(functional.binary_cross_entropy_with_logits),
        "squared_error": unreduced(functional.mse_loss),
        "huber_loss": unreduced(functional.huber_loss),
    }

    def gradients(name: str, operands: Sequence, cotangent: np.ndarray, options: dict) -> Any:
        found = (getattr(module, name, None) for module in (torch.special, torch, functional))
        function = spelt_differently.get(name) or next(filter(None, found), None)
        constant_only = name in ("elu", "celu") and len(operands) > 1  # their alpha has no gradient
        if function is None or constant_only:
            return None
        tensors = [torch.tensor(x, requires_grad=True) for x in operands]
        return torch.autograd.grad(function(*tensors, **options), tensors, torch.tensor(cotangent))

    return gradients


def contenders() -> dict[str, Gradients]:
    found = {
        "refgrad": jax_gradients(lambda name: CATALOGUE[name].function),
        f"jax.grad {jax.__version__}": jax_gradients(lambda name: CATALOGUE[name].op.twin),
    }
    if importlib.util.find_spec("torch"):
        found[f"PyTorch {importlib.metadata.version('torch')}"] = torch_gradients()
    return found


def sweep_errors(sweep: Sweep, gradients: Gradients) -> np.ndarray | None:
    operands = list(sweep.points.T)
    got = gradients(sweep.truth.op, operands, np.ones_like(operands[0]), dict(sweep.truth.options))
    return None if got is None else sweep.errors(np.stack(got, axis=1), above=0.5)


def passes(point: dict, gradients: Gradients) -> bool:
    operands = [np.float32(x) for x in point["args"]]
    cotangent = np.full_like(operands[0], point["cotangent"] or 1)
    got = gradients(point["op"], operands, cotangent, point["kwargs"])
    return all(
        expected is None or np.allclose(gradient, expected, rtol=point["rtol"], atol=0)
        for gradient, expected in zip(got, point["expected"], strict=True)
    )


def cell(errors: np.ndarray | None) -> str:
    if errors is None:
        return ""
    worst, outside = errors.max(), np.mean(errors > ULPS)
    text = "lost" if np.isinf(worst) else f"{worst:.1f}" if worst < 1000 else f"{worst:.0e}"
    return f"**{text}** ({100 * outside:.2g}%)" if outside else text


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--density", type=int, default=4, help="times the tests' number of points")
    density = parser.parse_args().density

    libraries, truths = contenders(), all_truths()
    results = {}
    for truth in truths:
        sweep = Sweep(truth, density)
        results[truth] = [sweep_errors(sweep, gradients) for gradients in libraries.values()]

    names = {truth.op for truth in truths}
    points = [point for point in json.loads(HARD_POINTS.read_text()) if point["op"] in names]
    columns = [[e for e in column if e is not None] for column in zip(*results.values())]
    summary = {
        "Functions within the bound": [[e.max() <= ULPS for e in column] for column in columns],
        "Functions that never lose a slope": [[e.max() < np.inf for e in c] for c in columns],
        "Hard points passed": [[passes(p, g) for p in points] for g in libraries.values()],
    }
    print_table(
        ["", *libraries],
        [[label, *(f"{sum(ok)} of {len(ok)}" for ok in row)] for label, row in summary.items()],
    )
    print_table(
        ["Op", "Slopes", *libraries],
        [[f"`{truth}`", str(row[0].size), *map(cell, row)] for truth, row in results.items()],
    )


if __name__ == "__main__":
    main()
