"""This module reads the lines of a slurm.conf, with those of the files that it includes."""

import glob
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from giveway._protocol.quoting import quoted
from giveway._sources.files.text_file import TextFile

_MAX_INCLUDED_FILES = 1000
_MAX_INCLUDE_DEPTH = 10
_COMMENT = re.compile(r"(?<!\\)#.*", re.DOTALL)
_INCLUDE = re.compile(r"(?i)\s*include\s+(\S+)")
_SETTING = re.compile(r'(?<!\S)(\w+)\s*=\s*(?:"([^"]*)"|(\S+))')


class ConfLine(NamedTuple):
    """This is one line of settings, joined with the lines that continue it."""

    file: TextFile
    number: int
    settings: dict[str, str]
    """The keys are in lower case, since Slurm takes them in any."""


class SlurmConf:
    """A SlurmConf reads one slurm.conf as Slurm does."""

    notes: list[str]
    """These name the included files that were not found, as happens to a copy."""

    def __init__(self) -> None:
        self.notes = []
        self._cluster = ""
        self._files_included = 0

    def lines(self, file: TextFile, depth: int = 0) -> Iterator[ConfLine]:
        for number, text in _joined_lines(file):
            if include := _INCLUDE.match(text):
                for path in self._paths_of(include[1], file, number):
                    self._files_included += 1
                    if depth >= _MAX_INCLUDE_DEPTH or self._files_included > _MAX_INCLUDED_FILES:
                        file.fail(
                            f"it includes more than {_MAX_INCLUDED_FILES:,} files, or files more "
                            f"than {_MAX_INCLUDE_DEPTH} deep. Does one include itself?",
                            number,
                        )
                    with TextFile(path) as included:
                        yield from self.lines(included, depth + 1)
            elif found := _SETTING.findall(text):
                settings = {key.lower(): in_quotes or bare for key, in_quotes, bare in found}
                self._cluster = settings.get("clustername", self._cluster)
                yield ConfLine(file, number, settings)

    def _paths_of(self, name: str, file: TextFile, line: int) -> list[str]:
        """Return the files that an Include names, from the folder of the file that it is in."""
        folder = glob.escape(os.path.dirname(file.name) or ".")
        pattern = os.path.join(folder, name.replace("%c", self._cluster.lower()))
        paths = sorted(filter(os.path.isfile, glob.glob(pattern)))
        if not paths:
            self.notes.append(
                f"{file.name}, line {line}: the included file {quoted(name)} was not found, so any "
                "nodes in it are missing."
            )
        return paths


def _joined_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    """Yield each line without its comment. One that ends in a backslash goes on in the next."""
    parts: list[str] = []
    number = 0
    for number, line in enumerate(file.lines(), start=1):
        text = _COMMENT.sub("", line).rstrip()
        parts.append(text.removesuffix("\\"))
        if not text.endswith("\\"):
            yield number - len(parts) + 1, "".join(parts)
            parts = []
    if parts:
        yield number - len(parts) + 1, "".join(parts)
