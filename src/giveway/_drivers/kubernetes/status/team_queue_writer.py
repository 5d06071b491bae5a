"""This module writes the TeamQueues that differ from what they should show."""

import hashlib
import logging
import re
import time
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.kubernetes.background_writer import timestamp
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.status.team_queues import QueueKey, TeamQueues, says_the_same
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects.teams import API_VERSION, TEAM_QUEUES, TeamQueueStatus
from giveway._kube.stored.status import StartEstimates
from giveway._kube.translate.keys import SCHEDULER_NAME

log = logging.getLogger(__name__)

_APPLY = "application/apply-patch+yaml"
_USABLE_NAME = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")
_MAX_NAME_LENGTH = 253
_MAX_NAME_PREFIX = 50
_RETRY_REFUSED_AFTER = 60.0

_Address = tuple[str, str]
"""An object's namespace and name."""


class QueueWrite(NamedTuple):
    """This is one write of a TeamQueue. With no status, the object is deleted."""

    address: _Address
    team: str
    status: TeamQueueStatus | None


class TeamQueueWriter:
    """This compares with what the cluster holds, so a new leader writes only what has changed."""

    def __init__(self, api: Api, driver: KubernetesDriver) -> None:
        self.informers = InformerCache(api, [TEAM_QUEUES])
        """This is apart from the driver's, so that our own writes start no step."""
        self._api = api
        self._driver = driver
        self._queues = TeamQueues(driver)
        self._inputs: tuple[int, StartEstimates] | None = None
        """The step and the estimates with which every object was last found up to date."""
        self._tried_at: dict[_Address, float] = {}
        self._refusals: dict[_Address, str] = {}

    @property
    def problem(self) -> str | None:
        return next(iter((*self.informers.errors.values(), *self._refusals.values())), None)

    def due(self, estimates: StartEstimates) -> list[QueueWrite]:
        """Return one change for each team that has any. A team's namespaces take turns."""
        inputs = (self._driver.loop.steps, estimates)
        is_unchanged = not self.informers.take_changes() and inputs == self._inputs
        if not (self.informers.is_current(TEAM_QUEUES) and self._driver.is_ready()):
            self._inputs = None
            return []
        if is_unchanged:
            return []
        changes = self._changes(estimates)
        self._inputs = None if changes else inputs
        addresses = {change.address for change in changes}
        self._refusals = {key: why for key, why in self._refusals.items() if key in addresses}
        self._tried_at = {key: at for key, at in self._tried_at.items() if key in addresses}
        # An object that is not in `_tried_at` has only just fallen behind.
        now = time.monotonic()
        by_team: dict[str, QueueWrite] = {}
        for change in sorted(changes, key=lambda c: self._tried_at.setdefault(c.address, now)):
            is_refused = change.address in self._refusals
            if not is_refused or now - self._tried_at[change.address] >= _RETRY_REFUSED_AFTER:
                by_team.setdefault(change.team, change)
        return list(by_team.values())

    async def write(self, changes: list[QueueWrite]) -> None:
        """Write one at a time, so that these never crowd out other writes."""
        for change in changes:
            self._refusals.pop(change.address, None)
            try:
                await self._write(change)
            except ApiError as error:
                is_obsolete = error.status == 404 or "being terminated" in str(error)
                if not (error.is_transient or is_obsolete):
                    problem = f"cannot write TeamQueue {'/'.join(change.address)}: {error}"
                    if not self._refusals:
                        log.warning("%s", problem)
                    self._refusals[change.address] = problem
            self._tried_at[change.address] = time.monotonic()

    def _changes(self, estimates: StartEstimates) -> list[QueueWrite]:
        shown = {
            (each.metadata.namespace, each.metadata.name): each.status
            for each in self.informers.all(TEAM_QUEUES)
        }
        existing = [QueueKey(address[0], old.team) for address, old in shown.items() if old]
        date = time.time()
        changes = []
        for key, status in self._queues.wanted(estimates, existing).items():
            address = (key.namespace, object_name(key.team))
            old = shown.pop(address, None)
            if not (old and says_the_same(old, status, date)):
                changes.append(QueueWrite(address, key.team, status))
        changes += [QueueWrite(key, old.team if old else "", None) for key, old in shown.items()]
        return changes

    async def _write(self, change: QueueWrite) -> None:
        namespace, name = change.address
        path = f"/apis/{API_VERSION}/namespaces/{namespace}/{TEAM_QUEUES.plural}/{name}"
        if change.status is None:
            await self._api.send("DELETE", path, {})
            return
        body = {
            "apiVersion": API_VERSION,
            "kind": "TeamQueue",
            "metadata": {"namespace": namespace, "name": name},
            "status": replace(change.status, updated_at=timestamp()),
        }
        await self._api.patch(path, body, _APPLY, fieldManager=SCHEDULER_NAME, force="true")


def object_name(team: str) -> str:
    """Return a team's name, or one that is like it and that Kubernetes allows."""
    if len(team) <= _MAX_NAME_LENGTH and _USABLE_NAME.fullmatch(team):
        return team
    prefix = re.sub(r"[^a-z0-9]+", "-", team.lower())[:_MAX_NAME_PREFIX].strip("-") or "team"
    return f"{prefix}-{hashlib.sha256(team.encode()).hexdigest()[:8]}"
