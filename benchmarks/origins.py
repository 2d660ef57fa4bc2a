"""How often a refutation names the faulty line, and how fast, beside `jax.debug_nans`.

Run `python -m benchmarks.origins [faults | transformers]` in the repository.
"""

import resource
import statistics
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import product

import equinox as eqx
import jax

import refgrad
from tests.corpus import transformers
from tests.corpus.origins import FAULTS


def timed(fn, args):
    jax.clear_caches()
    start = time.perf_counter()
    return refgrad.certify(fn, args), time.perf_counter() - start


def debug_nans_lines(fn, args):
    """The innermost line of the corpus in each traceback that it raises."""
    lines = set()
    try:
        with jax.debug_nans(True), redirect_stdout(None):
            eqx.filter_grad(fn)(*args)
    except FloatingPointError as raised:
        error = raised
        while error:
            frames = traceback.extract_tb(error.__traceback__)
            lines.update([f.lineno for f in frames if "corpus" in f.filename][-1:])
            error = error.__cause__
    except RecursionError:  # around a Pallas kernel
        pass
    return lines


def faults():
    print("| Fault | Named | By `debug_nans` | Seconds | Sound twin | Ratio |\n" + "|---" * 6 + "|")
    timed(*FAULTS[0].build(True))  # starts the compiler
    rows = []
    for fault in FAULTS:
        (twin, usual), (found, seconds) = (timed(*fault.build(x)) for x in (False, True))
        assert twin, twin
        named = found.verdict == "refuted" and fault.is_named(found.origin)
        theirs = bool(debug_nans_lines(*fault.build(True)) & fault.lines)
        rows.append((named, theirs, seconds / usual))
        times = f"{seconds:.2f} | {usual:.2f} | {seconds / usual:.1f}"
        print(f"| {fault.name} | {named} | {theirs} | {times} |")
    named, theirs, ratios = zip(*rows)
    print(f"\nNamed {sum(named)} of {len(rows)}; debug_nans named {sum(theirs)}.")
    print(f"Time over the twin's: median {statistics.median(ratios):.1f}, most {max(ratios):.1f}.")


def transformer(library, dtype, fault):
    loss, args, layer = transformers.transformer(library, dtype, fault)
    found, seconds = timed(loss, args)
    result = (
        f"named: {transformers.is_named(found.origin, fault, layer)}" if fault else found.verdict
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"| {library} | {dtype} | {fault} | {result} | {seconds:.0f} | {peak:.1f} |"


def models():
    print("| Library | Dtype | Fault | Result | Seconds | GiB |\n" + "|---" * 6 + "|")
    for row in product(["flax", "equinox"], ["float32", "bfloat16"], [None, *transformers.FAULTS]):
        with ProcessPoolExecutor(1) as fresh:  # for its own peak of memory
            print(fresh.submit(transformer, *row).result(), flush=True)


if __name__ == "__main__":
    for name, run in {"faults": faults, "transformers": models}.items():
        if sys.argv[1:] in ([], [name]):
            run()
