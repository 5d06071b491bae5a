"""This module gives CEL the functions that Kubernetes adds for quantities, versions and lists.

The CEL library cannot hold values of new types. So a quantity or a version is a string of bytes,
with a letter for its type and then its one canonical spelling, which makes `==` compare by value.
"""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

from giveway._kube.objects.quantity import thousandths

_NUMBER = "(0|[1-9][0-9]*)"
_WORD = "(?:0|[1-9][0-9]*|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-({_WORD}(?:\.{_WORD})*))?"
    r"(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)
_MOST_INTEGER = 2**63 - 1


def environment() -> cel.Env:
    overloads: dict[str, list[cel.Overload]] = {}
    for is_method, table in ((False, _functions()), (True, _methods())):
        for name, parameters, result, function in table:
            own = overloads.setdefault(name, [])
            own.append(cel.Overload(f"{name}_{len(own)}", result, parameters, is_method, function))
    return cel.NewEnv(
        variables={"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)},
        extensions=[
            ext_bindings.ExtBindings(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
        functions=[cel.FunctionDecl(name, own) for name, own in overloads.items()],
    )


# Quantities.


def quantity_of(amount: int) -> bytes:
    """Return the value that stands for some thousandths."""
    return b"q%d" % amount


def _quantity(text: str) -> bytes:
    if text != text.strip():
        raise ValueError("a quantity has no spaces around it")
    return quantity_of(thousandths(text))


def _amount(value: bytes | int) -> int:
    if isinstance(value, int):
        return value * 1000
    if not value.startswith(b"q"):
        raise ValueError("a quantity is needed here")
    return int(value[1:])


def _is_integer(value: bytes) -> bool:
    units, rest = divmod(_amount(value), 1000)
    return not rest and abs(units) <= _MOST_INTEGER


def _as_integer(value: bytes) -> int:
    if not _is_integer(value):
        raise ValueError("cannot convert value to integer")
    return _amount(value) // 1000


# Versions.


def semver(text: str, normalize: bool = False) -> bytes:
    """Return the value that stands for a version. What follows a `+` does not count."""
    if normalize:
        parts = [re.sub("^0+(?=[0-9])", "", part) for part in text.removeprefix("v").split(".", 2)]
        if len(parts) < 3 and re.search("[+-]", parts[-1]):
            raise ValueError("a short version cannot have a pre-release or a build")
        text = ".".join([*parts, "0", "0"][:3])
    if not _SEMVER.fullmatch(text):
        raise ValueError(f"'{text}' is not a semantic version, such as 1.2.3")
    return b"v" + text.partition("+")[0].encode()


def _precedence(value: bytes) -> tuple[Any, ...]:
    match = _SEMVER.fullmatch(value[1:].decode()) if value.startswith(b"v") else None
    if not match:
        raise ValueError("a version is needed here")
    major, minor, patch, pre_release = match.groups()
    words = pre_release.split(".") if pre_release else []
    ranks = [(0, int(word)) if word.isdecimal() else (1, word) for word in words]
    return int(major), int(minor), int(patch), not words, ranks


# Either.


def _compare(one: bytes, other: bytes) -> int:
    rank: Callable[[bytes], Any] = _amount if one.startswith(b"q") else _precedence
    return int(rank(one) > rank(other)) - int(rank(one) < rank(other))


def _accepts(parse: Callable[..., bytes]) -> Callable[..., bool]:
    def accepts(*arguments: object) -> bool:
        try:
            parse(*arguments)
        except ValueError:
            return False
        return True

    return accepts


# Lists and regular expressions.


def _has(values: list[Any], wanted: object) -> bool:
    """Say whether a list has a value. Unlike Python, CEL does not take true for 1."""
    is_bool = isinstance(wanted, bool)
    return any(each == wanted and isinstance(each, bool) == is_bool for each in values)


def _has_all(values: list[Any], wanted: list[Any]) -> bool:
    return all(_has(values, each) for each in wanted)


def _find_all(text: str, pattern: str, most: int = -1) -> list[str]:
    if "[:" in pattern:
        raise ValueError("find and findAll do not support classes such as [:digit:]")
    found = [match[0] for match in re.finditer(pattern, text, re.ASCII)]
    return found if most < 0 else found[:most]


# The tables. An overload on a dynamic type compiles, but is never found when it is called.

_Overload = tuple[str, list[cel.Type], cel.Type, Callable[..., Any]]
_BOOL, _INT, _STRING = cel.Type.BOOL, cel.Type.INT, cel.Type.STRING
_LIST, _TAGGED = cel.Type.LIST, cel.Type.BYTES


def _functions() -> Iterator[_Overload]:
    yield "quantity", [_STRING], _TAGGED, _quantity
    yield "isQuantity", [_STRING], _BOOL, _accepts(_quantity)
    yield "sign", [_TAGGED], _INT, lambda value: _compare(value, quantity_of(0))
    for parameters in ([_STRING], [_STRING, _BOOL]):
        yield "semver", parameters, _TAGGED, semver
        yield "isSemver", parameters, _BOOL, _accepts(semver)
    two = [_LIST, _LIST]
    yield "sets.contains", two, _BOOL, _has_all
    yield "sets.equivalent", two, _BOOL, lambda a, b: _has_all(a, b) and _has_all(b, a)
    yield "sets.intersects", two, _BOOL, lambda a, b: any(_has(a, each) for each in b)


def _methods() -> Iterator[_Overload]:
    one, two = [_TAGGED], [_TAGGED, _TAGGED]
    yield "compareTo", two, _INT, _compare
    yield "isGreaterThan", two, _BOOL, lambda a, b: _compare(a, b) > 0
    yield "isLessThan", two, _BOOL, lambda a, b: _compare(a, b) < 0

    yield "sign", one, _INT, lambda value: _compare(value, quantity_of(0))
    yield "isInteger", one, _BOOL, _is_integer
    yield "asInteger", one, _INT, _as_integer
    yield "asApproximateFloat", one, cel.Type.DOUBLE, lambda value: _amount(value) / 1000
    for parameters in (two, [_TAGGED, _INT]):
        yield "add", parameters, _TAGGED, lambda a, b: quantity_of(_amount(a) + _amount(b))
        yield "sub", parameters, _TAGGED, lambda a, b: quantity_of(_amount(a) - _amount(b))

    yield "major", one, _INT, lambda value: _precedence(value)[0]
    yield "minor", one, _INT, lambda value: _precedence(value)[1]
    yield "patch", one, _INT, lambda value: _precedence(value)[2]

    yield "isSorted", [_LIST], _BOOL, lambda values: all(a <= b for a, b in pairwise(values))
    for name, function in (("sum", sum), ("min", min), ("max", max)):
        yield name, [_LIST], cel.Type.DYN, function
    scalars = (_BOOL, _INT, _STRING, _TAGGED)
    for wanted in scalars:
        yield "includes", [_LIST, wanted], _BOOL, _has
        for scalar in scalars:
            yield "includes", [scalar, wanted], _BOOL, lambda value, other: _has([value], other)

    yield "find", [_STRING, _STRING], _STRING, lambda *both: "".join(_find_all(*both)[:1])
    for parameters in ([_STRING, _STRING], [_STRING, _STRING, _INT]):
        yield "findAll", parameters, cel.Type.List(_STRING), _find_all
