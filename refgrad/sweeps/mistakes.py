"""Mistakes that the user can put right."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UsageError(ValueError):
    """A wrong target, config, option or folder. Its message is all that the user needs to see."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers what `word` may have meant, or failing that the first choices."""
    known = list(known)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {close[0]!r}?"
    more = ", ..." if len(known) > 24 else "."
    return f"Choose from {', '.join(known[:24])}{more}" if known else "There is none to choose."


@contextmanager
def located(where: str) -> Iterator[None]:
    """Prefix a mistake's message with where it lies."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}" if where else str(error)) from error
