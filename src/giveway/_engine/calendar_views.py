"""This module describes the bookings, and a job's deadline, to drivers."""

import copy
from collections import Counter

from msgspec.structs import replace

from giveway._engine.base.calendar import Booking
from giveway._engine.base.job_info import GATED, JobInfo, Phase, job_ids
from giveway._engine.lifecycle.booked_devices import Hindrance, hindrance_of
from giveway._engine.rules import deadlines, promotion
from giveway._engine.rules.clearing import bookings_to_leave, has_to_leave, is_evictable
from giveway._engine.state import State
from giveway._model.calendar import BookingView, DeadlineState, DeadlineView, Period
from giveway._model.reasons import Cleared
from giveway._model.resources import Amounts, add_amounts


def view_deadline(state: State, job: JobInfo) -> DeadlineView | None:
    if job.spec.deadline is None:
        return None
    deadline = deadlines.deadline_of(state, job)
    now_is = deadlines.state_of(state, job)
    is_at_risk = now_is is DeadlineState.AT_RISK
    promote_at = promotion.promotion_due_at(state, job)
    refusal = None if job.phase is GATED else state.deadlines.refused.get(job)
    begins_at = _begins_at(state, job)
    if promote_at is not None and begins_at is not None:
        # A job is promoted only once it is in the queue.
        promote_at = max(promote_at, begins_at)
        if begins_at > deadline:
            promote_at, refusal = None, "it is not to begin until after its deadline"
    return DeadlineView(
        at=deadline,
        state=now_is,
        latest_start=deadlines.latest_start(state, job),
        promote_at=promote_at,
        promotion_refused=refusal,
        danger=deadlines.danger_to(state, job) if is_at_risk else "",
        is_only_forecast=is_at_risk and not deadlines.is_too_late(state, job),
        begins_at=begins_at,
    )


def _begins_at(state: State, job: JobInfo) -> float | None:
    gate = job.gate if job.phase is GATED else None
    return gate.not_before if gate and gate.is_early(state.now) and not gate.is_back_off else None


def view_bookings(state: State) -> list[BookingView]:
    unused = _unused_gpus(state)
    return [_view(state, booking, unused.get(booking, {})) for booking in state.calendar.bookings]


def _view(state: State, booking: Booking, unused: Amounts) -> BookingView:
    nodes = (state.cluster.nodes[name] for name in booking.devices)
    # Others' pods without GPUs, such as a node's daemons, are not Giveway's concern.
    there = (job for node in nodes for job in node.allocated_jobs if job.gpus or not job.external)
    on_its_nodes = dict.fromkeys(there)
    others = [
        job
        for job in on_its_nodes
        if booking.touches(job.placement) and not booking.is_for(job.team)
    ]
    by_hindrance: dict[Hindrance, list[JobInfo]] = {each: [] for each in Hindrance}
    for job in others:
        owner = state.jobs[job.id]  # It may be a replica.
        if owner.phase is Phase.STOPPING:
            reason = owner.stop_reason
            is_for_it = isinstance(reason, Cleared) and reason.period.name == booking.period.name
        else:
            is_for_it = has_to_leave(state, owner, booking, owner.protected)
        if is_for_it:
            by_hindrance[hindrance_of(state, owner, booking)].append(owner)
    staying = set(by_hindrance[Hindrance.STAYS])
    held = _gpus_held(state, booking, [job for job in others if job not in staying])
    return BookingView(
        period=booking.period,
        devices={name: tuple(sorted(numbers)) for name, numbers in booking.devices.items()},
        gpus=_gpus_of(state, booking),
        missing=booking.missing,
        unused=unused,
        lent={model: min(gpus, held[model]) for model, gpus in unused.items() if model in held},
        leaving=job_ids(by_hindrance[Hindrance.NONE]),
        in_the_way=job_ids(by_hindrance[Hindrance.STAYS]),
        losing_work=job_ids(by_hindrance[Hindrance.LOSES_WORK]),
        lead_time=booking.entry.lead_time,
    )


def periods_outlasted(
    state: State, job: JobInfo, time_limit: float | None
) -> list[tuple[Period, bool]]:
    changed = copy.copy(job)
    changed.spec = replace(job.spec, time_limit=time_limit)
    already = list(bookings_to_leave(state, job, job.protected))
    return [
        (booking.period, not is_evictable(state, job, booking, job.protected))
        for booking in bookings_to_leave(state, changed, job.protected)
        if booking not in already
    ]


def _gpus_held(state: State, booking: Booking, jobs: list[JobInfo]) -> Amounts:
    held: Amounts = {}
    for binding in (binding for job in jobs for binding in job.placement):
        devices = state.cluster.nodes[binding.node].spec.devices
        for number, share in binding.shares_by_device():
            if number in booking.devices.get(binding.node, ()):
                add_amounts(held, {devices[number].model: share})
    return held


def _gpus_of(state: State, booking: Booking) -> Amounts:
    gpus: Amounts = {}
    for name, numbers in booking.devices.items():
        for device in map(state.cluster.nodes[name].spec.devices.__getitem__, sorted(numbers)):
            add_amounts(gpus, {device.model: device.slice.size})
    return gpus


def _unused_gpus(state: State) -> dict[Booking, Amounts]:
    """Return what each team leaves unused of the bookings that have begun, by model.

    What it could not have used is not counted: a failed device, or one that a job will not leave.
    """
    begun = [each for each in state.calendar.bookings if each.period.has_begun(state.now)]
    counted = [booking for booking in begun if not booking.period.team]
    unused: dict[Booking, Amounts] = {}
    for booking in (booking for booking in begun if booking.period.team):
        gpus: Amounts = {}
        for name, numbers in booking.devices.items():
            node = state.cluster.nodes[name]
            used = Counter[int]()
            for job, bindings in node.allocated_jobs.items():
                is_denied = hindrance_of(state, job, booking) is Hindrance.STAYS
                for binding in bindings if booking.is_for(job.team) or is_denied else ():
                    used.update(dict(binding.shares_by_device()))
            for number in sorted(
                numbers.difference(*(each.devices.get(name, ()) for each in counted))
            ):
                kind = node.open_types[number] if node.is_in_service else None
                if kind and used[number] < kind.slice.size:
                    add_amounts(gpus, {kind.model: kind.slice.size - used[number]})
        unused[booking] = gpus
        counted.append(booking)  # Two periods of a team may name one device, which counts once.
    return unused
