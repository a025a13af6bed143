"""Works out once what is asked of a snapshot again and again, as with each key on a screen of many ranks."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def once(function: F) -> F:
    """The result lives as long as the first argument, which must never change. Nor may a caller change the result."""

    @wraps(function)
    def remembering(owner: object, *args: object, **kwargs: object) -> Any:
        known, key = vars(owner).setdefault("_once", {}), (function, *args, *kwargs.items())
        if key not in known:
            known[key] = function(owner, *args, **kwargs)
        return known[key]

    return cast(F, remembering)
