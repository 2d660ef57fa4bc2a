"""Gives each finding its origin, by the cheapest search that can explain it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from refgrad.certifier.checks import running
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
    def __init__(self, sites: Sites, rules: Rules, checks: Mapping[str, running.Check]) -> None:
        self.sites, self.rules, self.checks, self.trial = sites, rules, checks, rules.trial

    def located(self, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        done, rest = [], list(findings)
        for _ in range(SHOWN):
            if not rest or rest[0].origin or not (found := self._search(rest[0])):
                break
            (origin, follows), (first, *rest) = found, rest
            done.append(replace(first, origin=origin))
            done += [replace(f, origin=origin, upstream=True) for f in rest if follows(f)]
            rest = [f for f in rest if not follows(f)]
        return *done, *rest

    def _search(self, found: Finding) -> Found:
        self.rules.announce("locating the fault")
        searches = self._nan, self._only_rule, self._rule, self._guard, self._any_rule
        return next(filter(None, (search(found) for search in searches)), None)

    def _nan(self, found: Finding) -> Found:
        trial, leaf = self.trial, self._witnessed(found)
        if not leaf or not found.cotangent or np.isfinite(found.got):
            return None
        cotangent = trial.outputs.pack(found.cotangent, dual=True)
        result = len(trial.outputs.leaves) + trial.inputs.leaves.index(leaf)
        origin = nans.origin(trial, cotangent, result, found.index or ())
        return (origin, lambda other: not np.isfinite(other.got)) if origin else None

    def _only_rule(self, found: Finding) -> Found:
        subject, leaf = self.trial.subject, self._leaf(found)
        if not (self.sites.is_one_rule and self.sites.all and subject.function.jaxpr):
            return None
        (site,), chosen = self.sites.all, {subject.inputs.leaves.index(leaf): ""} if leaf else {}
        nearest = places.nearest_inputs(subject.function.jaxpr, site.spot, chosen)
        fed = [position for position, distance in enumerate(nearest) if distance]
        origin = site.origin(subject, fed[0] if len(fed) == 1 else None)
        return replace(origin, near=""), lambda _: False

    def _rule(self, found: Finding, rules: Rules | None = None) -> Found:
        origin = (rules := rules or self.rules).origin(found.check)
        return (origin, self._reaches(origin, rules)) if origin else None

    def _guard(self, found: Finding) -> Found:
        trial, leaf = self.trial, self._witnessed(found)
        if not leaf or not found.cotangent:
            return None
        cotangent = trial.outputs.pack(found.cotangent, dual=True)
        if not (guard := self._guards.origin(cotangent, *_entry(leaf, found))):
            return None
        origin, upstream = guard
        return origin, lambda other: self._leaf(other) in upstream

    def _any_rule(self, found: Finding) -> Found:
        """JAX's own rules, the iterations that were left out, and the checks on request."""
        heard = {h.site for h in self.rules.hearings if h.findings or h.calls <= tol.CALLS}
        sites = [s for s in self.sites.all if s not in heard or found.check not in running.ALWAYS]
        checks = {name: self.checks[name] for name in ("type", found.check)}
        court = Court(self.trial.subject, sites)
        return self._rule(found, Rules(court, self.trial, self.rules.announce, checks))

    def _reaches(self, origin: Origin, rules: Rules) -> Callable[[Finding], bool]:
        subject = self.trial.subject
        failed = (h.site for h in rules.hearings if h.findings and h.site.rule.name == origin.name)
        assert subject.function.jaxpr
        upstream = places.upstream(subject.function.jaxpr, [s.spot for s in failed], subject.inputs)
        return lambda other: self._leaf(other) in upstream

    @cached_property
    def _guards(self) -> Guards:
        return Guards(self.trial)

    def _leaf(self, found: Finding) -> Leaf | None:
        alike = (x for x in self.trial.inputs if (x.argnum, x.path) == (found.argnum, found.path))
        return next(alike, None)

    def _witnessed(self, found: Finding) -> Leaf | None:
        """The array, if the finding is of an element of the function's own gradient."""
        return self._leaf(found) if found.check == "gradient" else None


def undefined(trial: Trial) -> Origin | None:
    """The origin of a NaN, or else of an infinity, that has left the verdict open."""
    _, gradients, results = trial.run_rule(trial.cotangents[0])
    for mark in (np.isnan, np.isinf):
        for n, y in enumerate([*results, *gradients]):
            if (marked := mark(np.asarray(y))).any():
                index = tuple(np.argwhere(marked)[0].tolist())
                return nans.origin(trial, trial.cotangents[0], n, index)
    return None


def _entry(leaf: Leaf, found: Finding) -> tuple[int, float]:
    """The witness's place in the vector of the inputs, and its value; of a complex one, the part
    that is further off."""
    error = complex(found.got - found.expected)
    flat = int(np.ravel_multi_index(found.index, leaf.shape)) if found.index else 0
    if abs(error.imag) > abs(error.real):
        return leaf.start + leaf.width * flat + 1, -found.got.imag
    return leaf.start + leaf.width * flat, found.got.real
