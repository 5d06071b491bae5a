"""This module learns whether the scheduler takes or refuses a change to a job.

That depends on more than the published rules, so only the job's pods and their Events can tell.
"""

import asyncio
import json
import re
import time
from typing import NamedTuple

from giveway._backends.kubernetes.admission import in_words_of_options
from giveway._backends.kubernetes.names import Name
from giveway._backends.kubernetes.work import Member, Work
from giveway._backends.protocol import JobChanges
from giveway._kube.client.api import Api
from giveway._kube.translate.not_schedulable import PendingReason

_LOOK_EVERY = 0.2


class Verdict(NamedTuple):
    """This is the scheduler's answer. With no `refusal`, it has made the change."""

    refusal: str | None = None


class _Sight(NamedTuple):
    """This is what a pod shows of the scheduler's answers, at one moment."""

    member: Member | None
    events: dict[str, tuple[str, str]]
    """The reason and the message of each Event on a change, by its version."""

    @property
    def fault(self) -> str | None:
        condition = self.member.pod.condition("PodScheduled") if self.member else None
        return (
            condition.message if condition and condition.reason == PendingReason.INVALID else None
        )


class Verdicts:
    """This watches one pod of a workload, from before a change is written."""

    def __init__(self, api: Api, work: Work, changes: JobChanges) -> None:
        self._api = api
        self._changes = changes
        live = [member for member in work.members if member.is_running or member.is_waiting]
        self._member = min(live, key=lambda member: not member.is_running, default=None)
        self._before = _Sight(None, {})

    async def begin(self) -> None:
        self._before = await self._look()

    async def next(self, within: float) -> Verdict | None:
        """Return None if there is no answer in time, or no pod that could get one."""
        give_up_at = time.monotonic() + within
        while (sight := await self._look()).member:
            if verdict := self._verdict_in(sight):
                return verdict
            if time.monotonic() > give_up_at:
                break
            await asyncio.sleep(_LOOK_EVERY)
        return None

    def _verdict_in(self, sight: _Sight) -> Verdict | None:
        if sight.fault != self._before.fault:
            return Verdict(sight.fault and _cause_in(sight.fault))
        for version, (reason, message) in sight.events.items():
            if version not in self._before.events and reason == "UpdateRefused":
                return Verdict(_cause_in(message))
        member = sight.member
        if member and member.record and member.is_running:
            has = member.record.attributes
            changes = self._changes
            is_in_force = (
                changes.get("tier", has.tier) == has.tier
                and abs((changes.get("time_limit", has.time_limit) or 0) - (has.time_limit or 0))
                < 1
                and abs((changes.get("deadline", has.deadline) or 0) - (has.deadline or 0)) < 1
                and changes.get("escalate", has.escalate_to) == has.escalate_to
            )
            if is_in_force:
                return Verdict()
            if "escalate" not in changes:  # The scheduler drops one that would do nothing.
                return None
        return Verdict() if sight.events.keys() - self._before.events.keys() else None

    async def _look(self) -> _Sight:
        document = await self._api.find(self._member.pod.path) if self._member else None
        if document is None:
            return _Sight(None, {})
        member = Member(json.dumps(document).encode())
        path = f"{Name(member.pod.metadata.namespace, '').namespace_path}/events"
        listing = await self._api.get(path, {"fieldSelector": f"involvedObject.uid={member.uid}"})
        events = {
            event["metadata"]["resourceVersion"]: (event["reason"], event["message"])
            for event in json.loads(listing)["items"]
            if event.get("reason") in ("Updated", "UpdateRefused")
        }
        return _Sight(member, events)


def _cause_in(refusal: str) -> str:
    return in_words_of_options(re.sub("^It (runs on as it was|cannot be queued so): ", "", refusal))
