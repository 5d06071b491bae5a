"""This module finds the shell text that a command would run, as far as reading can tell."""

import os
import re
from collections.abc import Iterator, Sequence

_LONGEST_SCRIPT = 1 << 16
_MOST_SCRIPTS = 20
_ELF = b"\x7fELF"

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_MAKES = ("make", "gmake")
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_RULE = r"^([^\s#:=][^#:=\n]*)::?(?![:=])(.*)\n((?:\t.*\n|#.*\n|\n)*)"


def shell_text_of(command: Sequence[str], folder: str) -> str:
    """Return the command's inline scripts, and the scripts and recipes that it or they name."""
    scripts = [word for word in command if " " in word]
    scripts += _named_in(command, folder)
    scripts = list(map(_without_comments, scripts))
    for script in scripts:  # The list grows as it is walked.
        for line in script.splitlines():
            words = [word.strip("@\"';&()") for word in line.split()]
            for named in map(_without_comments, _named_in(words, folder)):
                if named not in scripts and len(scripts) < _MOST_SCRIPTS:
                    scripts.append(named)
    return "\n".join(scripts)


def script_with_directives(command: Sequence[str]) -> str | None:
    """Return the script that a command runs, if it begins with #SBATCH lines."""
    path, *arguments = command
    program = os.path.basename(path)
    if program in _SHELLS or program.rstrip("0123456789.") == "python":
        path = next((word for word in arguments if not word.startswith("-")), "")
    head, directive, _ = f"\n{_read(path)}".partition("\n#SBATCH")
    is_first = directive and all(line.lstrip()[:1] in ("", "#") for line in head.splitlines())
    return path if is_first else None


def _without_comments(script: str) -> str:
    lines = script.replace("\\\n", " ").splitlines()
    return "\n".join(line for line in lines if not line.lstrip().startswith("#"))


def _named_in(words: Sequence[str], folder: str) -> Iterator[str]:
    for index, word in enumerate(words):
        follows_a_shell = index > 0 and os.path.basename(words[index - 1]) in (*_SHELLS, "source")
        if os.path.basename(word) in _MAKES:
            yield _recipes(words[index + 1 :], folder)
        elif word.endswith(".sh") or follows_a_shell:
            yield _read(os.path.join(folder, word))
        elif "/" in word:
            yield _script_in(os.path.join(folder, word))


def _script_in(path: str) -> str:
    """Return a file's text if its first line names a shell."""
    text = _read(path)
    first_line = text.partition("\n")[0]
    names_a_shell = any(os.path.basename(word) in _SHELLS for word in first_line.split())
    return text if first_line.startswith("#!") and names_a_shell else ""


def _recipes(arguments: Sequence[str], folder: str) -> str:
    """Return the recipes that `make` would run. Those of other targets are no cause to warn."""
    names: Sequence[str] = _MAKEFILES
    goals = []
    words = iter(arguments)
    for word in words:
        if word in ("-C", "--directory"):
            folder = os.path.join(folder, next(words, ""))
        elif word in ("-f", "--file"):
            names = [next(words, "")]
        elif not (word.startswith("-") or "=" in word or word.isdecimal()):
            goals.append(word)
    makefile = next(filter(None, (_read(os.path.join(folder, name)) for name in names)), "")
    rules = re.findall(_RULE, makefile.replace("\\\n", " ") + "\n", re.MULTILINE)
    goals = goals or [targets.split()[0] for targets, _, _ in rules if targets[0] != "."][:1]
    recipes = []
    for goal in goals:  # The list grows as it is walked.
        for targets, prerequisites, recipe in rules:
            if goal in targets.split():
                recipes.append(recipe)
                goals += [each for each in prerequisites.split() if each not in goals]
    return "".join(recipes)


def _read(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, errors="replace") as file:
            # To decode the start of a compiled program would take a millisecond.
            is_compiled = os.pread(file.fileno(), len(_ELF), 0) == _ELF
            return "" if is_compiled else file.read(_LONGEST_SCRIPT)
    except OSError:
        return ""
