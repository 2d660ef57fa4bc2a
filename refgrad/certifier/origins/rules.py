"""Judges a function's custom rules at their own sites, and says which of them is to blame."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from refgrad.certifier.checks import gradient, running
from refgrad.certifier.findings import witness
from refgrad.certifier.findings.certificate import Certificate, Finding
from refgrad.certifier.findings.opinions import AUTODIFF, DIFFERENCES, opinions
from refgrad.certifier.findings.origin import Origin
from refgrad.certifier.oracles.autodiff import Truth
from refgrad.certifier.oracles.turn import Ruling
from refgrad.certifier.origins.judging import Court, Hearing
from refgrad.certifier.origins.repairs import Repairs
from refgrad.certifier.tracing.layout import Leaf, Vector
from refgrad.certifier.trial import Trial

type Group = Sequence[Hearing]  # the sites at which one rule fails one check


class Rules:
    """What a court finds at one point."""

    def __init__(
        self,
        court: Court,
        trial: Trial,
        announce: Callable[[str], None],
        checks: Mapping[str, running.Check] = running.ALWAYS,
    ) -> None:
        self.court, self.trial, self.announce, self.checks = court, trial, announce, checks

    @cached_property
    def hearings(self) -> list[Hearing]:
        return list(self.court.hearings(self.trial, self.checks, self.announce))

    @cached_property
    def repairs(self) -> Repairs:
        return Repairs(self.trial, [hearing for hearing in self.hearings if hearing.findings])

    def gradient(self, trial: Trial) -> Certificate:
        """The gradient check. A wrong formula shows sooner at its site than in the whole."""
        if self.court.sites and not trial.has_nan_gradient:
            for group in self._groups("gradient"):
                if self.repairs.can_try(group) and (harm := self.repairs.formula_harm(group)):
                    alone = (h for h in group[:-1] if self.repairs.formula_harm([h]))
                    origin = self._origin(next(alone, group[-1]), group)
                    found = tuple(self._harmed(harm, origin))
                    return Certificate(found, oracles=(AUTODIFF, DIFFERENCES))
            self.announce("gradient")
        return gradient.check(trial)

    def unfelt(self) -> tuple[Finding, ...]:
        """What is wrong at a site, though the whole function has passed every check."""
        subject = self.trial.subject
        for group in self._groups():
            if self._is_to_blame(group, untried=subject.truth is subject.function):
                found, origin = group[0].findings[0], self._origin(group[0], group)
                name = f"{origin.name}'s {origin.argument or 'result'}"
                return (replace(found, argnum=None, name=name, path="", origin=origin),)
        return ()

    def origin(self, check: str) -> Origin | None:
        """The rule that explains why the whole function failed this check."""
        guilty = (group for group in self._groups(check) if self._is_to_blame(group, untried=True))
        return next((self._origin(group[0], group) for group in guilty), None)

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

    def _groups(self, check: str | None = None) -> list[Group]:
        groups = defaultdict(list)
        for hearing in self.hearings:
            if hearing.findings and check in (None, failed := hearing.findings[0].check):
                groups[hearing.site.rule, failed].append(hearing)
        return list(groups.values())

    def _is_to_blame(self, group: Group, untried: bool) -> bool:
        """`untried` is the answer where no repair can be tried."""
        if group[0].findings[0].check != "gradient":
            return True
        if not self.repairs.can_try(group):
            return untried
        return bool(self.repairs.formula_harm(group)) or self.repairs.harms_rounding(group)

    def _harmed(self, harm: Mapping[Leaf, Vector], origin: Origin) -> Iterator[Finding]:
        turn, expected = self.repairs.turn, self.repairs.truth
        truth = Truth(expected, np.zeros(self.trial.inputs.size, bool))
        for n, (leaf, wrong) in enumerate(harm.items()):
            ruling = Ruling(leaf, "formula", wrong, expected[:, leaf.span])
            said = {} if n else {"opinions": partial(opinions, turn, truth, ruling)}
            found = witness.of_gradient(turn, ruling, origin.cause, **said)
            yield replace(found, origin=origin, upstream=n > 0)

    def _origin(self, hearing: Hearing, group: Group) -> Origin:
        found, site = hearing.findings[0], hearing.site
        origin = site.origin(self.trial.subject, found.argnum)
        call = f", in call {site.call} of {site.calls}" * (site.calls > 1)
        more = f" and in {len(group) - 1} more" * (len(group) > 1)
        extent = f" ({found.wrong:,} of {found.size:,} elements: {found.where})"
        return replace(
            origin,
            summary=origin.summary + call + more,
            cause=found.cause + extent * (0 < found.wrong < witness.NEARLY_ALL * found.size),
            iteration=hearing.iteration,
        )
