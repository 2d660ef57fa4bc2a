"""Prints docs/ops.md from the catalogue: make docs"""

import inspect
from collections.abc import Iterator
from itertools import groupby

from refgrad.core import Rule
from refgrad.rules import CATALOGUE

HEADER = """\
# Ops

This page is generated from the catalogue by `make docs`. Each op is `refgrad.NAME`.

- An op that JAX has keeps JAX's signature, defaults, broadcasting and dtype promotion, and a loss
  that optax has keeps optax's. An option that is not supported raises. Values agree with JAX's up
  to rounding, except where JAX's formula overflows or cancels.
- Channels come last. Half types are computed and summed in float32.
- At a kink the gradient is the subgradient of least norm, unless the op says otherwise.
- A masked entry gets gradient 0, never NaN. A NaN that was passed in propagates, unless its
  cotangent is 0 and JAX's gradient is finite too.
- Complex cotangents follow JAX's convention.
"""


def family_of(rule: Rule) -> str:
    return rule.op.family


def entry(rule: Rule) -> Iterator[str]:
    op = rule.op
    parameters = [p.replace(annotation=p.empty) for p in op.signature.parameters.values()]
    yield f"### `{op.name}{inspect.Signature(parameters)}`\n"
    yield f"{inspect.getdoc(op.forward)}\n"
    if "complex64" in op.dtypes:
        yield "Certified for complex dtypes too.\n"
    for limit in op.limitations:
        scope = f"{limit.dtype or 'any dtype'} on {limit.backend or 'any backend'}"
        yield f"Not in {scope}: {limit.reason}\n"


def page() -> str:
    families = {
        name: list(rules)
        for name, rules in groupby(sorted(CATALOGUE.values(), key=family_of), family_of)
    }
    lines = [HEADER, "| Family | Ops |", "|---|---|"]
    for name, rules in families.items():
        lines.append(f"| [{name}](#{name}) | {' '.join(rule.op.name for rule in rules)} |")
    lines.append("")
    for name, rules in families.items():
        lines += [f"## {name}\n", *(line for rule in rules for line in entry(rule))]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
