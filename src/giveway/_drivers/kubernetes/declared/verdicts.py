"""This module writes each verdict into the status of its Team or Reservation.

The status also keeps the spec that was last accepted, which is how that outlasts a restart.
"""

import asyncio
import logging
import re

from giveway._drivers.kubernetes.background_writer import BackgroundWriter, timestamp
from giveway._drivers.kubernetes.declared.policy_objects import Judged, PolicyObjects
from giveway._drivers.kubernetes.owner_events import Subject
from giveway._kube.client.api import Api, ApiError
from giveway._kube.objects.teams import TEAMS, Condition, Declared, DeclaredStatus
from giveway._policy.declared.combining import Outcome

log = logging.getLogger(__name__)

_JSON_PATCH = "application/json-patch+json"
_LOOK_EVERY = 0.25
_RETRY_AFTER = 5.0
_BEGINS_AT = re.compile(r"(first at|met from) .*?: ")
"""A clash that has begun is dated by the present, which is no reason to write again."""


class VerdictWriter:
    """This writes the status of each object that does not show its verdict yet.

    One that is refused gets an Event too.
    """

    def __init__(self, api: Api, objects: PolicyObjects, writer: BackgroundWriter) -> None:
        self._writer = writer
        self._api = api
        self._objects = objects
        self.problem: str | None = None

    async def run(self) -> None:
        informers = self._objects.informers
        written: dict[str, Judged] | None = None
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if self._objects.judged is written and not informers.changed.is_set():
                continue
            informers.changed.clear()
            written = self._objects.judged
            problem = None
            for uid in written:
                problem = await self._write(uid) or problem
            if problem and problem != self.problem:
                log.warning("%s", problem)
            self.problem = problem
            if problem:
                written = None
                await asyncio.sleep(_RETRY_AFTER)

    async def _write(self, uid: str) -> str | None:
        """Bring one object up to date. Return what went wrong, if anything did."""
        judged = self._objects.judged.get(uid)
        found = judged and self._objects.informers.by_name(judged.kind).get(judged.name)
        status = _changed_status(found, judged) if found and judged else None
        if not (judged and status):
            return None
        self._tell_of_refusal(uid, judged)
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": "/status", "value": status},
        ]
        path = f"{judged.kind.paths()[0]}/{judged.name}/status"
        try:
            await self._api.patch(path, patch, _JSON_PATCH)
        except ApiError as error:
            if error.status != 404:
                return f"cannot write the status of {judged.kind} {judged.name}: {error}"
        return None

    def _tell_of_refusal(self, uid: str, judged: Judged) -> None:
        if judged.verdict.outcome is not Outcome.ACCEPTED:
            kind = "Team" if judged.kind is TEAMS else "Reservation"
            about = Subject("giveway.dev/v1", kind, "", judged.name, uid)
            self._writer.event_once(about, "Refused", judged.verdict.message, warning=True)


def _changed_status(found: Declared, judged: Judged) -> DeclaredStatus | None:
    verdict = judged.verdict
    old = next(iter(found.status.conditions), Condition())
    if (
        (old.reason, old.observed_generation) == (verdict.outcome, judged.generation)
        and _BEGINS_AT.sub("", old.message) == _BEGINS_AT.sub("", verdict.message)
        and found.status.accepted == verdict.accepted
    ):
        return None
    is_ready = str(verdict.outcome is Outcome.ACCEPTED)
    since = old.last_transition_time if old.status == is_ready else timestamp()
    ready = Condition("Ready", is_ready, verdict.outcome, verdict.message, judged.generation, since)
    return DeclaredStatus(judged.generation, (ready,), verdict.accepted)
