"""This module makes the status that the leader publishes for `giveway status`. Keys are public."""

from collections import Counter
from dataclasses import dataclass, field
from typing import cast

import msgspec

import giveway
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.status.calendar import abridged, calendar_problems, with_failures
from giveway._drivers.kubernetes.status.conditions import PendingStatus
from giveway._drivers.kubernetes.status.failed_gpus import failed_gpu_problems
from giveway._drivers.kubernetes.status.mig_state import mig_state
from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.pod_info import PodInfo, sweep_handle_of
from giveway._engine import Phase
from giveway._kube.objects.kinds import NODES
from giveway._kube.translate.devices import AMD_GPU, NVIDIA_GPU
from giveway._model.checkpoints import NO_CHECKPOINTS
from giveway._model.events import Adopted
from giveway._model.job import Checkpointing
from giveway._model.resources import DeviceState, Slice, show_gpus
from giveway._model.status import checkpoint_status
from giveway._protocol.status import BookingStatus, JobStatus, ModelStatus, SchedulerStatus
from giveway._protocol.units import count_of
from giveway._service.reports import (
    deadline_report,
    idle_report,
    in_gpus,
    mig_change_reports,
    reason_report,
    team_reports,
)

# A ConfigMap holds 1 MiB.
_MAX_JOBS_PER_STATE = 250
_MAX_TEAMS = 1000
_MAX_NODE_PROBLEMS = 10
_MAX_UNUSED_CLAIMS = 5
_MAX_REASON_LENGTH = 400


@dataclass
class _DeviceCounts:
    """These count the devices of one model and slice."""

    total: int = 0
    cordoned: int = 0
    failed: int = 0
    by_node: Counter[str] = field(default_factory=Counter)
    memories: set[int] = field(default_factory=set)
    whole_resource: str = NVIDIA_GPU


def problems_of(
    driver: KubernetesDriver, others: list[str], calendar: list[BookingStatus]
) -> list[str]:
    """Return `others`, and then the problems with watches, the policy, nodes and the calendar."""
    policy_problems = driver.loop.fleet_warnings()
    node_problems = [
        f"node {name} is set aside: its kubelet keeps rejecting pods."
        for name in list(driver.nodes.set_aside)[:_MAX_NODE_PROBLEMS]
    ]
    node_problems += [
        f"node {name} rejected a pod that asked for several replicas, so it gets no more of those."
        for name in list(driver.nodes.one_replica_each)[:_MAX_NODE_PROBLEMS]
    ]
    node_problems += [
        f"on node {name}, {problem}."
        for name, problems in list(driver.nodes.device_problems.items())[:_MAX_NODE_PROBLEMS]
        for problem in problems
    ]
    return [
        *others,
        *driver.watch_problems(),
        *policy_problems,
        *node_problems,
        *failed_gpu_problems(driver),
        *_unused_claims(driver),
        *calendar_problems(driver, calendar),
    ]


def _unused_claims(driver: KubernetesDriver) -> list[str]:
    """No job is listed for these, so nothing else would say where a team's GPUs are."""
    unused = [
        claim
        for claim in driver.claims.by_name.values()
        if claim.is_left_alone and claim.claim and not claim.claim.status.reserved_for
    ]
    problems = [
        f"ResourceClaim {claim.namespace}/{claim.name} holds "
        f"{show_gpus(sum(each.share for each in claim.devices))}, and no pod uses it. "
        "Delete it to free its devices."
        for claim in unused[:_MAX_UNUSED_CLAIMS]
    ]
    if more := unused[_MAX_UNUSED_CLAIMS:]:
        problems.append(f"no pod uses {count_of(len(more), 'more allocated ResourceClaim')}.")
    return problems


def status_of(
    driver: KubernetesDriver,
    pending: dict[PodInfo, PendingStatus],
    problems: list[str],
    jobs_per_state: int = _MAX_JOBS_PER_STATE,
) -> SchedulerStatus:
    engine = driver.engine
    teams = [
        team for team in team_reports(engine) if team["used"] or team["name"] in engine.policy.teams
    ]
    job_counts, jobs = _job_reports(driver, pending, jobs_per_state)
    calendar = driver.loop.calendar()
    return {
        "server": {"version": giveway.__version__, "nodes": len(driver.nodes.by_name)},
        "problems": problems_of(driver, problems, calendar),
        "calendar": abridged([with_failures(driver, booking) for booking in calendar]),
        "models": _model_reports(driver),
        "mig": msgspec.to_builtins(mig_state(driver, calendar)),
        "mig_changes": mig_change_reports(engine),
        "teams": teams[:_MAX_TEAMS],
        "job_counts": job_counts,
        "jobs": jobs,
    }


