"""What a certification returns, and how it reads."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

SHOWN = 3  # findings that a report spells out, so that it fits on one screen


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

    def __str__(self) -> str:
        subject = self.name + self.path
        if self.argnum is not None:
            subject += f" (argument {self.argnum})"
        heading = f"{self.check} of {subject}" if subject else self.check
        if self.wrong:
            heading += f": {self.wrong:,} of {self.size:,} elements wrong ({self.where})"
        rows = {"cause": self.cause}
        if self.got is not None:
            at = f"at {list(self.index)}" if self.index else "value"
            rows[at] = f"got {_number(self.got)}, expected {_number(self.expected)}"
        if self.oracles:
            rows["oracles"] = ", ".join(f"{k} {_number(v)}" for k, v in self.oracles.items())
        return "\n".join([heading, *(_row(label, text) for label, text in rows.items())])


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
        return _plain({"verdict": str(self.verdict), **asdict(self)})

    def _details(self) -> Iterator[str]:
        for finding in self.findings[:SHOWN]:
            yield textwrap.indent(str(finding), "  ")
        if rest := self.findings[SHOWN:]:
            names = dict.fromkeys(f.name + f.path or f.check for f in rest)
            yield _row("and more", textwrap.shorten(", ".join(names), 160), "  ")
        if self.verdict is Verdict.INCONCLUSIVE:
            yield _row("because", self.reason, "  ")
        if self:
            yield _row("checked", ", ".join(self.checks), "  ")
            yield _row("against", " and ".join(self.oracles), "  ")
            if self.resolution is not None:
                error = _rounded_up(self.resolution)
                seen = f"a relative error of {error:.1g} in an argument's whole gradient"
                yield _row("would see", seen, "  ")
        for text in self.hidden:
            yield _row("hidden", text, "  ")
        for name, cost in self.costs.items():
            figures = f"{cost.flops:,.0f} FLOPs, {cost.bytes:,.0f} bytes moved"
            yield _row(name, f"{figures}, {cost.residual_bytes:,} bytes saved", "  ")
        if not self:
            yield _row("reproduce", self.reproduce, "  ")


def _row(label: str, text: str, indent: str = "  ") -> str:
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
