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
from giveway._backends.kubernetes.workloads import MemberPod, WorkloadWithPods
from giveway._backends.protocol import JobChanges
from giveway._kube.client.api import Api
from giveway._kube.translate.not_schedulable import PendingReason

_LOOK_EVERY = 0.2


class UpdateAnswer(NamedTuple):
    """This is the scheduler's answer. With no `refusal`, it has made the change."""

    refusal: str | None = None


class _PodSnapshot(NamedTuple):
    """This is what a pod shows of the scheduler's answers, at one moment."""

    member: MemberPod | None
    events: dict[str, tuple[str, str]]
    """The reason and the message of each Event on a change, by its version."""

    @property
    def fault(self) -> str | None:
        condition = self.member.pod.condition("PodScheduled") if self.member else None
        return (
            condition.message if condition and condition.reason == PendingReason.INVALID else None
        )


class UpdateAnswers:
    """This watches one pod of a workload, from before a change is written."""

    def __init__(self, api: Api, work: WorkloadWithPods, changes: JobChanges) -> None:
        self._api = api
        self._changes = changes
        live = [member for member in work.members if member.is_running or member.is_waiting]
        self._member = min(live, key=lambda member: not member.is_running, default=None)
        self._before = _PodSnapshot(None, {})

    async def begin(self) -> None:
        self._before = await self._look()

    async def next(self, within: float) -> UpdateAnswer | None:
        """Return None if there is no answer in time, or no pod that could get one."""
        give_up_at = time.monotonic() + within
        while (snapshot := await self._look()).member:
            if answer := self._answer_in(snapshot):
                return answer
            if time.monotonic() > give_up_at:
                break
            await asyncio.sleep(_LOOK_EVERY)
        return None

    def _answer_in(self, snapshot: _PodSnapshot) -> UpdateAnswer | None:
        if snapshot.fault != self._before.fault:
            return UpdateAnswer(snapshot.fault and _cause_in(snapshot.fault))
        for version, (reason, message) in snapshot.events.items():
            if version not in self._before.events and reason == "UpdateRefused":
                return UpdateAnswer(_cause_in(message))
        member = snapshot.member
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
                return UpdateAnswer()
            if "escalate" not in changes:  # The scheduler drops one that would do nothing.
                return None
        return UpdateAnswer() if snapshot.events.keys() - self._before.events.keys() else None

    async def _look(self) -> _PodSnapshot:
        document = await self._api.find(self._member.pod.path) if self._member else None
        if document is None:
            return _PodSnapshot(None, {})
        member = MemberPod(json.dumps(document).encode())
        path = f"{Name(member.pod.metadata.namespace, '').namespace_path}/events"
        listing = await self._api.get(path, {"fieldSelector": f"involvedObject.uid={member.uid}"})
        events = {
            event["metadata"]["resourceVersion"]: (event["reason"], event["message"])
            for event in json.loads(listing)["items"]
            if event.get("reason") in ("Updated", "UpdateRefused")
        }
        return _PodSnapshot(member, events)


def _cause_in(refusal: str) -> str:
    return in_words_of_options(re.sub("^It (runs on as it was|cannot be queued so): ", "", refusal))
