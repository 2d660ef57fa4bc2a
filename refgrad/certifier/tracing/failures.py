"""Tells a failure of the user's code from one of the certifier or the machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

LONGEST_MESSAGE = 500


class Raised(Exception):
    """The user's function or rule raised. No other exception can refute a rule."""


@dataclass(frozen=True)
class Hidden:
    """Stands for a program or a value that the oracles cannot have."""

    reason: str

    def __bool__(self) -> Literal[False]:
        return False


class Opaque(Exception):
    """A walker met something that it cannot see through, which the message names."""


@contextmanager
def users_code() -> Iterator[None]:
    """Around a call of the user's code and nothing else. Running out of memory is not its fault."""
    try:
        yield
    except Raised:
        raise
    except Exception as error:
        if any(sign in f"{type(error)} {error}" for sign in _EXHAUSTION):
            raise
        message = " ".join(str(error).split("\n-----")[0].split())
        raise Raised(f"{type(error).__name__}: {message[:LONGEST_MESSAGE]}") from error


# Inside a callback or a compiled program, only the words of such an error survive.
_EXHAUSTION = ("MemoryError", "RESOURCE_EXHAUSTED", "Out of memory", "Unable to allocate")
