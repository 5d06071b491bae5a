"""Pods as the jobs that the engine is to believe in."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.checkpoint_stats import last_save, saving_of
from giveway._drivers.kubernetes.sync.pod_info import PodInfo, charges_of
from giveway._drivers.kubernetes.sync.restart_history import Past
from giveway._kube.translate.attributes import JobAttributes, default_attributes
from giveway._kube.translate.devices import as_bound
from giveway._model.checkpoints import NO_CHECKPOINTS, CheckpointStats
from giveway._model.events import Adopted, Saved, Stopping, Submitted
from giveway._model.job import Job, Relabelled
from giveway._model.progress import JobProgress
from giveway._model.reasons import Deleted
from giveway._model.resources import Binding, Node, Request, Task, Topology
from giveway._policy.schema import Policy

# The Job controller waits before it replaces a pod, twice as long after each that has failed.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 10.0, 600.0


class DesiredJob(NamedTuple):
    """A waiting job also has what its pods' records will need.

    `absent` are the roles and sizes of pods that it asks room for, though they do not exist.
    `needs` is None unless it is the core of a gang.
    """

    event: Submitted | Adopted
    members: Sequence[PodInfo]
    traits: JobAttributes
    absent: Sequence[tuple[str, Task]] = ()
    needs: dict[str, int] | None = None
    saving: CheckpointStats = NO_CHECKPOINTS
    saved: Saved | None = None
    snoozed_until: float = 0.0


def return_delay(traits: JobAttributes, pods: int, attempt: int) -> float:
    failed = min(pods * attempt, 16)
    return min(_FIRST_BACKOFF * (1 << failed) / 2, _LONGEST_BACKOFF) if traits.backs_off else 0.0


def _job(
    job_id: str,
    traits: JobAttributes,
    parts: Sequence[Task],
    submitted_at: float,
    lineage: str | None,
) -> Job:
    return Job(
        id=job_id,
        team=traits.team,
        user=traits.user,
        tier=traits.tier,
        request=Request(tuple(parts), traits.models, one_per_node=False, topology=traits.topology),
        submitted_at=submitted_at,
        checkpointing=traits.checkpointing,
        grace=traits.grace,
        time_limit=traits.time_limit,
        interactive=traits.interactive,
        requeue=traits.requeue,
        serving=traits.serving,
        may_preempt=traits.may_preempt,
        owner_key=lineage,
        movable=traits.movable,
    )


def with_defaults(
    picture: DesiredJob, models: tuple[str, ...], topology: Topology | None
) -> DesiredJob:
    job = picture.event.job
    demand = replace(
        job.request, models=job.request.models or models, topology=job.request.topology or topology
    )
    return picture._replace(event=replace(picture.event, job=replace(job, request=demand)))


def joining(picture: DesiredJob, gang_id: str, beside: str | None, *, spare: bool) -> DesiredJob:
    """For pods that run with a gang's core, which is on the node `beside`."""
    job = picture.event.job
    if topology := job.request.topology:
        job = replace(job, request=replace(job.request, topology=replace(topology, beside=beside)))
    job = replace(job, replica_of=gang_id) if spare else job
    return picture._replace(event=replace(picture.event, job=job))


def waiting(
    job_id: str,
    members: Sequence[PodInfo],
    traits: JobAttributes,
    past: Past | None,
    absent: Sequence[tuple[str, Task]] = (),
    needs: dict[str, int] | None = None,
) -> DesiredJob:
    """It is as old as its first pod, and has waited since its last one came."""
    births = [member.born_at for member in members]
    parts = [*(member.part for member in members), *(part for _, part in absent)]
    losses = [(m.setback.count, m.setback.at) for m in members if m.setback]
    failures, failed_at = max([*losses, (past.losses, past.lost_at) if past else (0, 0.0)])
    history = JobProgress(
        attempts=past.attempts if past else 0,
        preemptions=past.preemptions if past else 0,
        waiting_since=max(births, default=None),
        failed_nominations=failures,
        nomination_failed_at=failed_at,
    )
    submitted_at = past.submitted_at if past else min(births)
    lineage = members[0].lineage(core=needs is not None) if members else None
    job = _job(job_id, traits, parts, submitted_at, lineage)
    if traits.backs_off:
        job = replace(job, return_delay=return_delay(traits, len(members), history.attempts + 1))
    saving = past.saving if past else NO_CHECKPOINTS
    return DesiredJob(Submitted(job, history), members, traits, absent, needs, saving)


