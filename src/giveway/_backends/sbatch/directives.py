"""This module reads a batch script's first line and its #SBATCH lines, by sbatch's rules."""

import codecs
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from giveway._backends.sbatch import options
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import one_line, quoted

LARGEST_SCRIPT = 4 << 20
"""This is also Slurm's limit, by default."""
MOST_DIRECTIVES = 1000
_LONGEST_DIRECTIVE = 1 << 16

_DIRECTIVE = re.compile(r"#SBATCH|#SLURM(?=\s+-)", re.ASCII)
_LIKE_A_DIRECTIVE = re.compile(r"\s*#(?:SBATCH|PBS|BSUB)\s+-", re.IGNORECASE)
# A backslash escapes the next character, even within quotes of either kind.
_PIECE = re.compile(
    r"""(?P<space>\s+)|(?P<comment>\#.*)|(?P<bare>(?:\\.?|[^\s\\#"'])+)"""
    r"""|"(?P<double>(?:\\.|[^\\"])*)"|'(?P<single>(?:\\.|[^\\'])*)'|(?P<unmatched>["'])""",
    re.ASCII | re.DOTALL,
)


class Directive(NamedTuple):
    """A directive is one option on an #SBATCH line, under its full name."""

    line: int
    option: str
    value: str | None

    def __str__(self) -> str:
        return f"--{self.option}" if self.value is None else f"--{self.option}={self.value}"


class Script(NamedTuple):
    """This is what a batch script says, before its values are looked at."""

    path: str
    text: str
    interpreter: list[str]
    """The program that its first line names, with that program's argument if it has one."""
    directives: list[Directive]
    unread: dict[str, list[int]]
    """The lines that look like directives and are none, by the reason."""


def error_at(path: str, line: int, message: str) -> UserError:
    return UserError(one_line(f"{path}, line {line}: {message}"))


def read_script(path: str) -> Script:
    return parse_script(path, _read_text(path))


def parse_script(path: str, text: str) -> Script:
    first_line, *lines = text.split("\n")
    script = Script(path, text, first_line[2:].strip().split(maxsplit=1), [], {})
    if not script.interpreter:
        raise error_at(path, 1, "it names no interpreter. Write #!/bin/bash.")
    has_had_a_command = False
    for number, line in enumerate(lines, 2):
        if not has_had_a_command and (start := _DIRECTIVE.match(line)):
            try:
                found = _options_in(_words_of(line[start.end() :]))
                script.directives.extend(Directive(number, *each) for each in found)
            except ValueError as error:
                raise error_at(path, number, str(error)) from None
            if len(script.directives) > MOST_DIRECTIVES:
                raise error_at(path, number, f"a script may have {MOST_DIRECTIVES:,} directives.")
        elif _LIKE_A_DIRECTIVE.match(line):
            cause = "a directive has to begin with #SBATCH, in the first column"
            if has_had_a_command:
                cause = "directives end at the first command, as under Slurm"
            script.unread.setdefault(cause, []).append(number)
        elif line.strip()[:1] not in ("", "#"):
            has_had_a_command = True
    return script


def _read_text(path: str) -> str:
    if not path:
        raise UserError("--sbatch needs the path of a script, and was given an empty one.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(one_line(f"{path} is not a regular file. Name a batch script."))
    try:
        with open(path, "rb") as file:
            content = file.read(LARGEST_SCRIPT + 1)
    except OSError as error:
        raise UserError(one_line(f"cannot read {path}: {error.strerror}.")) from None
    if fault := _fault_of(content):
        raise UserError(one_line(f"{path} {fault}."))
    return os.fsdecode(content)


def _fault_of(content: bytes) -> str | None:
    """The interpreter is given the file as it is, so what would trip that up cannot be excused."""
    if len(content) > LARGEST_SCRIPT:
        return f"is larger than {LARGEST_SCRIPT >> 20} MiB, which is too much for a batch script"
    if not content.strip():
        return "is empty"
    if b"\0" in content:
        return "has NUL bytes, as UTF-16 and compressed files do. Save it as plain UTF-8 text"
    if content.startswith(codecs.BOM_UTF8):
        return "begins with a byte order mark, which a shell cannot read. Remove it with dos2unix"
    if b"\r\n" in content:
        return "has Windows line ends (CRLF), which a shell cannot read. Convert it with dos2unix"
    if b"\r" in content.partition(b"\n")[0]:
        return "has carriage returns for line ends. Convert it with mac2unix"
    if not content.startswith(b"#!"):
        return "is not a batch script: its first line must name an interpreter, as in #!/bin/bash"
    return None


def _words_of(text: str) -> list[str]:
    """Split as sbatch does. Unlike a shell, it expands nothing, and ends a word at a #."""
    if len(text) > _LONGEST_DIRECTIVE:
        raise ValueError(f"it is longer than {_LONGEST_DIRECTIVE:,} characters.")
    words: list[str] = []
    is_in_a_word = False
    for piece in _PIECE.finditer(text):
        kind = piece.lastgroup or ""
        if kind == "unmatched":
            raise ValueError(f"a {piece[0]} is never closed.")
        if kind in ("space", "comment"):
            is_in_a_word = False
            continue
        start = words.pop() if is_in_a_word else ""
        words.append(start + re.sub(r"\\(.?)", r"\1", piece[kind]))
        is_in_a_word = True
    return words


def _options_in(words: list[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each option and its value, as getopt_long would. Python's lacks optional values."""
    left = words[::-1]
    while left:
        word = left.pop()
        value: str | None
        if word.startswith("--") and len(word) > 2:
            name, has_value, value = word[2:].partition("=")
            option = _full_name(name)
            if has_value and option in options.WITHOUT_A_VALUE:
                raise ValueError(f"--{option} takes no value.")
            value = value if has_value else None
        elif word.startswith("-") and word[1:2] in options.SHORT:
            option = options.SHORT[word[1]]
            value = word[2:] or None
            if value and option in options.WITHOUT_A_VALUE:
                left.append(f"-{value}")
                value = None
        else:
            raise ValueError(_not_an_option(word))
        if value is None and option in options.WITH_A_VALUE:
            if not left:
                raise ValueError(f"--{option} needs a value.")
            value = left.pop()
        yield options.ALIASES.get(option, option), value


def _full_name(name: str) -> str:
    if name in options.ALL:
        return name
    matches = sorted(option for option in options.ALL if name and option.startswith(name))
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"--{name} could be --{' or --'.join(matches)}. Write it in full.")
    if name == "workdir":
        return "chdir"  # This was its name before Slurm 17.11, and guides still show it.
    advice = suggest(f"--{name[:100]}", (f"--{option}" for option in sorted(options.ALL)))
    if not advice.startswith("Did you mean"):
        advice = "If it is one site's own, remove it."
    raise ValueError(f"{quoted('--' + name)} is not an option of sbatch. {advice}")


def _not_an_option(word: str) -> str:
    if word.lower() in ("hetjob", "packjob", ":"):
        return "Giveway has no heterogeneous jobs. Submit each part as a job of its own."
    if not word.isascii():
        return (
            f"{quoted(word)} is not an option of sbatch. It has a character that is not ASCII, "
            "such as a dash or a space that was pasted from a web page. Type it again."
        )
    return (
        f"{quoted(word)} is not an option of sbatch. "
        "Put no spaces around =, quote a value that has spaces, and begin a comment with #."
    )
