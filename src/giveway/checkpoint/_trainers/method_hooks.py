"""This module runs our code at the places in a trainer's loop for which it has no callback."""

from collections.abc import Callable
from functools import partial
from typing import Any


class MethodHooks:
    """These are replacements for methods of single objects, which last until they are removed."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, Any]] = []

    def add(self, owner: object, name: str, hook: Callable[..., Any]) -> None:
        """Have `hook` called in place of a method, with that method and then its arguments."""
        self._replaced.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, partial(hook, getattr(owner, name)))

    def remove_all(self) -> None:
        while self._replaced:
            owner, name, earlier_replacement = self._replaced.pop()
            if earlier_replacement is None:
                delattr(owner, name)
            else:
                setattr(owner, name, earlier_replacement)
