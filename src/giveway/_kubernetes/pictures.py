"""Pods as the jobs that the engine is to believe in."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from giveway._kubernetes.histories import Past
from giveway._kubernetes.members import Member, charges_of
from giveway._kubernetes.saves import last_save, saving_of
from giveway._model.events import Adopted, Saved, Stopping, Submitted
from giveway._model.job import History, Job, Relabelled
from giveway._model.reasons import Deleted
from giveway._model.resources import Demand, Node, Part, Spot, Topology
from giveway._model.saving import NOTHING_SEEN, Saving
from giveway._policy.schema import Policy
from giveway._sources.kubernetes.devices import as_bound
from giveway._sources.kubernetes.traits import Traits, plain_traits

# The Job controller waits before it replaces a pod, twice as long after each that has failed.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 10.0, 600.0


class Picture(NamedTuple):
    """A waiting job also has what its pods' records will need.

    `absent` are the roles and sizes of pods that it asks room for, though they do not exist.
    `needs` is None unless it is the core of a gang.
    """

    event: Submitted | Adopted
    members: Sequence[Member]
    traits: Traits
    absent: Sequence[tuple[str, Part]] = ()
    needs: dict[str, int] | None = None
    saving: Saving = NOTHING_SEEN
    saved: Saved | None = None
    snoozed_until: float = 0.0


def return_delay(traits: Traits, pods: int, attempt: int) -> float:
    failed = min(pods * attempt, 16)
    return min(_FIRST_BACKOFF * (1 << failed) / 2, _LONGEST_BACKOFF) if traits.backs_off else 0.0


def _job(
    job_id: str, traits: Traits, parts: Sequence[Part], submitted_at: float, lineage: str | None
) -> Job:
    return Job(
        id=job_id,
        team=traits.team,
        user=traits.user,
        tier=traits.tier,
        demand=Demand(tuple(parts), traits.models, parts_apart=False, topology=traits.topology),
        submitted_at=submitted_at,
        checkpointing=traits.checkpointing,
        grace=traits.grace,
        time_limit=traits.time_limit,
        interactive=traits.interactive,
        requeue=traits.returns,
        serving=traits.serving,
        displaces=traits.displaces,
        lineage=lineage,
        movable=traits.movable,
    )


def with_defaults(picture: Picture, models: tuple[str, ...], topology: Topology | None) -> Picture:
    job = picture.event.job
    demand = replace(
        job.demand, models=job.demand.models or models, topology=job.demand.topology or topology
    )
    return picture._replace(event=replace(picture.event, job=replace(job, demand=demand)))


def joining(picture: Picture, gang_id: str, beside: str | None, *, spare: bool) -> Picture:
    """For pods that run with a gang's core, which is on the node `beside`."""
    job = picture.event.job
    if topology := job.demand.topology:
        job = replace(job, demand=replace(job.demand, topology=replace(topology, beside=beside)))
    job = replace(job, spare_of=gang_id) if spare else job
    return picture._replace(event=replace(picture.event, job=job))


def waiting(
    job_id: str,
    members: Sequence[Member],
    traits: Traits,
    past: Past | None,
    absent: Sequence[tuple[str, Part]] = (),
    needs: dict[str, int] | None = None,
) -> Picture:
    """It is as old as its first pod, and has waited since its last one came."""
    births = [member.born_at for member in members]
    parts = [*(member.part for member in members), *(part for _, part in absent)]
    losses = [(m.setback.count, m.setback.at) for m in members if m.setback]
    history = History(
        past.attempts if past else 0,
        past.preemptions if past else 0,
        max(births, default=None),
        *max([*losses, (past.losses, past.lost_at) if past else (0, 0.0)]),
    )
    submitted_at = past.submitted_at if past else min(births)
    lineage = members[0].lineage(core=needs is not None) if members else None
    job = _job(job_id, traits, parts, submitted_at, lineage)
    if traits.backs_off:
        job = replace(job, return_delay=return_delay(traits, len(members), history.attempts + 1))
    saving = past.saving if past else NOTHING_SEEN
    return Picture(Submitted(job, history), members, traits, absent, needs, saving)


def _relabelled(at_start: Traits, members: Sequence[Member]) -> Relabelled | None:
    served = at_start.serving and not at_start.interactive
    for now in (member.traits for member in members if member.traits):
        serves = now.serving and not now.interactive
        if (serves and not served) or (now.names_tier and now.tier != at_start.tier):
            return Relabelled(now.tier, serves)
    return None


class Running:
    """Pictures of what is bound. Pods on nodes that do not exist hold nothing."""

    def __init__(self, policy: Policy, nodes: Mapping[str, Node], now: float) -> None:
        self._policy, self._nodes, self._now = policy, nodes, now

    def ours(
        self, job_id: str, members: Sequence[Member], vacancies: Sequence[Spot] = ()
    ) -> list[Picture]:
        spots = [Spot(m.node, (), m.part) for m in members if m.node and m.node in self._nodes]
        if not spots:
            return []
        spots += vacancies
        records = [member.sealed for member in members]
        first = min(records, key=lambda record: record.started_at)
        traits = first.traits
        sheltered = traits.sheltered and not self._policy.kubernetes.preempt_serving
        spared = [member for member in members if member.spared_until > self._now]
        job = replace(
            _job(job_id, traits, [spot.part for spot in spots], first.submitted_at, first.lineage),
            displaceable=not sheltered and not any(member.refuses_eviction for member in spared),
            time_limit=None if spared else traits.time_limit,
            budgets=tuple(sorted(charges_of(members).items())),
            return_delay=return_delay(traits, len(members), first.attempt),
            fails_others=any(m.workload.fails_others for m in members if m.workload and not m.gang),
            relabelled=_relabelled(traits, members),
        )
        adopted = Adopted(
            job,
            tuple(map(self._as_bound, spots)),
            first.started_at,
            History(first.attempt, first.preemptions),
            protected=all(record.protected for record in records),
            overdue=first.overdue,
            stopping=next((record.stopping for record in records if record.stopping), None),
        )
        saving = saving_of(members)
        saved = last_save(job_id, members, saving)
        return [Picture(adopted, members, traits, saving=saving, saved=saved)]

    def models_under(self, members: Sequence[Member]) -> tuple[str, ...]:
        nodes = (self._nodes.get(member.node or "") for member in members if member.part.cards)
        return tuple(sorted({node.cards[0].model for node in nodes if node and node.cards} - {""}))

    def _as_bound(self, spot: Spot) -> Spot:
        node = self._nodes.get(spot.node)
        return replace(spot, part=as_bound(spot.part, node)) if node else spot

    def not_ours_to_stop(self, member: Member) -> list[Picture]:
        """Another scheduler's pod, or any pod that is shutting down."""
        if not member.node or member.node not in self._nodes:
            return []
        pod = member.pod
        traits = member.record.traits if member.record else plain_traits(pod, self._policy)
        due = pod.metadata.deletion_timestamp
        adopted = Adopted(
            _job(pod.id, traits, [member.part], member.born_at, None),
            (self._as_bound(Spot(member.node, (), member.part)),),
            member.born_at,
            stopping=Stopping(Deleted(), due.timestamp()) if due else None,
            outside=True,
        )
        return [Picture(adopted, [member], traits)]
