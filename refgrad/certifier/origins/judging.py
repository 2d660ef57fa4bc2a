"""Certifies each call of a rule by itself, on the values that reach it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from refgrad.certifier.checks import running
from refgrad.certifier.findings.certificate import Finding
from refgrad.certifier.origins.sites import Site
from refgrad.certifier.origins.trails import ORDINARY
from refgrad.certifier.origins.visiting import Recorder, lengths
from refgrad.certifier.tracing.doubles import Doubles
from refgrad.certifier.tracing.failures import Raised, users_code
from refgrad.certifier.tracing.opening import FOREIGN
from refgrad.certifier.tracing.subject import Subject
from refgrad.certifier.trial import Trial
from refgrad.core.dtypes import is_inexact
from refgrad.core.walker import equations


@dataclass(frozen=True, eq=False)
class Hearing:
    """What came of one site. Its iterations are tried in order, as far as the first that fails."""

    site: Site
    calls: int  # fewer than the site's iterations, if a branch skips it
    certified: int
    doubles: Doubles | None = None
    iteration: tuple[int, ...] = ()
    findings: tuple[Finding, ...] = ()


class Court:
    """Compiles once for all points, and once for all sites that run the same program."""

    def __init__(self, subject: Subject, sites: Sequence[Site], most: int | None = None) -> None:
        """Of a site in a loop, at `most` so many iterations are tried, evenly spread."""
        self.subject, self.sites, self.most = subject, sites, most
        self.by_site: dict[Site, Doubles] = {}
        self.by_program: dict[Any, Doubles] = {}

    @cached_property
    def recorder(self) -> Recorder:
        wanted = {site.spot: _spread(site.iterations, self.most) for site in self.sites}
        return Recorder(self.subject, wanted)

    def hearings(
        self, trial: Trial, checks: Mapping[str, running.Check], announce: Callable[[str], None]
    ) -> Iterator[Hearing]:
        recorded = self.recorder(trial.variables, trial.constants) if self.sites else {}
        for site in self.sites:
            announce(f"{site.rule.name}, call {site.call} of {site.calls}")
            yield self._hearing(site, *recorded.pop(site.spot), checks, trial.seed)

    def _hearing(
        self, site: Site, numbers: np.ndarray, columns: list, checks: Mapping, seed: int
    ) -> Hearing:
        certified, tried = 0, len(self.recorder.wanted[site.spot])
        calls = len(numbers) if tried == site.iterations else site.iterations
        for row, number in enumerate(numbers):
            inputs = tuple(_defined(column[row, ...]) for column in columns)
            doubles = self._doubles(site, inputs)
            results = running.run(checks, Trial(doubles, inputs, seed)).values()
            if findings := list(results)[-1].findings:
                iteration = tuple(map(int, np.unravel_index(number, lengths(site.spot))))
                return Hearing(site, calls, certified, doubles, iteration, findings)
            certified += not any(result.reason for result in results)
        return Hearing(site, calls, certified)

    def _doubles(self, site: Site, inputs: tuple) -> Doubles:
        if site not in self.by_site:
            if (key := self._program(site)) not in self.by_program:
                backend = self.subject.device.platform
                alone = Subject(site.function, inputs, argnums=site.moving, backend=backend)
                self.by_program[key] = Doubles(alone)
            self.by_site[site] = self.by_program[key]
        return self.by_site[site]

    def _program(self, site: Site) -> Any:
        """All that decides what a site computes. Calls of one rule may differ in an option."""
        try:
            with users_code(), self.subject.on_device():
                primal = jax.make_jaxpr(site.function)(*(var.aval for var in site.eqn.invars))
                jaxprs = primal, site.pullback
                if any(eqn.primitive.name in FOREIGN for j in jaxprs for eqn in equations(j)):
                    return site  # its text would not tell one callback from another
                return site.moving, site.used, *(part for j in jaxprs for part in _contents(j))
        except Raised:
            return site


def _contents(jaxpr: Jaxpr) -> Iterator[str | bytes]:
    def run(*args: Any) -> list:
        return jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *args)

    yield jax.jit(run).lower(*jaxpr.in_avals).as_text()
    inner = (body for eqn in equations(jaxpr) for body in jaxprs_in_params(eqn.params))
    for constant in (x for body in (jaxpr, *inner) for x in body.consts):
        yield np.asarray(jax.random.key_data(constant) if _is_key(constant) else constant).tobytes()


def _defined(x: Any) -> Any:
    """A NaN that is masked further on must not keep the rest of a call from being judged."""
    return np.where(np.isnan(x), np.asarray(ORDINARY, x.dtype), x) if is_inexact(x) else x


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _spread(count: int, most: int | None) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most or count)).round().astype(int)
