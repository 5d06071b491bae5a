"""This module changes jobs that have not ended, by annotations on which the scheduler acts."""

import contextlib
import time
from collections.abc import Awaitable, Callable

from giveway._backends.kubernetes.changing.annotating import (
    Annotations,
    annotate,
    check_changes,
    check_is_whole,
    for_all,
    release_of,
)
from giveway._backends.kubernetes.changing.update_answers import UpdateAnswers
from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.published import Published
from giveway._backends.kubernetes.reports import Reports, deadline_in
from giveway._backends.kubernetes.states import LIVE, state_of
from giveway._backends.kubernetes.targets import Target
from giveway._backends.kubernetes.watching import Watch
from giveway._backends.kubernetes.workloads import WorkloadWithPods
from giveway._backends.protocol import JobChanges
from giveway._kube.client.api import ApiError
from giveway._kube.translate import steering
from giveway._protocol.errors import UserError
from giveway._protocol.status import JobStatus

_SEEN_WITHIN = 10.0


class Change:
    """A Change is one request about one job, sweep or range, by the user `user`."""

    def __init__(self, cluster: Cluster, job_id: str, user: str) -> None:
        self._cluster = cluster
        self._api = cluster.session.api
        self._published = Published(self._api, cluster.scheduler_namespace)
        self._watch = Watch(cluster, job_id)
        self._user = user

    async def cancel(self) -> JobStatus:
        target = await self._watch.look()

        async def cancel(work: WorkloadWithPods) -> None:
            await annotate(self._cluster, work, {steering.CANCEL: self._user})
            if work.kind == "Pod" and not work.members[0].is_running:
                options = {"preconditions": {"uid": work.metadata.uid}}
                await self._api.send("DELETE", work.path, options)

        live = [work for work in _live_in(target) if not work.cancelled_by]
        if live:
            check_is_whole(live[0], "cancel")
            await self._waiting_first(live, cancel)
            await self._has_leader()
            if (owner := live[0].metadata.controller) and owner.kind == "CronJob":
                self._cluster.remark(
                    f"warning: CronJob {owner.name} counts a cancelled Job as active, which holds "
                    f"up its next if it forbids two at once. Delete {live[0].id} with kubectl."
                )
            if live[0].kind == "Pod":  # It may be gone by the next look.
                live[0].metadata.annotations[steering.CANCEL] = self._user
                return Reports().of_work(live[0])
        return await self._report()

    async def hold(self, *, held: bool) -> JobStatus:
        live = await self._changeable("hold" if held else "release")

        async def change(work: WorkloadWithPods) -> None:
            annotations = {steering.HOLD: self._user} if held else release_of(work)
            await annotate(self._cluster, work, annotations)

        await self._waiting_first([work for work in live if bool(work.held_by) != held], change)
        return await self._report()

    async def requeue(self) -> JobStatus:
        live = await self._changeable("requeue")
        if live[0].kind == "Pod":
            raise UserError(f"pod {live[0].id} has no controller, so it would not run again.")
        if live[0].keys.get(steering.AT_PREEMPTION) == steering.END:
            raise UserError(
                f"job {self._watch.target.id} has --no-requeue, so it would not run again."
            )
        running = [work for work in live if state_of(work).name == "running"]
        annotations = {steering.REQUEUE: steering.requeue_text(self._user, time.time())}
        await for_all(running, lambda work: annotate(self._cluster, work, annotations))
        pods = {member.uid for work in running for member in work.members if member.is_running}

        def all_have_notice(target: Target) -> bool:
            members = (member for work in target.works for member in work.members)
            return not any(
                member.uid in pods and member.is_running and member.record
                for member in members
                if not (member.record and member.record.stopping)
            )

        if await self._has_leader() and not await self._watch.until(all_have_notice, _SEEN_WITHIN):
            self._remark_unconfirmed()
        return await self._report()

    async def update(self, changes: JobChanges) -> JobStatus:
        """The scheduler has the last word, so this tries the change on one task first."""
        live = await self._changeable("change")
        annotations = _annotations_for(changes)
        if changes.get("escalate") and not changes.get("deadline", deadline_in(live[0])):
            raise UserError("--escalate needs a deadline. Give --deadline too.")
        works = [work for work in live if not work.metadata.keys.items() >= annotations.items()]
        works.sort(key=lambda work: state_of(work).name != "running")
        if works:
            if not any(each.is_running or each.is_waiting for each in works[0].members):
                await check_changes(self._published, works[0], annotations)
            await self._try_on(works[0], annotations, UpdateAnswers(self._api, works[0], changes))
            await for_all(works[1:], lambda work: annotate(self._cluster, work, annotations))
        return await self._report()

    async def _try_on(
        self, work: WorkloadWithPods, annotations: Annotations, answers: UpdateAnswers
    ) -> None:
        before = {key: work.metadata.annotations.get(key) for key in annotations}
        await answers.begin()
        await annotate(self._cluster, work, annotations)
        if not await self._has_leader():
            return
        answer = await answers.next(_SEEN_WITHIN)
        if answer is None:
            self._remark_unconfirmed()
        elif answer.refusal:
            await annotate(self._cluster, work, before)
            raise UserError(f"job {self._watch.target.id} is not changed: {answer.refusal}")

    async def _changeable(self, action: str) -> list[WorkloadWithPods]:
        target = await self._watch.look()
        live = _live_in(target)
        if not live:
            state = Reports().of(target)["state"]
            raise UserError(
                f"job {target.id} has ended ({state}). To repeat it: giveway rerun {target.id}"
            )
        check_is_whole(live[0], action)
        return live

    async def _waiting_first(
        self, works: list[WorkloadWithPods], act: Callable[[WorkloadWithPods], Awaitable[None]]
    ) -> None:
        """The last go first, or each would start on the GPUs that the one before it has left."""
        in_order = sorted(works, key=lambda work: state_of(work).name == "waiting")
        await for_all(in_order[::-1], act)

    async def _has_leader(self) -> bool:
        """Say whether a scheduler may be leading, and warn if none is."""
        with contextlib.suppress(ApiError):
            if not await self._published.read_leader():
                self._cluster.remark_once(
                    "warning: no scheduler is leading, so this takes effect only once one does"
                )
                return False
        return True

    def _remark_unconfirmed(self) -> None:
        job_id = self._watch.target.id
        self._cluster.remark(
            f"warning: the scheduler has not confirmed that. Check with: giveway why {job_id}"
        )

    async def _report(self) -> JobStatus:
        return Reports(await self._published.read_jobs(), self._published.rules).of(
            await self._watch.look()
        )


def _live_in(target: Target) -> list[WorkloadWithPods]:
    return [work for work in target.works if state_of(work).name in LIVE]


def _annotations_for(changes: JobChanges) -> dict[str, str]:
    annotations = {}
    if "tier" in changes:
        annotations[steering.NEW_TIER] = changes["tier"]
    if "time_limit" in changes:
        annotations[steering.NEW_TIME_LIMIT] = steering.duration_text(changes["time_limit"])
    if "escalate" in changes:
        annotations[steering.NEW_ESCALATE] = changes["escalate"] or steering.NONE
    if deadline := changes.get("deadline"):
        annotations[steering.NEW_DEADLINE] = steering.date_text(deadline)
    elif "deadline" in changes:
        annotations[steering.NEW_DEADLINE] = annotations[steering.NEW_ESCALATE] = steering.NONE
    return annotations
