"""Which equations apply a custom rule, and where that rule was written."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, jaxprs_in_params

from refgrad.certifier.findings.origin import Line
from refgrad.certifier.origins import places
from refgrad.certifier.origins.visiting import Spot
from refgrad.certifier.tracing import jaxprs
from refgrad.core.walker import CUSTOM_RULES, equations


@dataclass(frozen=True)
class Definition:
    """A rule, whose calls may be many."""

    name: str
    file: str = ""
    number: int = 0

    @classmethod
    def of(cls, eqn: JaxprEqn) -> Definition | None:
        """That of the rule that an equation applies, or that a `shard_map` holds."""
        name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
        if name == "shard_map":
            inner = {
                rule for rule in map(cls.of, equations(bodies[0])) if rule and not rule.is_jaxs
            }
            if len(inner) > 1 or (inner and jaxprs.uses(bodies[0], "stop_gradient")):
                return cls(f"shard_map({', '.join(sorted(rule.name for rule in inner))}, ...)")
            return next(iter(inner), None)
        if name == "call_hi_primitive":
            (kind,) = map(type, eqn.params.values())
            return cls(kind.__name__, getattr(sys.modules.get(kind.__module__), "__file__", ""))
        if name in CUSTOM_RULES:
            source = bodies[0].debug_info.func_src_info
            found = re.fullmatch(r"(.*?) at (.*):(\d+)", source)
            return cls(found[1], found[2], int(found[3])) if found else cls(source)
        if name == "custom_linear_solve":
            source = eqn.params["jaxprs"].solve.debug_info.func_src_info
            return cls(name, source.partition(" at ")[2].rpartition(":")[0])
        return None if jaxprs.is_jaxs_own(eqn.primitive) else cls(name)

    @property
    def is_jaxs(self) -> bool:
        return places.is_jaxs(self.file)

    def line(self, eqns: Iterable[JaxprEqn], spot: Spot) -> Line | None:
        """That of the first of these equations that is the rule's own, or else the rule's first.
        Those that JAX adds, as for `vmap`, have its lines or that of the call."""
        lines = (places.line_of(eqn) for eqn in eqns if not places.is_jaxs_alone(eqn))
        first = places.line_at(self.file, self.number) if self.number else None
        call = places.line_of(*spot)
        return next((line for line in lines if line != call), first)
