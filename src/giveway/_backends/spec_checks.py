"""This module checks a sweep's values and a job's placeholders, before anything is submitted."""

import os
import re
from collections.abc import Iterator, Sequence

from giveway._backends.job_spec import JobSpec
from giveway._protocol.command.placeholders import (
    NAME,
    OF_EVERY_JOB,
    names_in,
    tells_tasks_apart,
    variable_for,
)
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import quoted

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish")
_SHELL_OPERATORS = (">", ">>", "<", "|", "&&", "||", ";")
_MEANS_NOTHING_TO_A_SHELL = r"[\w.,:/=+@%-]+"


def check_placeholders(spec: JobSpec) -> Iterator[str]:
    """Raise UserError for what would go wrong, and yield a warning for what may be a slip."""
    axes = dict(spec.each)
    _check_names([name for name, _ in spec.each])
    is_sweep = bool(spec.array or axes)
    known = [*axes, *(name for name in OF_EVERY_JOB if is_sweep or name != "task")]
    paths = [spec.output or "", spec.error_output or "", spec.checkpoint_dir or ""]
    in_paths = [name for path in paths for name in names_in(path)]
    for name in in_paths:
        if name not in known:
            raise UserError(f"this job has no {{{name}}} for a path. {suggest(name, known)}")
    if "attempt" in names_in(spec.checkpoint_dir or ""):
        raise UserError("--checkpoint-dir cannot have {attempt}, since attempts share that folder.")
    output = spec.output or ""
    if output and (output.endswith("/") or os.path.isdir(os.path.join(spec.folder or "", output))):
        raise UserError(f"--output is a file, and {quoted(output)} is a folder. Add /{{id}}.log")
    if operator := next((word for word in spec.on_exit if word in _SHELL_OPERATORS), None):
        yield f"no shell reads --on-exit, so {operator} is only a word. Write: \"sh -c '...'\""
    if not is_sweep:
        return

    for name, values in axes.items():
        yield from _doubts_about(name, values)
    for script in _inline_scripts(spec.command):
        for name in set(names_in(script)) & set(axes):
            _check_safe_in_script(name, axes[name])
    in_command = [name for word in spec.command for name in names_in(word)]
    unused = [name for name in axes if name not in in_command]
    for name in unused:
        if not any(variable_for(name) in word for word in spec.command):
            yield f"the command has no {{{name}}}, so it gets that only as ${variable_for(name)}."
    if spec.output and not tells_tasks_apart(spec.output, list(axes)):
        yield "several tasks will write to the same --output file. Put {id} in its name."


def _doubts_about(name: str, values: Sequence[str]) -> Iterator[str]:
    """Yield a warning if a list of values looks as if it had been written for another program."""
    first = values[0] if values else ""
    if len(values) == 1 and re.fullmatch(r"[0-9]+(-|\.\.)[0-9]+", first):
        yield f"{name} has the one value {first}. For a range, write: {name}=$(seq -s, 1 5)"
    elif first.startswith(("[", "(")) and not first.endswith(("]", ")")):
        yield f"the first value of {name} is {quoted(first)}. A comma in a value is written \\,"
    elif spaced := next((value for value in values if value != value.strip()), None):
        yield f"the value {quoted(spaced)} of {name} keeps its space."


def _check_names(names: list[str]) -> None:
    variables = set()
    for name in names:
        if not re.fullmatch(NAME, name):
            raise UserError(
                f"--each: {quoted(name)} cannot be a name. Use letters, digits, '_' and '-', "
                "and start with a letter."
            )
        if variable_for(name) in variables:
            raise UserError(f"--each has '{name}' twice. List all of its values in one.")
        variables.add(variable_for(name))


def _inline_scripts(command: Sequence[str]) -> Iterator[str]:
    """Yield each word that a shell would take for its script, as after `bash -lc`."""
    is_after_shell = False
    takes_script = False
    for word in command:
        if takes_script and not word.startswith("-"):
            yield word
            is_after_shell = takes_script = False
        elif is_after_shell and re.fullmatch("-[a-z]*c[a-z]*|--command", word):
            takes_script = True
        elif os.path.basename(word) in _SHELLS:
            is_after_shell = True


def _check_safe_in_script(name: str, values: Sequence[str]) -> None:
    for value in values:
        if not re.fullmatch(_MEANS_NOTHING_TO_A_SHELL, value):
            raise UserError(
                f"the value {quoted(value)} would become part of a shell's script. "
                f'In place of {{{name}}}, write "${variable_for(name)}" there.'
            )
