"""Settings are a script's directives, of which those that nobody asks for count as ignored."""

from collections.abc import Callable
from typing import TypeVar

from giveway._backends.sbatch import options
from giveway._backends.sbatch.directives import Directive, Script, error_at
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line
from giveway._protocol.units import first_few

T = TypeVar("T")

_LINES_NAMED = 20


class Settings:
    """Settings hand out the last value of each option, and gather the warnings about the script."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._last = {directive.option: directive for directive in script.directives}
        self._taken: set[str] = set()
        self._remarks: list[tuple[int, str]] = []

    def __contains__(self, option: str) -> bool:
        return option in self._last

    def last_of(self, *names: str) -> str | None:
        """Return which of some options that undo each other comes last."""
        latest_first = (directive.option for directive in reversed(self._script.directives))
        return next((option for option in latest_first if option in names), None)

    def peek(self, option: str) -> str | None:
        """Return an option's value, and leave it among those that are ignored."""
        return self._last[option].value if option in self else None

    def take(self, option: str, parse: Callable[[str], T]) -> T | None:
        """Return an option's parsed value, or None if the script does not have it."""
        self._taken.add(option)
        if option not in self:
            return None
        value = self.peek(option) or ""
        try:
            return parse(value)
        except ValueError as error:
            hint = ". Variables are not expanded in #SBATCH lines" if "$" in value else ""
            raise self.refusal(option, f"{error}{hint}") from None

    def settle(self, *names: str) -> None:
        """Take options whose values do not matter, as when the command line has replaced them."""
        self._taken.update(names)

    def refusal(self, option: str, cause: str) -> UserError:
        directive = self._last[option]
        return error_at(self._script.path, directive.line, f"{directive}: {cause}.")

    def remark(self, option: str, text: str) -> None:
        directive = self._last[option]
        self._remarks.append((directive.line, f"line {directive.line}: {directive}: {text}"))

    def warnings(self) -> list[str]:
        """Return the remarks, and name whatever has not been taken, in the order of the lines."""
        found = list(self._remarks)
        for directive in self._script.directives:
            if directive.option not in self._taken:
                found.append((directive.line, _ignored(directive)))
        for cause, lines in self._script.unread.items():
            named = first_few(lines, _LINES_NAMED)
            subject = f"lines {named} are" if lines[1:] else f"line {named} is"
            found.append((lines[0], f"{subject} ignored: {cause}"))
        return [one_line(f"{self._script.path}, {text}.") for _, text in sorted(found)]


def _ignored(directive: Directive) -> str:
    text = f"line {directive.line}: {directive} is ignored"
    flag = options.NEAREST_FLAGS.get(directive.option)
    return f"{text}; Giveway has {flag}" if flag else text
