"""What a certification returns, and how it reads."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from refgrad.certifier.findings.origin import Line, Origin

SHOWN = 3  # findings that a report spells out, so that it fits on one screen
SPELLED = 4  # elements of a cotangent that it spells out


class Verdict(StrEnum):
    CERTIFIED = "certified"
    REFUTED = "refuted"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Finding:
    """A witness against the rule. `argnum` is `None` if it concerns the result or the whole."""

    check: str
    cause: str
    argnum: int | None = None
    name: str = ""
    path: str = ""
    index: tuple[int, ...] | None = None
    got: Any = None
    expected: Any = None
    wrong: int = 0
    size: int = 0
    where: str = ""
    oracles: dict[str, Any] = field(default_factory=dict)  # what each said at `index`
    picture: list[list[float]] | None = field(default=None, repr=False)  # share wrong, by block
    origin: Origin | None = None
    upstream: bool = False  # whether it only follows from the origin of an earlier finding
    # Under which `got` is the gradient: an array for each float result. It is not stored.
    cotangent: list[np.ndarray] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        subject = self.name + self.path
        if self.argnum is not None:
            subject += f" (argument {self.argnum})"
        heading = f"{self.check} of {subject}" if subject else self.check
        if self.wrong:
            heading += f": {self.wrong:,} of {self.size:,} elements wrong ({self.where})"
        rows = {} if self.origin and self.cause in self.origin.cause else {"cause": self.cause}
        if self.got is not None:
            at = f"at {list(self.index)}" if self.index else "value"
            rows[at] = f"got {_number(self.got)}"
            rows[at] += f", expected {_number(self.expected)}" * (self.expected is not None)
        if cotangent := self._cotangent():
            rows["cotangent"] = cotangent
        if self.oracles:
            rows["oracles"] = ", ".join(f"{k} {_number(v)}" for k, v in self.oracles.items())
        return "\n".join([heading, *(_row(label, text) for label, text in rows.items())])

    def _cotangent(self) -> str:
        """Nothing for the 1 that `jax.grad` gives a scalar."""
        if self.cotangent is None:
            return ""
        if sum(g.size for g in self.cotangent) > SPELLED:
            return "this finding's .cotangent, as given to jax.vjp"
        values = [x for g in self.cotangent for x in g.ravel().tolist()]
        return "" if values == [1] else ", ".join(map(_number, values))


@dataclass(frozen=True)
class Cost:
    """A compiled forward plus backward pass."""

    flops: float
    bytes: float
    residual_bytes: int


@dataclass(frozen=True)
class Certificate:
    findings: tuple[Finding, ...] = ()
    reason: str = ""  # why something could not be decided, and what would decide it
    oracles: tuple[str, ...] = ()  # those that had a say
    resolution: float | None = None  # the smallest relative error that would have been caught
    costs: dict[str, Cost] = field(default_factory=dict)
    checks: tuple[str, ...] = ()
    subject: str = ""
    device: str = ""
    reproduce: str = ""
    hidden: tuple[str, ...] = ()  # what the oracles could not see, and why
    origin: Origin | None = None  # of the first finding, or of a NaN that left the verdict open
    rules: tuple[str, ...] = ()  # the custom rules that were judged at their own sites
    data: tuple[str, ...] = ()  # the arrays that were not differentiated, since they hold NaN

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return Verdict.REFUTED
        return Verdict.INCONCLUSIVE if self.reason or not self.checks else Verdict.CERTIFIED

    def __bool__(self) -> bool:
        return self.verdict is Verdict.CERTIFIED

    def __str__(self) -> str:
        text = "\n".join([f"{self.verdict}: {self.subject} on {self.device}", *self._details()])
        return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)

    def to_dict(self) -> dict[str, Any]:
        """The certificate as strict JSON data; numbers that JSON lacks become text."""
        findings = tuple(replace(finding, cotangent=None) for finding in self.findings)
        data = asdict(replace(self, findings=findings))
        for finding in data["findings"]:
            del finding["cotangent"]
        return _plain({"verdict": str(self.verdict), **data})

    def _details(self) -> Iterator[str]:
        leading = [finding for finding in self.findings if not finding.upstream]
        for earlier, finding in pairwise([Finding("", ""), *leading[:SHOWN]]):
            if finding.origin != earlier.origin:
                yield from _origin(finding.origin)
            yield textwrap.indent(str(finding), "  ")
        if upstream := [finding for finding in self.findings if finding.upstream]:
            yield _row("upstream", _named(upstream), "  ")
        if rest := leading[SHOWN:]:
            yield _row("and more", _named(rest), "  ")
        if self.verdict is Verdict.INCONCLUSIVE:
            yield from _origin(self.origin)
            yield _row("because", self.reason, "  ")
        if self:
            yield _row("checked", ", ".join(self.checks), "  ")
            if self.rules:
                yield _row("rules", ", ".join(self.rules), "  ")
            yield _row("against", " and ".join(self.oracles), "  ")
            if self.resolution is not None:
                error = _rounded_up(self.resolution)
                seen = f"a relative error of {error:.1g} in an argument's whole gradient"
                yield _row("would see", seen, "  ")
        if self.data:
            yield _row("as data", f"{_listed(self.data)}, for holding NaN", "  ")
        for text in self.hidden:
            yield _row("hidden", text, "  ")
        for name, cost in self.costs.items():
            figures = f"{cost.flops:,.0f} FLOPs, {cost.bytes:,.0f} bytes moved"
            yield _row(name, f"{figures}, {cost.residual_bytes:,} bytes saved", "  ")
        if not self:
            yield _row("reproduce", self.reproduce, "  ")


def _origin(origin: Origin | None) -> Iterator[str]:
    return (_row(label, text) for label, text in origin.rows()) if origin else iter(())


def _named(findings: Iterable[Finding]) -> str:
    return _listed(list(dict.fromkeys(f.name + f.path or f.check for f in findings)))


def _listed(names: Sequence[str], width: int = 70) -> str:
    """As many as fit on a line."""
    count = max(1, sum(end <= width for end in accumulate(len(name) + 2 for name in names)))
    return ", ".join(names[:count]) + f" and {len(names) - count} more" * (count < len(names))


def _row(label: str, text: str | Line, indent: str = "  ") -> str:
    if isinstance(text, Line):  # source is not reflowed
        return f"{indent}{label:<10} {text}"
    return textwrap.fill(
        text,
        96,
        initial_indent=f"{indent}{label:<10} ",
        subsequent_indent=" " * (len(indent) + 11),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _rounded_up(x: float) -> float:
    """To one digit, so that the report claims no more than was seen."""
    unit = 10.0 ** math.floor(math.log10(x))
    return math.ceil(x / unit) * unit


def _number(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float | complex) else str(value)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    lacking = isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if lacking else value
