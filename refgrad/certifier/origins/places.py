"""Where an equation stands in the user's source and model."""

import linecache
import sysconfig
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, TypedDict

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from refgrad.certifier.findings.origin import Line
from refgrad.certifier.tracing.layout import Layout, Leaf
from refgrad.core.walker import live

JAX = Path(jax.__file__).parent
REFGRAD = Path(__file__).parents[2]
INSTALLED = ("site-packages", "dist-packages")
# The parts of JAX that hold formulas, as `norm` and `softmax` are, and not single operations.
JAX_FORMULAS = ("numpy/linalg.py", "numpy/reductions.py", "nn/", "scipy/", "ops/special.py")


class Owner(Enum):
    USER = auto()
    LIBRARY = auto()
    JAX = auto()  # one of its formulas
    CERTIFIER = auto()
    PLUMBING = auto()


class Place(TypedDict):
    line: Line | None
    library: Line | None
    layer: str


def place(eqns: Sequence[JaxprEqn]) -> Place:
    """The lines and the layer of an origin, given equations of which each holds the next."""
    found = list(frames(eqns))
    called = list(takewhile(lambda frame: _owner(frame.file_name) is not Owner.USER, found))
    own = found[len(called) :]
    libraries = [frame for frame in called if _owner(frame.file_name) is Owner.LIBRARY]
    first, second, *_ = [*own[:1], *(libraries or called)[:1], None, None]
    return {"line": _line(first), "library": _line(second), "layer": "/".join(scopes(eqns))}


def line_of(*eqns: JaxprEqn) -> Line | None:
    return place(eqns)["line"]


def frames(eqns: Sequence[JaxprEqn]) -> Iterator[Any]:
    """Those that a user might look at, from the innermost outward."""
    for eqn in reversed(eqns):
        traceback: Any = eqn.source_info.traceback
        for frame in traceback.frames if traceback else ():
            if (owner := _owner(frame.file_name)) is Owner.CERTIFIER:
                break
            if owner is not Owner.PLUMBING:
                yield frame


def jax_functions(eqns: Sequence[JaxprEqn]) -> list[str]:
    """The names of JAX's formulas around the innermost equation, from the outermost inward."""
    inside = takewhile(lambda frame: _owner(frame.file_name) is Owner.JAX, frames(eqns))
    return [frame.function_name for frame in inside if frame.function_name[0].isalpha()][::-1]


def scopes(eqns: Sequence[JaxprEqn], kind: str = "Scope") -> list[str]:
    """The names on the name stack: of scopes, or with `kind="Transform"` of transformations."""
    entries = (entry for eqn in eqns for entry in eqn.source_info.name_stack.stack)
    return [entry.name for entry in entries if type(entry).__name__ == kind]


def nearest_inputs(jaxpr: Jaxpr, eqns: Sequence[JaxprEqn], chosen: dict[int, str]) -> list[Any]:
    """For each operand of the innermost equation, how many operations lie between it and the
    nearest of the program's `chosen` inputs, and that one's name; `None` if none reaches it."""
    given = [(0, chosen[i]) if i in chosen else None for i in range(len(jaxpr.invars))]
    for outer, inner in zip([None, *eqns], eqns):
        if outer:
            jaxpr = next(body for body in jaxprs_in_params(outer.params) if inner in body.eqns)
        known = {id(var): x for var, x in zip(jaxpr.invars[::-1], given[::-1])}
        for eqn in jaxpr.eqns[: jaxpr.eqns.index(inner) + 1]:
            given = [known.get(id(var)) for var in eqn.invars]
            if nearest := min(filter(None, given), default=None):
                known |= dict.fromkeys(map(id, eqn.outvars), (nearest[0] + 1, nearest[1]))
    return given


def nearest_parameter(jaxpr: Jaxpr, eqns: Sequence[JaxprEqn], inputs: Layout) -> str:
    """Only an array in a pytree has a name that tells its layer."""
    parameters = {i: str(leaf) for i, leaf in enumerate(inputs.leaves) if leaf.path}
    return min(filter(None, nearest_inputs(jaxpr, eqns, parameters)), default=(0, ""))[1]


def upstream(jaxpr: Jaxpr, spots: Sequence[Sequence[JaxprEqn]], inputs: Layout) -> set[Leaf]:
    """The arrays of the arguments that any of these steps depends on."""
    operands = [var for spot in spots for var in spot[0].invars]
    read = {id(var) for var in operands} | {id(v) for e in live(jaxpr, operands) for v in e.invars}
    return {leaf for leaf, var in zip(inputs.leaves, jaxpr.invars) if id(var) in read}


def is_jaxs_alone(eqn: JaxprEqn) -> bool:
    return all(_owner(frame.file_name) is Owner.JAX for frame in frames([eqn]))


def is_jaxs(file: str) -> bool:
    return Path(file).is_relative_to(JAX)


def line_at(file: str, number: int) -> Line:
    path = Path(file)
    roots = [*(p for p in path.parents if p.name in INSTALLED), Path.cwd(), REFGRAD.parent]
    root = next((root for root in roots if path.is_relative_to(root)), None)
    shown = path.relative_to(root) if root else path
    return Line(str(shown), number, linecache.getline(file, number).strip())


def _line(frame: Any) -> Line | None:
    return frame and line_at(frame.file_name, frame.line_num)


@cache
def _owner(file: str) -> Owner:
    path = Path(file)
    if path.is_relative_to(JAX):
        inner = path.as_posix().partition("/_src/")[2]
        return Owner.JAX if inner.startswith(JAX_FORMULAS) else Owner.PLUMBING
    if path.is_relative_to(REFGRAD):
        package = path.relative_to(REFGRAD).parts[0]
        owners = {"certifier": Owner.CERTIFIER, "ops": Owner.LIBRARY, "rules": Owner.LIBRARY}
        return owners.get(package, Owner.PLUMBING)
    if set(path.parts) & set(INSTALLED):
        return Owner.LIBRARY
    standard = file.startswith("<frozen") or path.is_relative_to(sysconfig.get_path("stdlib"))
    return Owner.PLUMBING if standard else Owner.USER
