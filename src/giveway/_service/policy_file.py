"""A server follows its policy file, and keeps the last good policy if a change is bad.

A file that is only partly written is often a valid policy, with its limits missing. So a change is
also checked for the signs of that.
"""

import contextlib
import fcntl
import logging
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from giveway._model.resources import Node
from giveway._policy.calendar_advice import trace_clock_problem
from giveway._policy.clashes import Entries, new_clash
from giveway._policy.load import parse_policy, read_policy_bytes
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from giveway._protocol.units import show_duration
from giveway._text import decode_text

log = logging.getLogger(__name__)

_DOUBT_LASTS = 30.0
"""How long a change that may be unfinished must hold still before it is applied."""
_BLANK_LINE = re.compile(r"\s*(---|\.\.\.)?\s*(#.*)?")


class _UnfinishedError(UserError):
    """This error says that a file is not whole, so nothing follows from what it lacks."""


class PolicyFile:
    """This is a policy file, with the last policy that was accepted from it.

    With no `path`, the policy is the default one. An `optional` file need not exist until it has
    been seen once. `last_good` is the `text` that an earlier server last accepted. It stands in
    for a bad file, so that a refused change does not become an outage at the next restart.

    A reservation that is deleted from a valid file ends at once, even if the rest of the change has
    to wait or is refused. To stop a job for it could not be undone.
    """

    def __init__(
        self, path: Path | None, *, optional: bool = False, last_good: str | None = None
    ) -> None:
        self.path = path
        self.optional = optional
        self.in_use = path is not None and (
            not optional or bool(last_good) or os.path.lexists(path)
        )
        self.problem: str | None = None
        """Why the file's present content is not in force, if it is not."""
        self.text = ""
        self.policy = parse_policy("")
        self._accepted = self.policy
        """What `text` says. `policy` may lack some of its reservations."""
        self._last_read: bytes | None = None
        self._changed_at = time.monotonic()
        self._last_parsed: bytes | None = None
        self._candidate: Policy | None = None
        """A valid policy that waits for a doubt about it, or an objection to it, to end."""
        self._last_good = last_good
        self._is_pipe = path is not None and _is_pipe(path)
        """Whether the file can be read only once, as with `--policy <(COMMAND)`."""
        if path and self.in_use:
            self._load(path, last_good)

    def _load(self, path: Path, last_good: str | None) -> None:
        policy = None
        try:
            content = read_policy_bytes(path)
            text = decode_text(content)
            policy = _parse_and_remark(text, str(path))
            if is_blank(text) and _is_open_for_writing(path):
                raise _UnfinishedError(f"{path} is empty, and is still being written.")
            if last_good is not None and text != last_good and not self._is_pipe:
                self._check_against(last_good, text, policy, path)
        except UserError as error:
            self._fall_back(error, policy)
            return
        self.text = text
        self.policy = self._accepted = policy
        self._last_read = content
        self._last_parsed = content
        self.check_reservations(())

    def check_reservations(self, nodes: Sequence[Node], others: Entries | None = None) -> None:
        """Before a server starts, refuse new reservations that cannot all be met on its nodes.

        `others` are the reservations that are in force, and are not the file's.
        """
        if not self.policy.reservations or self.text == self._last_good:
            return
        old = {**(others or {}), **parse_policy(self._last_good or "").reservations}
        new = {**(others or {}), **self.policy.reservations}
        if clash := new_clash(old, new, nodes, time.time()):
            self._fall_back(UserError(f"{self.path}: {clash}"), self.policy)

    def has_new_counts(self) -> bool:
        """Say whether `check_reservations` could go back to the last good policy, given nodes."""
        has_counts = any(entry.gpus for entry in self.policy.reservations.values())
        return has_counts and self._last_good not in (None, self.text)

    def _fall_back(self, error: UserError, refused: Policy | None) -> None:
        if self._last_good is None:
            raise error
        self.text = self._last_good
        self.policy = self._accepted = parse_policy(self.text, str(self.path))
        self._last_parsed = None
        self._refuse(str(error))
        self._drop_deleted_reservations(error, refused)

    def _drop_deleted_reservations(self, error: UserError, refused: Policy | None) -> bool:
        """Keep only the reservations that a refused policy names. Say whether that is a change."""
        if refused is None or isinstance(error, _UnfinishedError):
            return False
        accepted = self._accepted.reservations
        kept = {name: entry for name, entry in accepted.items() if name in refused.reservations}
        if kept == self.policy.reservations:
            return False
        for name in sorted(self.policy.reservations.keys() - kept.keys()):
            log.info("reservations.%s has left %s, so it ends all the same", name, self.path)
        self.policy = replace(self._accepted, reservations=kept)
        return True

    def poll(self, objection: Callable[[Policy], str | None]) -> Policy | None:
        """Return a changed policy, if there is one that is valid and meets no objection."""
        if self.path is None or self._is_pipe or not (self.in_use or os.path.lexists(self.path)):
            return None
        self.in_use = True
        try:
            self._parse_if_settled(self._read(self.path))
            if self._candidate is None:
                return None
            text = decode_text(self._last_parsed or b"")
            self._check_against(self.text, text, self._candidate, self.path)
            if problem := objection(self._candidate):
                raise UserError(f"{self.path}: {problem}")
        except UserError as error:
            self._refuse(str(error))
            return self.policy if self._drop_deleted_reservations(error, self._candidate) else None
        self.policy = self._accepted = self._candidate
        self.text = text
        self._candidate = None
        self.problem = None
        log.info("applied the changed policy in %s", self.path)
        return self.policy

    def _read(self, path: Path) -> bytes:
        try:
            if _is_pipe(path):  # To open it would be to wait for a writer.
                raise UserError(f"{path} is not an ordinary file.")
            return read_policy_bytes(path)
        except UserError:
            self._last_read = None
            self._last_parsed = None
            self._candidate = None
            raise

    def _parse_if_settled(self, content: bytes) -> None:
        if content != self._last_read:
            self._last_read = content
            self._changed_at = time.monotonic()
            self._last_parsed = None
            self._candidate = None
        elif self._last_parsed is None:
            self._last_parsed = content
            self._candidate = _parse_and_remark(decode_text(content), str(self.path))

    def _check_against(self, old_text: str, text: str, policy: Policy, path: Path) -> None:
        """Raise UserError if a change from `old_text` looks unfinished."""
        is_shortened = text != old_text and old_text.startswith(text)
        error: type[UserError] = _UnfinishedError
        if is_blank(text):
            problem = f"{path} is empty. To go back to the defaults, write {{}} in it."
        elif is_shortened and not text.endswith("\n") and old_text[len(text)] not in "\r\n":
            problem = f"{path} is cut off inside a line. If that is meant, end it with a newline."
        elif time.monotonic() - self._changed_at >= _DOUBT_LASTS:
            return
        elif _is_open_for_writing(path):
            problem = f"{path} is still being written. It will apply once it is closed."
        elif is_shortened:
            error = UserError
            problem = (
                f"{path} has only lost its last lines, so it may be cut short. It will apply once "
                f"it has stayed so for {show_duration(_DOUBT_LASTS)}, or at once if you add a "
                "comment."
            )
        else:
            return
        if not self._means_the_same(old_text, policy):
            raise error(problem)

    def _means_the_same(self, old_text: str, policy: Policy) -> bool:
        return policy == (self.policy if old_text == self.text else parse_policy(old_text))

    def _refuse(self, problem: str) -> None:
        problem = f"the changed policy was refused, and the old one stays. {problem}"
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem


def _parse_and_remark(text: str, source: str) -> Policy:
    remarks: list[str] = []
    policy = parse_policy(text, source, remarks)
    if problem := trace_clock_problem(policy):
        raise UserError(f"{source}: {problem}")
    for remark in remarks:
        log.warning("%s: %s", source, remark)
    return policy


def is_blank(text: str) -> bool:
    """Return whether YAML has nothing in it but comments and the marks between documents."""
    return all(_BLANK_LINE.fullmatch(line.strip()) for line in text.splitlines())


def _is_pipe(path: Path) -> bool:
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _is_open_for_writing(path: Path) -> bool:
    """Ask the kernel for a read lease, which it refuses then. Only root or the owner may ask."""
    with contextlib.suppress(OSError), open(path, "rb", opener=_open_at_once) as file:
        # A writer that comes meanwhile is announced by a signal, and the default one is fatal.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
    return False


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)
