"""This module reads the script that calls a helper, where the call alone leaves its aim open."""

import inspect
import linecache
import re
from types import FrameType
from typing import Literal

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
