"""Runs an adapter at the hard points, whose exact gradients come from mpmath or closed forms.

python examples/adapters/hard_points.py examples/adapters/torch_adapter.py
"""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from refgrad.sweeps.kinds.conformance import read_adapter, strict

POINTS = Path(__file__).parents[2] / "tests/data/hard_points.json"


def array(values):
    x = np.array(values)
    return x.astype({"i": np.int32, "b": np.bool_}.get(x.dtype.kind, np.float32))


def gradients(vjp, point):
    """One for each argument, with `None` for the integers."""
    args = [array(x) for x in point["args"]]
    options = {k: array(v) if isinstance(v, list) else v for k, v in point["kwargs"].items()}
    results, pull_back = strict(vjp)(*args, **options)
    cotangents = [np.zeros_like(y) for y in results]
    cotangents[-1] += np.float32(point["cotangent"] or 1)
    found = iter(pull_back(cotangents))
    return [next(found) if x.dtype.kind == "f" else None for x in args]


def verdict(ops, point):
    if point["op"] not in ops:
        return "unsupported"
    try:
        found = gradients(ops[point["op"]], point)
    except NotImplementedError:
        return "unsupported"
    for argnum, (got, expected) in enumerate(zip(found, point["expected"])):
        if expected is not None and not np.allclose(got, expected, point["rtol"], atol=0):
            print(f"{point['op']}{tuple(point['args'])} {point['kwargs'] or ''}")
            print(f"  argument {argnum}: got {got.tolist()}, expected {expected}\n  {point['why']}")
            return "wrong"
    return "right"


if __name__ == "__main__":
    ops = read_adapter(Path(sys.argv[1]).resolve())
    counts = Counter(verdict(ops, point) for point in json.loads(POINTS.read_text()))
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
