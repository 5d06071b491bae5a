"""This module pickles functions and classes that cannot be imported, such as those of a script.

Stored pickles name the functions here, so those must not move or change their arguments.
"""

import functools
import linecache
import weakref
from collections.abc import Callable
from types import CodeType

import cloudpickle

_SETTER = 5
"""The place, in what `__reduce__` returns, of the function that gives an object its state."""

_classes_sent: weakref.WeakSet[type] = weakref.WeakSet()


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This is cloudpickle's pickler, with two changes.

    Code keeps its file's name and its source, without which a traceback would show neither.

    A class that comes back in a result is left as it is. cloudpickle would find the original and
    overwrite its attributes and methods, which would then see the globals of that earlier call.
    """

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):
            make, arguments = self.dispatch_table[CodeType](value)
            source = linecache.getlines(value.co_filename)
            return _make_code, (make, arguments, value.co_filename, source)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and reduced[_SETTER:]:
            _classes_sent.add(value)
            return (*reduced[:_SETTER], functools.partial(_fill_class, reduced[_SETTER]))
        return reduced


def _make_code(
    make: Callable[..., CodeType], arguments: tuple[object, ...], filename: str, source: list[str]
) -> CodeType:
    if source:
        # With no time of change, the entry is not checked against a file. A notebook has none.
        linecache.cache.setdefault(filename, (sum(map(len, source)), None, source, filename))
    return make(*arguments).replace(co_filename=filename)


def _fill_class(set_state: Callable[[type, object], None], kind: type, state: object) -> None:
    if kind not in _classes_sent:
        set_state(kind, state)
