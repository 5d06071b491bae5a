"""The policy file, if there is one, followed for a driver."""

import asyncio
import logging
from pathlib import Path

from giveway._drivers.kubernetes.driver import Driver
from giveway._policy.advice import policy_warnings
from giveway._policy.schema import Policy
from giveway._service.policy_file import PolicyFile

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.25


class PolicySource:
    def __init__(self, path: Path | None, last_good: str | None = None) -> None:
        self._file = PolicyFile(path, optional=False, last_good=last_good) if path else None

    @property
    def current(self) -> Policy:
        return self._file.policy if self._file else Policy()

    @property
    def text(self) -> str:
        return self._file.text if self._file else ""

    @property
    def problem(self) -> str | None:
        return self._file.problem if self._file else None

    async def follow(self, driver: Driver) -> None:
        while True:
            for warning in policy_warnings(self.current):
                log.warning("%s", warning)
            while not (policy := self._file and self._file.poll(driver.objection)):
                await asyncio.sleep(_LOOK_EVERY)
            driver.set_policy(policy)
