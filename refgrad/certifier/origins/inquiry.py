"""Judges a function's rules at their own sites, and gives each finding its origin."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from refgrad.certifier.checks import gradient, running
from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import SHOWN, Certificate, Finding
from refgrad.certifier.findings.opinions import AUTODIFF, DIFFERENCES, opinions
from refgrad.certifier.findings.origin import Origin
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.autodiff import Truth
from refgrad.certifier.oracles.turn import Ruling
from refgrad.certifier.origins import nans, places
from refgrad.certifier.origins.guards import Guards
from refgrad.certifier.origins.judging import Court, Hearing
from refgrad.certifier.origins.repairs import Repairs
from refgrad.certifier.origins.sites import Site, Sites
from refgrad.certifier.tracing.layout import Leaf, Vector
from refgrad.certifier.tracing.subject import Subject
from refgrad.certifier.trial import Trial

type Findings = tuple[Finding, ...]


class Parts:
    """What an inquiry needs of a function, whatever the point."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.sites = subject, Sites(subject)

    @cached_property
    def court(self) -> Court:
        return Court(self.subject, [] if self.sites.is_one_rule else self.sites.custom, tol.CALLS)


class Inquiry:
    def __init__(self, parts: Parts, trial: Trial, announce: Callable[[str], None]) -> None:
        self.parts, self.sites, self.trial, self.announce = parts, parts.sites, trial, announce

    # ------------------------------------------------------------ verdicts

    def gradient(self, trial: Trial) -> Certificate:
        """The gradient check. A wrong formula shows sooner at its site than in the whole."""
        if not self.parts.court.sites or not np.isfinite(self._usual_gradient).all():
            return gradient.check(trial)
        for group in _by_rule(self.hearings, "gradient"):
            if self.repairs.can_try(group) and (harm := self.repairs.formula_harm(group)):
                alone = (h for h in group[:-1] if self.repairs.formula_harm([h]))
                origin = self._origin(next(alone, group[-1]), group)
                return Certificate(
                    tuple(self._harmed(harm, origin)), oracles=(AUTODIFF, DIFFERENCES)
                )
        return gradient.check(trial)

    def unfelt(self) -> Findings:
        """What is wrong at a site, though every check of the whole function has passed."""
        for group in _by_rule(self.hearings):
            if self._is_to_blame(self.repairs, group, whole_passed=True):
                found, origin = group[0].findings[0], self._origin(group[0], group)
                name = f"{origin.name}'s {origin.argument or found.name}"
                return (replace(found, argnum=None, name=name, path="", origin=origin),)
        return ()

    def covered(self) -> tuple[str, ...]:
        """Each rule, and how many of its calls were certified by themselves."""
        if self.sites.is_one_rule:
            return tuple(rule.name for rule in self.sites.rules.values() if not rule.is_jaxs)
        certified, calls = Counter[Any](), Counter[Any]()
        for hearing in self.hearings:
            certified[hearing.site.rule] += hearing.certified
            calls[hearing.site.rule] += hearing.site.iterations
        return tuple(
            rule.name
            + (
                f" ({certified[rule]:,} of {n:,} calls)"
                if certified[rule] < n
                else f" ({n:,} calls)" * (n > 1)
            )
            for rule, n in calls.items()
        )

    @cached_property
    def hearings(self) -> list[Hearing]:
        return list(self.parts.court.hearings(self.trial, running.ALWAYS, self.announce))

    @cached_property
    def repairs(self) -> Repairs:
        return Repairs(self.trial, [hearing for hearing in self.hearings if hearing.findings])

    @cached_property
    def _usual_gradient(self) -> Vector:
        return self.trial.rule(self.trial.cotangents[:1])[0]

    def _is_to_blame(self, repairs: Repairs, group: Sequence[Hearing], whole_passed: bool) -> bool:
        subject = self.trial.subject
        if group[0].findings[0].check != "gradient":
            return True
        if repairs.can_try(group):
            return bool(repairs.formula_harm(group)) or repairs.harms_rounding(group)
        return not whole_passed or subject.truth is subject.function

    def _harmed(self, harm: Mapping[Leaf, Vector], origin: Origin) -> Iterator[Finding]:
        turn, expected = self.repairs.turn, self.repairs.truth
        truth = Truth(expected, np.zeros(self.trial.inputs.size, bool))
        for n, (leaf, wrong) in enumerate(harm.items()):
            ruling = Ruling(leaf, "formula", wrong, expected[:, leaf.span])
            said = {} if n else {"opinions": partial(opinions, turn, truth, ruling)}
            found = witness.of_gradient(turn, ruling, origin.cause, **said)
            yield replace(found, origin=origin, upstream=n > 0)

    # ------------------------------------------------------------ origins

    def located(self, findings: Findings, checks: Mapping[str, running.Check]) -> Findings:
        """The findings with their origins. One origin may explain several of them."""
        self.announce("locating the fault")
        done, rest = [], list(findings)
        for _ in range(SHOWN):
            if not rest or rest[0].origin:
                break
            first, *rest = rest
            origin, explains = self._search(first, checks) or (None, lambda _: False)
            done.append(replace(first, origin=origin))
            done += [replace(f, origin=origin, upstream=True) for f in rest if explains(f)]
            rest = [f for f in rest if not explains(f)]
            if not origin:
                break
        return *done, *rest

    def undefined(self) -> Origin | None:
        """The origin of a NaN or an infinity that has left the verdict open."""
        trial, (_, _, results) = self.trial, self.trial.run_rule()
        for mark in (np.isnan, np.isinf):
            for n, y in enumerate(
                [*results, *trial.inputs.narrowed(self._usual_gradient, dual=True)]
            ):
                if (marked := mark(np.asarray(y))).any():
                    index = tuple(np.argwhere(marked)[0].tolist())
                    return nans.origin(trial, trial.cotangents[0], n, index)
        return None

    def _search(self, found: Finding, checks: Mapping) -> tuple[Origin, Callable] | None:
        trial, leaves = self.trial, self.trial.inputs.leaves
        leaf = _leaf(trial, found)
        cotangent = (
            None if found.cotangent is None else trial.outputs.pack(found.cotangent, dual=True)
        )
        if (
            found.check == "gradient"
            and leaf
            and cotangent is not None
            and not np.isfinite(found.got)
        ):
            result = len(trial.outputs.leaves) + leaves.index(leaf)
            if origin := nans.origin(trial, cotangent, result, found.index or ()):
                return origin, lambda other: not np.isfinite(other.got)
        if self.sites.is_one_rule:
            return self._of_the_one_rule(found), lambda _: False
        if blamed := self._blamed(self.hearings, found):
            return blamed
        if found.check == "gradient" and leaf and cotangent is not None:
            position, got = _entry(leaf, found)
            if guard := self._guards.origin(cotangent, position, got):
                upstream = {leaves[i] for i in guard[1]}
                return guard[0], lambda other: _leaf(trial, other) in upstream
        further = {found.check: checks[found.check]} if found.check in checks else {}
        heard = {h.site for h in self.hearings if h.site.iterations <= tol.CALLS or h.findings}
        sites = [s for s in self.sites.all if s not in heard or found.check not in running.ALWAYS]
        everything = Court(trial.subject, sites).hearings(
            trial, {"type": checks["type"]} | further, self.announce
        )
        return self._blamed(list(everything), found)

    def _blamed(
        self, hearings: Sequence[Hearing], found: Finding
    ) -> tuple[Origin, Callable] | None:
        own = hearings is self.hearings
        repairs = self.repairs if own else Repairs(self.trial, [h for h in hearings if h.findings])
        for group in _by_rule(hearings, found.check):
            if self._is_to_blame(repairs, group, whole_passed=False):
                return self._origin(group[0], group), lambda other: True
        return None

    @cached_property
    def _guards(self) -> Guards:
        return Guards(self.trial)

    def _origin(self, hearing: Hearing, group: Sequence[Hearing]) -> Origin:
        found, site = hearing.findings[0], hearing.site
        others = [h.site.call for h in group if h is not hearing]
        call = f", in call {site.call} of {site.calls}" * (site.calls > 1)
        call += f" and in {len(others)} more" * bool(others)
        where = f" ({found.wrong:,} of {found.size:,} elements: {found.where})"
        cause = found.cause + where * (0 < found.wrong < found.size)
        return replace(
            self._at(site, found.argnum, found.check, call),
            cause=cause,
            iteration=hearing.iteration,
        )

    def _of_the_one_rule(self, found: Finding) -> Origin:
        (site,), jaxpr, leaf = (
            self.sites.all,
            self.trial.subject.function.jaxpr,
            _leaf(self.trial, found),
        )
        assert jaxpr
        chosen = {self.trial.inputs.leaves.index(leaf): ""} if leaf else {}
        fed = [i for i, x in enumerate(places.nearest_inputs(jaxpr, site.spot, chosen)) if x]
        return replace(self._at(site, fed[0] if len(fed) == 1 else None, found.check), near="")

    def _at(self, site: Site, position: int | None, check: str, call: str = "") -> Origin:
        subject = self.trial.subject
        assert subject.function.jaxpr
        argument = "" if position is None else site.argument(position)
        what = f", for its argument {argument}" * bool(argument)
        with subject.on_device():
            source = site.source(position, subject.device)
        return Origin(
            "rule",
            site.rule.name,
            f"the rule {site.rule.name}{what}{call}",
            argument=argument,
            call=site.call,
            in_rule=source,
            near=places.nearest_parameter(subject.function.jaxpr, site.spot, self.trial.inputs),
            **places.place(site.spot),
        )


def _by_rule(hearings: Sequence[Hearing], check: str | None = None) -> list[list[Hearing]]:
    """Those that failed, if need be in one check, with each rule's together."""
    groups: dict[Any, list[Hearing]] = {}
    for hearing in hearings:
        if hearing.findings and check in (None, hearing.findings[0].check):
            groups.setdefault((hearing.site.rule, hearing.findings[0].check), []).append(hearing)
    return list(groups.values())


def _leaf(trial: Trial, found: Finding) -> Leaf | None:
    return next((x for x in trial.inputs if (x.argnum, x.path) == (found.argnum, found.path)), None)


def _entry(leaf: Leaf, found: Finding) -> tuple[int, float]:
    """The witness's place in the vector of the inputs, and its value. Of a complex one, that of
    the part that is further off."""
    error = complex(found.got - found.expected)
    flat = int(np.ravel_multi_index(found.index, leaf.shape)) if found.index else 0
    if abs(error.imag) > abs(error.real):
        return leaf.start + leaf.width * flat + 1, -found.got.imag
    return leaf.start + leaf.width * flat, found.got.real
