"""The keys of a sweep, and the spellings that each accepts."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from refgrad import core
from refgrad.certifier import BACKENDS, CHECKS
from refgrad.sweeps.mistakes import UsageError, suggestion

LARGEST_SIZE = 2**31 - 1
DOMAINS = {
    domain.name: domain
    for domain in (core.REALS, core.POSITIVE, core.NONZERO, core.TIES, core.MASK, core.KEY.domain)
}
INTEGERS = (*(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), "bool")
ALIASES = {"bf16": "bfloat16", "half": "float16", "double": "float64"} | {
    f"{short}{bits}": f"{kind}{bits}"
    for short, kind in {"f": "float", "fp": "float", "c": "complex", "i": "int"}.items()
    for bits in (8, 16, 32, 64, 128)
}
NAME = r"[^\W\d]\w*"
DIMENSION = re.compile(rf"-?(?:{NAME}|[0-9]{{1,10}})(?:[-+*](?:{NAME}|[0-9]{{1,10}}))*")


def one_of(
    what: str, known: Sequence[str], aliases: Mapping[str, str] = {}
) -> Callable[[str], str]:
    def chosen(word: str) -> str:
        name = re.sub(r"^(jnp|np|torch)\.", "", word.strip().lower())
        name = aliases.get(name, name)
        if name not in known:
            raise UsageError(f"{word!r} is not a {what}. {suggestion(name, known)}")
        return name

    return chosen


dtype_named = one_of("dtype", core.INEXACT, ALIASES)
backend_named = one_of("backend", BACKENDS, {"cuda": "gpu", "rocm": "gpu"})


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _sizes(value: Any) -> Sequence[int]:
    """A size, a list of sizes, or an inclusive range."""
    if isinstance(value, str) and (ends := re.fullmatch(r" *(\d+) *\.\. *(\d+) *", value)):
        value = {"min": int(ends[1]), "max": int(ends[2])}
    is_range = isinstance(value, dict) and {"min", "max"} <= {*value} <= {"min", "max", "step"}
    numbers = list(value.values()) if is_range else listed(value)
    if not all(type(n) is int and 0 <= n <= LARGEST_SIZE for n in numbers):
        forms = '8, [1, 127, 128], "1..64" or {min = 8, max = 64, step = 8}'
        raise UsageError(f"{value!r} is not a size or a set of sizes. Write {forms}.")
    if is_range and value.get("step") == 0:
        raise UsageError("the step must be positive")
    sizes = (
        range(value["min"], value["max"] + 1, value.get("step", 1))
        if is_range
        else sorted(set(numbers))
    )
    if not sizes:
        raise UsageError(f"{value!r} holds no size")
    return sizes


def _shape(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    dimensions = re.sub(r"\s*([+*])\s*|\s+(-)\s+", r"\1\2", text).replace(",", " ").split()
    if wrong := [d for d in dimensions if not DIMENSION.fullmatch(d)]:
        raise UsageError(f'{wrong[0]!r} is not a dimension. Write shapes as in "b 2*t+1 64".')
    return " ".join(dimensions)


def _bound(value: Any) -> float | str:
    if type(value) in (int, float) and abs(value) < 1e300:
        return value
    if isinstance(value, str) and DIMENSION.fullmatch(text := value.replace(" ", "")):
        return text
    raise UsageError(f"{value!r} is neither a finite number nor a dimension")


def _option(value: Any) -> Any:
    """A static option as a function takes it: hashable, and with the `None` that TOML lacks."""
    if isinstance(value, list | tuple):
        return tuple(map(_option, value))
    if value is not None and not isinstance(value, str | int | float):
        raise UsageError(f"{value!r} is not a number, a boolean, a string or a list of them")
    return None if value == "None" else value


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @classmethod
    def read(cls, table: Any) -> Self:
        """The table, or a `UsageError` that names its first wrong key."""
        if not isinstance(table, dict):
            raise UsageError(f"{table!r} is not a table")
        for key in table:
            if key not in cls.model_fields:
                raise UsageError(f"unknown key {key!r}. {suggestion(key, cls.model_fields)}")
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            first = error.errors()[0]
            key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])[1:]
            stock = f"{first['msg'].removeprefix('Input ')}, and is {first['input']!r}"
            message = first.get("ctx", {}).get("error", stock)
            raise UsageError(f"{key}: {message}" if key else str(message)) from error


class Argument(Table):
    """An array to draw, or with `value` a static argument."""

    shape: Annotated[str, PlainValidator(_shape)] | None = None
    dtype: (
        Annotated[str, AfterValidator(one_of("dtype", core.INEXACT + INTEGERS, ALIASES))] | None
    ) = None
    range: list[Annotated[Any, PlainValidator(_bound)]] | None = Field(
        None, min_length=2, max_length=2
    )
    domain: Annotated[str, AfterValidator(one_of("domain", list(DOMAINS)))] | None = None
    value: Annotated[Any, PlainValidator(_option)] = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.shape is None and self.model_fields_set != {"value"}:
            raise UsageError('an array needs a shape, as in {shape = "b t"}; a scalar\'s is ""')
        if self.shape is not None and "value" in self.model_fields_set:
            raise UsageError("give a shape or a value, not both")
        if self.range and self.domain:
            raise UsageError("give a range or a domain, not both")
        return self


def _argument(value: Any) -> Any:
    if isinstance(value, list):
        return [_argument(item) for item in value]
    if not isinstance(value, str | dict):
        raise UsageError(f"{value!r} is not a shape. For a static argument, write {{value = ...}}.")
    return Argument.read({"shape": value} if isinstance(value, str) else value)


def _alternatives(value: Any) -> list[Any]:
    if value == []:
        raise UsageError("a list gives the values to try, and this is empty. For (), write [[]].")
    return [Argument.read(v if isinstance(v, dict) else {"value": v}) for v in listed(value)]


Natural = Annotated[int, Field(ge=0)]
Some = BeforeValidator(listed)


class Settings(Table):
    """One [[sweep]] table."""

    target: Annotated[list[str], Some] = []
    reference: str | None = None
    surrogate: str | None = None
    args: list[Annotated[Any, PlainValidator(_argument)]] | None = None
    argnums: Annotated[list[Natural], Field(min_length=1), Some] | None = None
    kwargs: dict[str, Annotated[list[Argument], PlainValidator(_alternatives)]] = {}
    cases: Annotated[list[Natural], Some] | None = None
    dims: dict[str, Annotated[Sequence[int], PlainValidator(_sizes)]] = {}
    samples: int | None = Field(None, ge=1)
    dtypes: Annotated[list[Annotated[str, AfterValidator(dtype_named)]], Some] = [
        "float32",
        "bfloat16",
    ]
    order: int = Field(1, ge=1, le=2)
    checks: Annotated[list[Annotated[str, AfterValidator(one_of("check", [*CHECKS]))]], Some] = []
    backend: Annotated[str, AfterValidator(backend_named)] = "cpu"
    seed: int = Field(0, ge=0, lt=2**31)
    timeout: float = Field(120, gt=0)
    memory: float | None = Field(None, gt=0)
    shrink: bool = True
