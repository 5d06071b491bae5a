"""This module turns the pods of a gang into jobs.

A gang's pods can be in three kinds of job:

- The *core* is the gang at its minimum size. It is one job, so it starts whole or not at all. It
  also reserves slots for pods that do not exist yet, so that a leader never starts where its
  workers could not follow.
- The *remainder* is the pods that a running core lacks, since they were lost or are made late. It
  is a second job, whose pods join the core once they are bound. A core that stays short of pods
  for the policy's gang timeout is *broken*, and is stopped.
- Each *extra* pod beyond the minimum is a job of its own. It takes idle GPUs, and gives way to any
  other job. If the core loses a pod, a running extra of the same role is promoted to replace it.

For example, take a gang with a minimum of 4 pods that has 6. The oldest 4 start as the core, and
then the other 2 as extras. If 3 of the core's pods are deleted, both extras are promoted, and the
first replacement that the controller makes is the remainder.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from giveway._drivers.kubernetes.sync.deadline_notes import note_of
from giveway._drivers.kubernetes.sync.desired_jobs import (
    AbsentPod,
    GroupJobs,
    JobBuilder,
    PodJob,
    keep_waiting,
    keep_waiting_as_reclaimed,
    return_delay,
)
from giveway._drivers.kubernetes.sync.gang_attributes import (
    conflict_among,
    deadline_problem,
    gang_attributes,
    remainder_attributes,
)
from giveway._drivers.kubernetes.sync.pod_info import PodInfo, owner_key_of
from giveway._drivers.kubernetes.sync.restart_history import would_idle_again
from giveway._kube.stored.binding_record import BindingRecord
from giveway._kube.stored.restart_record import RestartRecord
from giveway._kube.translate.not_schedulable import PendingReason
from giveway._model.progress import JobProgress
from giveway._model.resources import Task, Topology

_REMAINDER_SUFFIX = ":rest"
_NO_RESTART = RestartRecord(owner_key="", stopped_at=0, submitted_at=0, progress=JobProgress())
_BEYOND_THE_MINIMUM = "the gang has its minimum size without it, so it starts after the others."


class GangBuilder:
    """This makes the jobs of one gang, once. What lasts is kept in the group and in the records."""

    def __init__(self, builder: JobBuilder) -> None:
        self._builder = builder
        self._group = builder.group
        self._now = builder.now
        self._result = GroupJobs()
        self._pending = [info for info in self._group.pods if info.is_pending]
        self._bound = [info for info in self._group.pods if info.node and info.is_live]
        self._core = [info for info in self._bound if info.bound_record.in_core]
        """The bound pods of the core. There are none unless the gang is running."""

    def build(self) -> GroupJobs:
        # 1. If any pod of the core is stopping, the whole gang is. Otherwise make the core whole.
        stopping = next((info for info in self._core if info.bound_record.stopping), None)
        if stopping:
            self._stop_with(stopping.bound_record)
            is_whole = False
        else:
            is_whole = self._complete_core()

        # 2. The core's bound pods are one running job.
        if self._core:
            reserved = [slot.binding for slot in self._group.reserved_slots]
            if core := self._builder.running_job(self._group.id, self._core, reserved):
                self._result.jobs.append(core.as_task())
        else:
            self._group.lost_tasks.clear()

        # 3. Every other pod is an extra. Those that wait are queued only once the core is whole.
        extras = [info for info in self._bound if not info.bound_record.in_core]
        if is_whole:
            extras += self._pending
        self._add_extras(extras)
        return self._result

    def _stop_with(self, stopped: BindingRecord) -> None:
        for info in self._core:
            info.record = replace(
                info.bound_record, stopping=stopped.stopping, exit_within=stopped.exit_within
            )
        self._result.broken_job_ids += [
            info.pod.id for info in self._bound if not info.bound_record.in_core
        ]
        keep_waiting(self._pending, "the gang's earlier pods are still stopping.")
        self._group.reserved_slots.clear()

    def _complete_core(self) -> bool:
        """Fill the core from extras, or queue a job that will. Say whether it is whole already."""
        group = self._group
        core_size = self._core_size()
        self._promote_extras(core_size)
        missing = self._missing_from(core_size)
        if not self._core or missing != Counter(slot.role for slot in group.reserved_slots):
            group.reserved_slots.clear()
        deadline = self._update_deadline(missing)
        if deadline is not None:
            self._result.recheck_at.append(deadline)
        if self._is_short_of_due_pods(missing) and deadline is not None and self._now >= deadline:
            self._result.broken_job_ids.append(group.id)
        elif missing and self._core:
            self._queue_remainder(missing, core_size)
        elif missing:
            self._queue_core(missing, core_size)
        return not missing

    # The size of the core.

    def _core_size(self) -> dict[str, int]:
        """Return how many pods of each role make the core whole. While it runs, this only falls."""
        live = [*self._pending, *self._bound]
        gangs = (info.gang for info in live if info.gang)
        gang = next((gang for gang in gangs if gang.id == self._group.id), None)
        stated = {name: role.count for name, role in gang.roles.items()} if gang else {}
        succeeded = Counter(
            info.role for info in self._group.pods if _succeeded_in_this_run(info, live)
        )
        if not self._core:
            needed = Counter(stated)
            needed -= Counter(info.gang.role for info in self._group.bound_singly if info.gang)
            return dict(needed if gang and gang.excludes_succeeded else needed - succeeded)
        records = [info.bound_record for info in self._core]
        recorded = {}
        for role in records[0].core_size:
            if succeeded[role]:
                recorded[role] = 0  # The role's other pods are left to finish.
            else:
                recorded[role] = min(record.core_size.get(role, 0) for record in records)
        for info in self._core:
            info.record = replace(info.bound_record, core_size=recorded)
        if gang is None:
            return recorded
        return {role: min(count, stated.get(role, 0)) for role, count in recorded.items()}

    def _missing_from(self, core_size: dict[str, int]) -> Counter[str]:
        return Counter(core_size) - Counter(info.role for info in self._core)

    def _promote_extras(self, core_size: dict[str, int]) -> None:
        missing = self._missing_from(core_size)
        if not missing:
            return
        for info in self._bound:
            record = info.bound_record
            if missing[info.role] > 0 and not record.in_core and not record.stopping:
                missing[info.role] -= 1
                owner_key = owner_key_of(info.gang) if info.gang else None
                info.record = replace(
                    record, in_core=True, core_size=core_size, owner_key=owner_key
                )
        self._core = [info for info in self._bound if info.bound_record.in_core]

    # The gang timeout.

    def _is_short_of_due_pods(self, missing: Counter[str]) -> bool:
        """Say whether a running core lacks pods, other than of a deferred role yet to begin."""
        if not self._core or not missing:
            return False
        begun = {info.role for info in (*self._core, *self._pending)} | set(self._group.lost_tasks)
        deferred = {role for info in self._core for role in info.deferred_tasks or ()}
        return not missing.keys() <= deferred - begun

    def _update_deadline(self, missing: Counter[str]) -> float | None:
        """Start, extend or end the gang timeout, and return when it runs out."""
        group = self._group
        if self._is_short_of_due_pods(missing):
            if group.broken_since is None:
                group.broken_since = self._now
            if missing.total() > len(self._pending):
                record = self._core[0].bound_record
                delay = return_delay(record.attributes, missing.total(), record.progress.attempts)
                group.extra_time = max(group.extra_time, delay)
        elif not any(info.assumed_node for info in self._core):
            # A bind that is under way may fail again, so it does not stop the clock.
            group.broken_since = None
            group.extra_time = 0.0
        if group.broken_since is None:
            return None
        return group.broken_since + self._builder.policy.kubernetes.gang_timeout + group.extra_time

    # The jobs that wait.

    def _queue_core(self, missing: Counter[str], core_size: dict[str, int]) -> None:
        """Queue a gang that is not running, if all of its core exists or is deferred."""
        chosen, unfilled = self._choose_pods(missing)
        deferred = self._deferred_tasks()
        if not chosen or not unfilled.keys() <= deferred.keys():
            keep_waiting(self._pending, self._why_incomplete(missing.total()))
            return
        if conflict := conflict_among(chosen) or deadline_problem(chosen, self._builder.policy):
            keep_waiting(self._pending, conflict, PendingReason.INVALID)
            return
        restart = self._restart_record(chosen)
        if would_idle_again(restart, self._pending):
            keep_waiting_as_reclaimed(self._pending)
            return
        absent = [AbsentPod(role, deferred[role]) for role in unfilled.elements()]
        core = self._builder.waiting_job(
            self._group.id, chosen, gang_attributes(chosen), restart, absent, core_size
        )
        if gated := self._builder.behind_gate(core, restart):
            self._result.jobs.append(gated)

    def _queue_remainder(self, missing: Counter[str], core_size: dict[str, int]) -> None:
        """Queue what a running core lacks, including the pods that have yet to be made."""
        group = self._group
        chosen, unfilled = self._choose_pods(missing)
        if conflict := conflict_among(chosen):
            keep_waiting(self._pending, conflict, PendingReason.INVALID)
            return
        if group.reserved_slots and not chosen:
            return  # Their places are reserved already.
        group.reserved_slots.clear()
        # Each of these knows better than the last how large a role's next pod will be.
        tasks = {info.role: info.task for info in self._core}
        tasks |= self._deferred_tasks()
        tasks |= group.lost_tasks
        tasks |= {info.role: info.task for info in self._pending if not info.not_schedulable}
        absent = [AbsentPod(role, tasks[role]) for role in unfilled.elements() if role in tasks]
        if chosen or absent:
            self._result.jobs.append(self._remainder_job(chosen, absent, core_size))

    def _remainder_job(
        self, pods: list[PodInfo], absent: list[AbsentPod], core_size: dict[str, int]
    ) -> PodJob:
        records = [info.bound_record for info in self._core]
        first = min(records, key=lambda record: record.started_at)
        deadline = first.attributes.deadline
        note = None if deadline is None else note_of(self._core, deadline)
        attributes = remainder_attributes(
            pods, first.attributes, note.promoted_from if note else None
        )
        # It is as old as the core, and its start is part of the core's present attempt.
        restart = self._restart_record(pods) or _NO_RESTART
        progress = replace(
            restart.progress,
            attempts=first.progress.attempts - 1,
            preemptions=first.progress.preemptions,
            time_run=first.progress.time_run,
            time_saved=first.progress.time_saved,
        )
        restart = replace(
            restart, submitted_at=first.submitted_at, progress=progress, deadline_note=note
        )
        remainder = self._builder.waiting_job(
            self._group.id + _REMAINDER_SUFFIX, pods, attributes, restart, absent, core_size
        )
        job = replace(
            remainder.job,
            completes_gang=True,
            # The deadline is the core's, which alone knows how much is left to do.
            deadline=None,
            escalate_to=None,
            # Nobody is evicted for a pod that may never come.
            may_preempt=attributes.may_preempt and not absent,
        )
        topology = _beside(job.request.topology, _first_gpu_node(self._core))
        return remainder.with_job(replace(job, request=replace(job.request, topology=topology)))

    def _choose_pods(self, missing: Counter[str]) -> tuple[list[PodInfo], Counter[str]]:
        """Return the oldest pending pods for the missing roles, and the roles still unfilled."""
        chosen = []
        unfilled = missing.copy()
        for info in sorted(self._pending, key=lambda info: info.created_at):
            if unfilled[info.role] and not info.why_not_schedulable(self._now):
                chosen.append(info)
                unfilled[info.role] -= 1
        keep_waiting(set(self._pending).difference(chosen), _BEYOND_THE_MINIMUM)
        return chosen, +unfilled

    def _deferred_tasks(self) -> dict[str, Task]:
        pods = (*self._pending, *self._core)
        return next((info.deferred_tasks for info in pods if info.deferred_tasks), {})

    def _restart_record(self, pods: list[PodInfo]) -> RestartRecord | None:
        gang = pods[0].gang if pods else None
        return self._builder.restarts.for_gang(owner_key_of(gang)) if gang else None

    def _why_incomplete(self, size: int) -> str:
        why = f"the gang starts once all {size} of its pods exist, are valid, and have no gates."
        for info in self._pending:
            if problem := info.why_not_schedulable(self._now):
                return f"{why} Pod {info.pod.metadata.name} cannot be scheduled: {problem}"
        owner = self._pending[0].pod.metadata.controller if self._pending else None
        if owner and owner.kind == "StatefulSet":
            why += " A StatefulSet makes them together only with podManagementPolicy: Parallel."
        return why

    # The extras.

    def _add_extras(self, extras: list[PodInfo]) -> None:
        """Add a job for each extra, which takes the core's models and topology by default."""
        if not extras:
            return
        core = self._core
        core_node = _first_gpu_node([*core, *extras])
        core_topology = core[0].bound_record.attributes.topology if core else None
        core_models = {role: self._core_models(role) for role in {info.role for info in extras}}
        counts = Counter(info.role for info in core)
        for info in sorted(extras, key=lambda info: (not info.node, info.created_at)):
            is_elastic = _is_above_minimum(info, counts[info.role])
            counts[info.role] += 1
            extra = self._builder.single_pod_job(info)
            if extra is None:
                continue
            request = extra.job.request
            topology = _beside(request.topology or core_topology, core_node)
            request = replace(request, topology=topology)
            if is_elastic and not info.node and not request.models:
                request = replace(request, models=core_models[info.role])
            replica_of = self._group.id if is_elastic else None
            job = replace(extra.job, request=request, replica_of=replica_of)
            self._result.jobs.append(extra.with_job(job))

    def _core_models(self, role: str) -> tuple[str, ...]:
        """Return the GPU models that the core's pods of this role run on."""
        models: set[str] = set()
        for info in self._core:
            node = self._builder.nodes.get(info.node or "")
            if info.role == role and info.uses_gpus and node and node.devices:
                claimed = {device.gpu for device in info.devices_used if device.gpu}
                devices = [gpu for gpu in node.devices if gpu.id in claimed] or node.devices[:1]
                models.update(device.model for device in devices)
        return tuple(sorted(models - {""}))


def _is_above_minimum(info: PodInfo, others: int) -> bool:
    """Say whether a pod's role has its minimum without it. It may not, if some have succeeded."""
    if info.gang is None:
        return False
    role = info.gang.roles.get(info.role)
    return role is None or others >= role.count


def _succeeded_in_this_run(info: PodInfo, live: list[PodInfo]) -> bool:
    """Say whether a pod succeeded with these live ones, and not in an earlier gang of that name."""
    record = info.record
    if info.pod.status.phase != "Succeeded" or record is None or record.stopping:
        return False
    controller = info.pod.metadata.controller
    return any(
        (other.record and other.record.submitted_at == record.submitted_at)
        or (other.gang and other.gang.owner_uid and owner_key_of(other.gang) == record.owner_key)
        or (controller and other.pod.metadata.controller == controller)
        for other in live
    )


def _first_gpu_node(pods: Sequence[PodInfo]) -> str | None:
    return next((info.node for info in pods if info.uses_gpus), None)


def _beside(topology: Topology | None, node: str | None) -> Topology | None:
    """Tie a topology to the domain that the gang already runs in."""
    return replace(topology, beside=node) if topology else None
