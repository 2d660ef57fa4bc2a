"""Gives each finding its origin, by the cheapest search that can explain it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from refgrad.certifier.checks import second_order
from refgrad.certifier.findings.certificate import SHOWN, Finding
from refgrad.certifier.findings.origin import Origin
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.origins import nans, places
from refgrad.certifier.origins.guards import Guards
from refgrad.certifier.origins.judging import Court
from refgrad.certifier.origins.rules import Rules
from refgrad.certifier.origins.sites import Sites
from refgrad.certifier.tracing.layout import Leaf
from refgrad.certifier.trial import Trial

type Found = tuple[Origin, Callable[[Finding], bool]] | None  # and which findings follow from it


class Locator:
    def __init__(self, sites: Sites, rules: Rules) -> None:
        self.sites, self.rules, self.trial = sites, rules, rules.trial

    def located(self, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        done: list[Finding] = []
        rest = list(findings)
        for _ in range(SHOWN):
            if not rest or rest[0].origin or not (found := self._search(rest[0], done)):
                break
            (origin, follows), (first, *rest) = found, rest
            done.append(replace(first, origin=origin))
            done += [replace(f, origin=origin, upstream=True) for f in rest if follows(f)]
            rest = [f for f in rest if not follows(f)]
        return *done, *rest

    def _search(self, found: Finding, done: Sequence[Finding]) -> Found:
        """An origin that has been named did not explain this finding, so another comes first."""
        self.rules.announce("locating the fault")
        searches = self._nan, self._only_rule, self._rule, self._guard, self._any_rule
        named, again = [earlier.origin for earlier in done], None
        for result in filter(None, (search(found) for search in searches)):
            if result[0] not in named:
                return result
            again = again or result
            if self.sites.is_one_rule:
                break
        return again

    def _nan(self, found: Finding) -> Found:
        trial, leaf = self.trial, self._leaf(found)
        if not (leaf and isinstance(found.got, float | complex)) or np.isfinite(found.got):
            return None
        if found.check == "second order":
            origin = undefined(second_order.derived(trial))
            return (replace(origin, near=""), lambda f: not np.isfinite(f.got)) if origin else None
        if found.check not in ("gradient", "eager"):
            return None
        cotangent = trial.cotangents[0]
        cotangent = trial.outputs.pack(found.cotangent, dual=True) if found.cotangent else cotangent
        result = len(trial.outputs.leaves) + trial.inputs.leaves.index(leaf)
        traced = nans.origin(trial, cotangent, result, found.index or (), found.check == "eager")
        if not traced:
            return None
        origin, reached = traced
        return origin, lambda other: self._leaf(other) in reached and not np.isfinite(other.got)

    def _only_rule(self, found: Finding) -> Found:
        subject, leaf = self.trial.subject, self._leaf(found)
        if not (self.sites.is_one_rule and self.sites.all and subject.function.jaxpr):
            return None
        (site,), chosen = self.sites.all, {subject.inputs.leaves.index(leaf): ""} if leaf else {}
        nearest = places.nearest_inputs(subject.function.jaxpr, site.spot, chosen)
        fed = [position for position, distance in enumerate(nearest) if distance]
        origin = site.origin(subject, fed if len(fed) == 1 else [])
        return replace(origin, near=""), lambda _: False

    def _rule(self, found: Finding) -> Found:
        return self._with_upstream(self.rules.origin(found.check, self._leaf(found)))

    def _guard(self, found: Finding) -> Found:
        leaf = self._leaf(found)
        if not (leaf and found.check == "gradient" and found.cotangent and np.isfinite(found.got)):
            return None
        cotangent = self.trial.outputs.pack(found.cotangent, dual=True)
        return self._with_upstream(self._guards.origin(cotangent, *_entry(leaf, found)))

    def _any_rule(self, found: Finding) -> Found:
        """JAX's own rules, the iterations that were left out, and the other checks."""
        sites = self.sites.all
        if found.check in self.rules.checks:
            heard = {h.site for h in self.rules.hearings if h.findings or h.calls <= tol.CALLS}
            sites = [site for site in sites if site not in heard]
        court = Court(self.trial.subject, sites, None if found.check == "gradient" else tol.CALLS)
        rules = Rules(court, self.trial, self.rules.announce, found.check)
        return self._with_upstream(rules.origin(found.check, self._leaf(found)))

    def _with_upstream(self, found: tuple[Origin, set[Leaf]] | None) -> Found:
        return (found[0], lambda other: self._leaf(other) in found[1]) if found else None

    @cached_property
    def _guards(self) -> Guards:
        return Guards(self.trial)

    def _leaf(self, found: Finding) -> Leaf | None:
        alike = (x for x in self.trial.inputs if (x.argnum, x.path) == (found.argnum, found.path))
        return next(alike, None)


def undefined(trial: Trial) -> Origin | None:
    """The origin of a NaN, or of a result that is all infinite, that has left the verdict open."""
    _, gradients, results = trial.run_rule(trial.cotangents[0])
    overflowed = not any(np.isfinite(np.asarray(y)).any() for y in results)  # and is no mere mask
    for mark in (np.isnan, np.isinf) if overflowed else (np.isnan,):
        for n, y in enumerate([*results, *gradients]):
            if (marked := mark(np.asarray(y))).any():
                index = tuple(np.argwhere(marked)[0].tolist())
                traced = nans.origin(trial, trial.cotangents[0], n, index)
                return traced[0] if traced else None
    return None


def _entry(leaf: Leaf, found: Finding) -> tuple[int, float, float]:
    """The witness's place in the vector of the inputs, what it is and what it should be; of a
    complex one, the part that is further off."""
    got, expected = complex(found.got), complex(found.expected)
    flat = int(np.ravel_multi_index(found.index, leaf.shape)) if found.index else 0
    if abs((got - expected).imag) > abs((got - expected).real):
        return leaf.start + leaf.width * flat + 1, -got.imag, -expected.imag
    return leaf.start + leaf.width * flat, got.real, expected.real
