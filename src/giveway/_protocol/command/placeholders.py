"""This module fills placeholders such as `{lr}` in a job's command, paths and variables."""

import re
from collections.abc import Mapping, Sequence

Axes = Sequence[tuple[str, Sequence[str]]]
"""The names that `--each` gave a sweep, each with its values."""

NAME = "[A-Za-z_][A-Za-z0-9_-]*"
OF_EVERY_JOB = ("id", "job", "task", "name", "user", "attempt")

# After a dollar sign, the braces are a shell's.
_PLACEHOLDER = rf"(?<!\$)\{{({NAME})\}}"


def names_in(text: str) -> list[str]:
    return re.findall(_PLACEHOLDER, text) if "{" in text else []  # Most need no pattern compiled.


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace the placeholders that have values. What is put in is never looked at again."""
    return re.sub(_PLACEHOLDER, lambda match: values.get(match[1], match[0]), text)


def values_of_task(axes: Axes, number: int) -> dict[str, str]:
    """Return a task's values. Tasks count from 1, and the last name changes fastest."""
    rest = number - 1
    chosen = []
    for name, values in reversed(axes):
        rest, index = divmod(rest, len(values))
        chosen.append((name, values[index]))
    return dict(reversed(chosen))


def variable_for(name: str) -> str:
    """Return the environment variable in which a task gets the value of this name."""
    return f"GIVEWAY_VALUE_{name.upper().replace('-', '_')}"


def tells_tasks_apart(path: str, names: Sequence[str]) -> bool:
    """Return whether a path is another for each task of a sweep whose values have these names."""
    used = set(names_in(path))
    return bool(used & {"id", "task"}) or bool(names and used.issuperset(names))
