"""Records: what is stored about each case."""

from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 1


class Verdict(StrEnum):
    """The certifier's verdicts, and the two of a case that it could not judge. Worst first."""

    REFUTED = "refuted"
    ERROR = "error"
    INCONCLUSIVE = "inconclusive"
    UNSUPPORTED = "unsupported"
    CERTIFIED = "certified"

    @property
    def failed(self) -> bool:
        return self not in (Verdict.CERTIFIED, Verdict.UNSUPPORTED)

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)


Mishap = Literal["raised", "crashed", "timeout", "memory"]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Finding(Frozen):
    """What the reports use of a certificate's finding. Its other fields are stored as they are."""

    model_config = ConfigDict(extra="allow")

    check: str = ""
    argnum: int | None = None
    name: str | None = None
    where: str | None = None
    picture: list[list[float]] | None = None


class Outcome(Frozen):
    """What running a job came to."""

    verdict: Verdict
    error: Mishap | None = None
    reason: str | None = None  # why there is no judgement, in a line
    report: str = ""  # the whole explanation of a failure
    findings: list[Finding] = []
    device: str = ""
    oracles: list[str] = []
    resolution: float | None = None


class Place(Frozen):
    """Where a case stands in its sweep, so that a merge can tell which are missing."""

    sweep: str  # a digest of all its cases
    code: str  # and of all their code
    index: int = Field(ge=0)
    size: int = Field(ge=1)
    shards: int = Field(ge=1)


class Shrunk(Frozen):
    """The smallest failing shape that was found, and the shapes that were tried on the way."""

    case: str
    sizes: dict[str, int]
    report: str
    findings: list[Finding]
    command: str
    tried: list[tuple[dict[str, int], Verdict]]


class Label(Frozen):
    format: int = FORMAT
    case: str
    target: str


class Record(Outcome, Label):
    """One line of results.jsonl."""

    family: str = ""
    dtype: str = ""
    form: str = ""  # the case with names for its sizes
    sizes: dict[str, int] = {}
    command: str = ""
    shrunk: Shrunk | None = None
    seconds: float = 0
    memory: int = 0  # the most that the worker was seen to hold, in bytes
    versions: dict[str, str] = {}
    code: str = ""  # a digest of refgrad's source and the target's file
    environment: str = ""  # a digest of the versions, the device and JAX's settings
    program: str = ""  # a digest of a user's function as it was traced
    sources: dict[str, str] = {}  # a digest of each of the user's modules
    surroundings: str = ""  # a digest of the variables and packages, until its run has finished
    unconfirmed: bool = False  # from an earlier run, and not yet found to hold in this one
    place: Place | None = None


def mishap(kind: Mishap, reason: str, details: str = "") -> Outcome:
    report = f"{reason}\n\n{details}".strip()
    return Outcome(verdict=Verdict.ERROR, error=kind, reason=reason, report=report)