def _relabelled(at_start: JobAttributes, members: Sequence[PodInfo]) -> Relabelled | None:
    served = at_start.serving and not at_start.interactive
    for now in (member.traits for member in members if member.traits):
        serves = now.serving and not now.interactive
        if (serves and not served) or (now.has_explicit_tier and now.tier != at_start.tier):
            return Relabelled(now.tier, serves)
    return None


class Running:
    """Pictures of what is bound. Pods on nodes that do not exist hold nothing."""

    def __init__(self, policy: Policy, nodes: Mapping[str, Node], now: float) -> None:
        self._policy, self._nodes, self._now = policy, nodes, now

    def ours(
        self, job_id: str, members: Sequence[PodInfo], vacancies: Sequence[Binding] = ()
    ) -> list[DesiredJob]:
        spots = [Binding(m.node, (), m.part) for m in members if m.node and m.node in self._nodes]
        if not spots:
            return []
        spots += vacancies
        records = [member.sealed for member in members]
        first = min(records, key=lambda record: record.started_at)
        traits = first.traits
        sheltered = traits.untiered_service and not self._policy.kubernetes.preempt_serving
        spared = [member for member in members if member.spared_until > self._now]
        job = replace(
            _job(job_id, traits, [spot.task for spot in spots], first.submitted_at, first.lineage),
            preemptible=not sheltered and not any(member.refuses_eviction for member in spared),
            time_limit=None if spared else traits.time_limit,
            disruption_budgets=tuple(sorted(charges_of(members).items())),
            return_delay=return_delay(traits, len(members), first.attempt),
            fails_others=any(m.workload.fails_others for m in members if m.workload and not m.gang),
            relabelled=_relabelled(traits, members),
        )
        adopted = Adopted(
            job,
            tuple(map(self._as_bound, spots)),
            first.started_at,
            JobProgress(attempts=first.attempt, preemptions=first.preemptions),
            protected=all(record.protected for record in records),
            starving=first.overdue,
            stopping=next((record.stopping for record in records if record.stopping), None),
        )
        saving = saving_of(members)
        saved = last_save(job_id, members, saving)
        return [DesiredJob(adopted, members, traits, saving=saving, saved=saved)]

    def models_under(self, members: Sequence[PodInfo]) -> tuple[str, ...]:
        nodes = (self._nodes.get(member.node or "") for member in members if member.part.devices)
        return tuple(
            sorted({node.devices[0].model for node in nodes if node and node.devices} - {""})
        )

    def _as_bound(self, spot: Binding) -> Binding:
        node = self._nodes.get(spot.node)
        return replace(spot, task=as_bound(spot.task, node)) if node else spot

    def not_ours_to_stop(self, member: PodInfo) -> list[DesiredJob]:
        """Another scheduler's pod, or any pod that is shutting down."""
        if not member.node or member.node not in self._nodes:
            return []
        pod = member.pod
        traits = member.record.traits if member.record else default_attributes(pod, self._policy)
        due = pod.metadata.deletion_timestamp
        adopted = Adopted(
            _job(pod.id, traits, [member.part], member.born_at, None),
            (self._as_bound(Binding(member.node, (), member.part)),),
            member.born_at,
            stopping=Stopping(Deleted(), due.timestamp()) if due else None,
            external=True,
        )
        return [DesiredJob(adopted, [member], traits)]