def _model_reports(driver: KubernetesDriver) -> list[ModelStatus]:
    by_type: dict[tuple[str, Slice], _DeviceCounts] = {}
    for name, node in driver.nodes.by_name.items():
        kube_node = driver.informers.get(NODES, "", name)
        for device, copies in Counter(node.devices).items():
            counts = by_type.setdefault((device.model, device.slice), _DeviceCounts())
            counts.total += copies
            counts.by_node[name] += copies
            counts.memories.add(device.memory)
            if kube_node and kube_node.status.allocatable.get(AMD_GPU):
                counts.whole_resource = AMD_GPU
            if kube_node and kube_node.spec.unschedulable:
                counts.cordoned += copies
            if device.state is not DeviceState.OPEN:
                counts.failed += copies
    return [
        {
            "model": model or None,
            "slice": str(gpu_slice) or None,
            "devices": counts.total,
            "cordoned": counts.cordoned,
            "failed": counts.failed,
            "gpus": in_gpus(counts.total * gpu_slice.size),
            "free": in_gpus(driver.engine.free_gpus(model, gpu_slice)),
            "resource": gpu_slice.resource or counts.whole_resource,
            "node_sizes": [
                {"devices": devices, "nodes": nodes}
                for devices, nodes in sorted(Counter(counts.by_node.values()).items())
            ],
            "memory_mib": min(counts.memories),
        }
        for (model, gpu_slice), counts in sorted(by_type.items())
    ]


def _job_reports(
    driver: KubernetesDriver, pending: dict[PodInfo, PendingStatus], most: int
) -> tuple[dict[str, int], list[JobStatus]]:
    """Return how many jobs are in each state, and reports of the first jobs in each."""
    by_state: dict[str, list[PodJob]] = {"running": [], "stopping": [], "waiting": []}
    for desired in driver.jobs.known.values():
        event = desired.event
        if not isinstance(event, Adopted) or driver.preparation_of(desired.job.id):
            by_state["waiting"].append(desired)
        elif not event.external:
            by_state["stopping" if event.stopping else "running"].append(desired)
    # Idle jobs go first, and then those with deadlines, so that they are not cut from the list.
    for jobs in by_state.values():
        jobs.sort(key=lambda desired: desired.job.deadline is None)
    by_state["running"].sort(key=lambda desired: not driver.engine.is_marked_idle(desired.job.id))
    counts = {state: len(jobs) for state, jobs in by_state.items()}
    reports = [
        _job_report(driver, desired, state)
        for state, jobs in by_state.items()
        for desired in jobs[:most]
    ]

    # Pods that cannot be queued are shown as waiting too. One pod stands for its group.
    unqueued = list({info.group: info for info in pending if not info.job_id}.values())
    room = max(0, most - counts["waiting"])
    reports += [_unqueued_report(info, pending[info]) for info in unqueued[:room]]
    counts["waiting"] += len(unqueued)
    return counts, reports


def _job_report(driver: KubernetesDriver, desired: PodJob, state: str) -> JobStatus:
    job = desired.job
    now = driver.clock.now()
    view = driver.engine.job(job.id)
    reason = reason_report(view.reason, now) if view else None
    if awaited := driver.preparation_of(desired.job.id):
        reason = {"kind": awaited.reason, "text": str(awaited)}
    if reason:
        reason["text"] = reason["text"][:_MAX_REASON_LENGTH]
    deadline = deadline_report(view, driver.loop.date_ahead)
    if deadline:
        note = desired.pods[0].deadline_note if desired.pods else None
        is_promoted = note is not None and note.promoted_to == job.tier
        deadline["promoted_from"] = note.promoted_from if note and is_promoted else None
    waiting_since = None
    started_at = None
    if isinstance(desired.event, Adopted) and not awaited:
        started_at = desired.event.started_at
    else:
        waiting_since = desired.progress.waiting_since or job.submitted_at
    return {
        "id": job.id,
        "pods": len(desired.pods),
        "user": job.user,
        "team": job.team,
        "tier": view.tier if view else job.tier,
        "state": state,
        "standing": view.quota_class if view and view.phase is Phase.RUNNING else None,
        "over_cap": bool(view and view.over_cap),
        "reason": reason,
        "gpus": in_gpus(view.gpus if view else job.request.gpus),
        **cast(JobStatus, checkpoint_status(job.checkpointing, desired.progress.checkpoints)),
        "idle": idle_report(view, now),
        "preemptions": desired.progress.preemptions,
        "submitted_at": job.submitted_at,
        "waiting_since": waiting_since,
        "started_at": started_at,
        "deadline": deadline,
        "held": any(info.steering.held_by for info in desired.pods),
        "sweep": sweep_handle_of(desired.pods),
    }


def _unqueued_report(info: PodInfo, status: PendingStatus) -> JobStatus:
    """Report the pods of this one's group that are in no job, as if they were one."""
    attributes = info.attributes
    group = info.group
    pods = [each for each in group.pods if each.is_pending and not each.job_id] if group else []
    checkpointing = attributes.checkpointing if attributes else Checkpointing()
    return {
        "id": group.id if group and len(pods) > 1 else info.pod.id,
        "pods": len(pods),
        "user": attributes.user if attributes else None,
        "team": attributes.team if attributes else None,
        "tier": attributes.tier if attributes else None,
        "state": "waiting",
        "standing": None,
        "over_cap": False,
        "reason": {"kind": status.reason, "text": status.message[:_MAX_REASON_LENGTH]},
        "gpus": sum(each.task.devices for each in pods),
        **cast(JobStatus, checkpoint_status(checkpointing, NO_CHECKPOINTS)),
        "idle": None,
        "preemptions": 0,
        "submitted_at": info.created_at,
        "waiting_since": info.created_at,
        "started_at": None,
        "deadline": None,
        "held": bool(info.steering.held_by),
        "sweep": sweep_handle_of([info]),
    }
