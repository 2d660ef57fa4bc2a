"""Judges a function's custom rules at their own sites, and says which of them is to blame."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from refgrad.certifier.checks import gradient, running
from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.findings.opinions import AUTODIFF, DIFFERENCES, opinions
from refgrad.certifier.findings.origin import Origin
from refgrad.certifier.oracles import tolerances as tol
from refgrad.certifier.oracles.autodiff import Truth
from refgrad.certifier.oracles.turn import Ruling
from refgrad.certifier.origins import places
from refgrad.certifier.origins.judging import Court, Hearing
from refgrad.certifier.origins.repairs import Repairs
from refgrad.certifier.tracing.layout import Leaf
from refgrad.certifier.trial import Trial

type Group = Sequence[Hearing]  # the sites at which one rule fails

UNTRIED = (
    "the rule {} is wrong by itself, and something hidden prevents the test of whether that "
    "matters here. Mend it, or pass a plain JAX version of the function as reference=."
)


class Rules:
    """What a court finds at one point. Its sites are put to one `check`, if they can run."""

    def __init__(
        self,
        court: Court,
        trial: Trial,
        announce: Callable[[str], None],
        check: str = "gradient",
    ) -> None:
        self.court, self.trial, self.announce = court, trial, announce
        self.checks = {name: running.ALL[name] for name in ("type", check)}

    @cached_property
    def hearings(self) -> list[Hearing]:
        return list(self.court.hearings(self.trial, self.checks, self.announce))

    @cached_property
    def repairs(self) -> Repairs:
        return Repairs(self.trial, [hearing for hearing in self.hearings if hearing.findings])

    def gradient(self, trial: Trial) -> Certificate:
        """The gradient check. In a large function a wrong formula shows far sooner at its site."""
        large = trial.doubles.size > tol.LARGE or len(trial.inputs.leaves) > tol.DIRECTIONS
        if large and self.court.sites and not trial.has_nan_gradient:
            if found := self._wrong_formulas():
                return Certificate(found, oracles=(AUTODIFF, DIFFERENCES))
            self.announce("gradient")
        return gradient.check(trial)

    def unfelt(self) -> Certificate:
        """What is wrong at a site, though the whole function has passed every check."""
        if found := self._wrong_formulas():
            return Certificate(found)
        subject = self.trial.subject
        for group in self._groups("gradient"):
            origin = self._origin(group[0], group)
            if not self.repairs.can_try(group):
                if subject.truth is subject.function:
                    return Certificate(reason=UNTRIED.format(origin.name), origin=origin)
            elif self.repairs.harms_rounding(group):
                name = f"{origin.name}'s {origin.argument}"
                witnessed = replace(group[0].findings[0], argnum=None, name=name, path="")
                return Certificate((replace(witnessed, origin=origin),))
        return Certificate()

    def origin(self, check: str, leaf: Leaf | None) -> tuple[Origin, set[Leaf]] | None:
        """The rule that explains why an array failed a check, and all arrays that it explains."""
        subject = self.trial.subject
        for group in self._groups(check):
            assert subject.function.jaxpr
            spots = [hearing.site.spot for hearing in group]
            reached = places.upstream(subject.function.jaxpr, spots, subject.inputs)
            tried = check == "gradient" and self.repairs.can_try(group)
            if tried and leaf in (harm := self.repairs.formula_harm(group)):
                return self._guilty(group), {x for x in harm if harm[x].is_all}
            if (not leaf or leaf in reached) and (not tried or self.repairs.harms_rounding(group)):
                return self._origin(group[0], group), reached
        return None

    def covered(self) -> Iterator[str]:
        """Each rule, and how many of its calls were certified by themselves."""
        by_rule = defaultdict(list)
        for hearing in self.hearings:
            by_rule[hearing.site.rule].append(hearing)
        for rule, hearings in by_rule.items():
            calls = sum(hearing.calls for hearing in hearings)
            certified = sum(hearing.certified for hearing in hearings)
            if certified < calls:
                yield f"{rule.name} ({certified:,} of {calls:,} call{'s' * (calls > 1)})"
            elif calls:
                yield rule.name + f" ({calls:,} calls)" * (calls > 1)

    def _groups(self, check: str) -> list[Group]:
        groups = defaultdict(list)
        for hearing in self.hearings:
            if hearing.findings and hearing.findings[0].check == check:
                groups[hearing.site.rule].append(hearing)
        return list(groups.values())

    def _wrong_formulas(self) -> tuple[Finding, ...]:
        groups = (group for group in self._groups("gradient") if self.repairs.can_try(group))
        return tuple(
            found
            for group in groups
            if self.repairs.formula_harm(group)
            for found in self._harmed(group)
        )

    def _harmed(self, group: Group) -> Iterator[Finding]:
        turn, expected, origin = self.repairs.turn, self.repairs.truth, self._guilty(group)
        truth = Truth(expected, np.zeros(self.trial.inputs.size, bool))
        for n, (leaf, harm) in enumerate(self.repairs.formula_harm(group).items()):
            ruling = Ruling(leaf, "formula", harm.wrong, expected[:, leaf.span])
            said = {} if n else {"opinions": partial(opinions, turn, truth, ruling)}
            found = witness.of_gradient(turn, ruling, origin.cause, **said)
            yield replace(found, origin=origin, upstream=n > 0)

    def _guilty(self, group: Group) -> Origin:
        """The first call that does harm by itself."""
        return self._origin(
            next((h for h in group[:-1] if self.repairs.formula_harm([h])), group[-1]), group
        )

    def _origin(self, hearing: Hearing, group: Group) -> Origin:
        found, site = hearing.findings[0], hearing.site
        wrong = [f.argnum for f in hearing.findings if f.argnum is not None]
        origin = site.origin(self.trial.subject, wrong)
        summary, cause = origin.summary, f"at that call, {found.cause}"
        if site.calls > 1:
            summary += f", in call {site.call} of {site.calls}"
        if len(group) > 1:
            summary += f" and in {len(group) - 1} more"
        if 0 < found.wrong < witness.NEARLY_ALL * found.size:
            cause += f" ({found.wrong:,} of {found.size:,} elements: {found.where})"
        return replace(origin, summary=summary, cause=cause, iteration=hearing.iteration)
