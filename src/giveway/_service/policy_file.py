"""Following the policy file while the server runs."""

import logging
from collections.abc import Callable
from pathlib import Path

from giveway._policy.load import parse_policy, read_policy_bytes
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from giveway._protocol.text import decode_text

log = logging.getLogger(__name__)


class PolicyFile:
    def __init__(self, path: Path, *, optional: bool, last_good: str | None = None) -> None:
        """An `optional` file need not exist until it has been seen once.

        `last_good` is the `text` that an earlier server last accepted. It stands in for a bad
        file, so that a refused change does not become an outage at the next restart.
        """
        self.path = path
        self.in_use = not optional or path.exists()
        self.problem: str | None = None
        self._candidate: Policy | None = None
        content = read_policy_bytes(path) if self.in_use else b""
        self._judged: bytes | None = content
        self._last_seen: bytes | None = content
        try:
            self.text = decode_text(content)
            self.policy = parse_policy(self.text, str(path))
        except UserError as error:
            if last_good is None:
                raise
            self.text, self.policy = last_good, parse_policy(last_good, str(path))
            self._refuse(str(error))

    def poll(self, objection: Callable[[Policy], str | None]) -> Policy | None:
        """A new policy to apply, if there is one that is sound and meets no objection."""
        if not self.in_use and not self.path.exists():
            return None
        self.in_use = True
        try:
            self._judge(self._read())
        except UserError as error:
            self._candidate = None
            self._refuse(str(error))
        if self._candidate is None:
            return None
        if problem := objection(self._candidate):
            self._refuse(f"{self.path}: {problem}")
            return None
        self.policy, self._candidate, self.problem = self._candidate, None, None
        self.text = decode_text(self._judged or b"")
        log.info("applied the changed policy in %s", self.path)
        return self.policy

    def _read(self) -> bytes:
        try:
            return read_policy_bytes(self.path)
        except UserError:
            self._judged = self._last_seen = None
            raise

    def _judge(self, content: bytes) -> None:
        # A file in mid-write is often a valid policy with teams missing, so it must hold still.
        still, self._last_seen = content == self._last_seen, content
        if still and content != self._judged:
            self._judged = content
            self._candidate = parse_policy(decode_text(content), str(self.path))

    def _refuse(self, problem: str) -> None:
        problem = f"the changed policy was refused, and the old one stays. {problem}"
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
