"""This module reads the script that calls a helper, where the call alone leaves its aim open."""

import ast
import functools
import inspect
import linecache
import re
from types import FrameType
from typing import Literal, NamedTuple

_SAVES = re.compile(r"(?P<helper>\b(Training|GiveWay)\()|\b(has_notice|give_way)\(|with .*\.save\(")


def purpose_of_reading(frame: FrameType, *, has_trained: bool) -> Literal["train", "peek", "read"]:
    """Return why a script asks for the latest checkpoint, by what it does afterwards.

    It resumes a loop of its own, peeks at what a framework's helper is about to resume, or only
    reads what a training has left.
    """
    lines = linecache.getlines(frame.f_code.co_filename)
    if not lines:
        return "train"
    end = len(lines)
    if has_trained and frame.f_code.co_flags & inspect.CO_NEWLOCALS:
        end = max(line or 0 for _, _, line in frame.f_code.co_lines())
    found = _SAVES.search("".join(lines[frame.f_lineno - 1 : end]))
    if not found and not has_trained:
        found = _SAVES.search("".join(lines))
    if not found:
        return "read"
    return "peek" if found["helper"] else "train"


class LoopShape(NamedTuple):
    """This describes the innermost loop around a call."""

    ends_with_call: bool
    calls_next: bool
    """Whether it fetches its batches with `next()`, perhaps after other work."""


def loop_around(frame: FrameType) -> LoopShape | None:
    """Return None if the call is in no loop of its own function, or its source cannot be read."""
    return _loop_at("".join(linecache.getlines(frame.f_code.co_filename)), frame.f_lineno)


@functools.cache
def _loop_at(source: str, line: int) -> LoopShape | None:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return None
    kinds = (ast.For, ast.While, ast.FunctionDef)
    around = [node for node in nodes if isinstance(node, kinds) and _spans(node, line)]
    if not around or isinstance(around[-1], ast.FunctionDef):
        return None
    loop = around[-1]
    last = loop.body[-1]
    while isinstance(last, (ast.If, ast.With)):
        last = last.body[-1]
    calls_next = any(isinstance(node, ast.Name) and node.id == "next" for node in ast.walk(loop))
    return LoopShape(_spans(last, line), calls_next)


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
