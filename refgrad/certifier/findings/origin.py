"""Where in the user's program a fault begins."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}  {self.text}".rstrip()


@dataclass(frozen=True)
class Origin:
    kind: Literal["rule", "nan", "stop_gradient", "guard"]
    name: str  # of the rule or the op
    summary: str
    cause: str = ""
    remedy: str = ""
    argument: str = ""  # of a rule: the one whose cotangent is wrong
    call: int | None = None  # which of that rule's calls, counted from 1 in the program's order
    line: Line | None = None  # the user's
    library: Line | None = None  # the line of a library that `line` calls
    in_rule: Line | None = None
    others: tuple[Line, ...] = ()  # that share the blame
    layer: str = ""  # from the name stack
    near: str = ""  # the nearest parameter upstream, which tells layers of one name apart
    iteration: tuple[int, ...] = ()  # of each loop around it, outermost first

    def rows(self) -> Iterator[tuple[str, str | Line]]:
        layer = ", ".join(filter(None, [self.layer, self.near and f"near {self.near}"]))
        nested = ", outermost loop first" * (len(self.iteration) > 1)
        iteration = f"{', '.join(map(str, self.iteration))} (counted from 0{nested})"
        rows: list[tuple[str, str | Line | None]] = [
            ("origin", self.summary),
            ("line", self.line),
            ("library", self.library),
            ("in rule", self.in_rule),
            *(("and", line) for line in self.others),
            ("layer", layer),
            ("iteration", iteration if self.iteration else None),
            ("cause", self.cause),
            ("remedy", self.remedy),
        ]
        return ((label, text) for label, text in rows if text)
