"""The catalogue as other frameworks spell it. Each subpackage needs its framework installed."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def strict(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for which any argument that it does not declare is an option that it lacks."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise NotImplementedError("an option is missing") from error
        return function(*args, **kwargs)

    return checked
