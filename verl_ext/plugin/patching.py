"""Ways to get between verl and what it calls, where it has no method to override."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Proxy:
    """``target``, with some methods replaced."""

    def __init__(self, target: Any, **methods: Callable) -> None:
        vars(self).update(methods, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


@contextmanager
def wrapping(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """For the length of the block, the attribute is ``wrap`` of itself."""
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)
