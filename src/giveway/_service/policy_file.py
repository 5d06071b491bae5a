"""A server follows its policy file, and keeps the last good policy if a change is bad."""

import logging
from collections.abc import Callable
from pathlib import Path

from giveway._policy.load import parse_policy, read_policy_bytes
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from giveway._protocol.text import decode_text

log = logging.getLogger(__name__)


class PolicyFile:
    """This is a policy file, with the last policy that was accepted from it.

    With no `path`, the policy is the default one. An `optional` file need not exist until it has
    been seen once. `last_good` is the `text` that an earlier server last accepted. It stands in
    for a bad file, so that a refused change does not become an outage at the next restart.
    """

    def __init__(
        self, path: Path | None, *, optional: bool = False, last_good: str | None = None
    ) -> None:
        self.path = path
        self.optional = optional
        self.in_use = path is not None and (not optional or path.exists())
        self.problem: str | None = None
        """Why the file's present content was refused, if it was."""
        content = read_policy_bytes(path) if path and self.in_use else b""
        self._last_read: bytes | None = content
        self._last_parsed: bytes | None = content
        self._candidate: Policy | None = None
        """A valid policy that waits for an objection to it to end."""
        try:
            self.text = decode_text(content)
            self.policy = parse_policy(self.text, str(path))
        except UserError as error:
            if last_good is None:
                raise
            self.text = last_good
            self.policy = parse_policy(last_good, str(path))
            self._refuse(str(error))

    def poll(self, objection: Callable[[Policy], str | None]) -> Policy | None:
        """Return a changed policy, if there is one that is valid and meets no objection."""
        if self.path is None or not (self.in_use or self.path.exists()):
            return None
        self.in_use = True
        try:
            self._parse_if_settled(self._read(self.path))
        except UserError as error:
            self._candidate = None
            self._refuse(str(error))
        if self._candidate is None:
            return None
        if problem := objection(self._candidate):
            self._refuse(f"{self.path}: {problem}")
            return None
        self.policy = self._candidate
        self.text = decode_text(self._last_parsed or b"")
        self._candidate = None
        self.problem = None
        log.info("applied the changed policy in %s", self.path)
        return self.policy

    def _read(self, path: Path) -> bytes:
        try:
            return read_policy_bytes(path)
        except UserError:
            self._last_read = None
            self._last_parsed = None
            raise

    def _parse_if_settled(self, content: bytes) -> None:
        # A file in mid-write is often a valid policy with teams missing, so it must hold still.
        settled = content == self._last_read
        self._last_read = content
        if settled and content != self._last_parsed:
            self._last_parsed = content
            self._candidate = parse_policy(decode_text(content), str(self.path))

    def _refuse(self, problem: str) -> None:
        problem = f"the changed policy was refused, and the old one stays. {problem}"
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
