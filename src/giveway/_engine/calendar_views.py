"""This module describes the bookings, and a job's deadline, to drivers."""

from giveway._engine.base.calendar import Booking
from giveway._engine.base.job_info import ALLOCATED, GATED, JobInfo, Phase, job_ids
from giveway._engine.lifecycle.booked_devices import Hindrance, hindrance_of
from giveway._engine.rules import deadlines
from giveway._engine.state import State
from giveway._model.calendar import BookingView, DeadlineView
from giveway._model.resources import ALL_MODELS, Amounts, add_amounts


def view_deadline(state: State, job: JobInfo) -> DeadlineView | None:
    if job.spec.deadline is None:
        return None
    return DeadlineView(
        at=deadlines.deadline_of(state, job),
        state=deadlines.state_of(state, job),
        latest_start=deadlines.latest_start(state, job),
        promote_at=deadlines.promotion_due_at(state, job),
        promotion_refused=None if job.phase is GATED else state.deadlines.refused.get(job),
    )


def view_bookings(state: State) -> list[BookingView]:
    unused = _unused_gpus(state)
    views = []
    for booking in state.calendar.bookings:
        nodes = (state.cluster.nodes[name] for name in booking.devices)
        on_its_nodes = {job: None for node in nodes for job in node.allocated_jobs}
        by_hindrance: dict[Hindrance, list[JobInfo]] = {each: [] for each in Hindrance}
        for job in on_its_nodes:
            if job.phase is not Phase.STOPPING and booking.touches(job.placement):
                by_hindrance[hindrance_of(state, job, booking)].append(job)
        view = BookingView(
            period=booking.period,
            devices={name: tuple(sorted(numbers)) for name, numbers in booking.devices.items()},
            gpus=_gpus_of(state, booking),
            missing=booking.missing,
            unused=unused.get(booking, {}),
            in_the_way=job_ids(by_hindrance[Hindrance.STAYS]),
            losing_work=job_ids(by_hindrance[Hindrance.LOSES_WORK]),
        )
        views.append(view)
    return views


def _gpus_of(state: State, booking: Booking) -> Amounts:
    gpus: Amounts = {}
    for name, numbers in booking.devices.items():
        for device in map(state.cluster.nodes[name].spec.devices.__getitem__, sorted(numbers)):
            add_amounts(gpus, {device.model: device.slice.size})
    return gpus


def _unused_gpus(state: State) -> dict[Booking, Amounts]:
    """Return what each team leaves unused of the bookings that have begun, by model.

    A device that it could not have used is not counted. Against a count of GPUs, it does not matter
    on which ones its jobs run.
    """
    begun = [each for each in state.calendar.bookings if each.period.has_begun(state.now)]
    closed = [booking for booking in begun if not booking.period.team]
    unused: dict[Booking, Amounts] = {booking: {} for booking in begun if booking.period.team}
    for booking, gpus in unused.items():
        for name, numbers in booking.devices.items():
            node = state.cluster.nodes[name]
            for number in sorted(
                numbers.difference(*(each.devices.get(name, ()) for each in closed))
            ):
                if kind := node.open_types[number]:
                    add_amounts(gpus, {kind.model: kind.slice.size})

    for job in (*state.planned, *state.stopping) if unused else ():
        own = [each for each in unused if each.is_for(job.team)] if job.phase in ALLOCATED else []
        for binding in job.placement if own else ():
            for number in binding.devices:
                model = state.cluster.nodes[binding.node].spec.devices[number].model
                there = [each for each in own if number in each.devices.get(binding.node, ())]
                by_count = [each for each in own if each.entry.gpus and not each.entry.nodes]
                _count_use(unused, there + by_count, model, binding.task.share)
    return {booking: {m: n for m, n in gpus.items() if n} for booking, gpus in unused.items()}


def _count_use(
    unused: dict[Booking, Amounts], bookings: list[Booking], model: str, share: int
) -> None:
    for booking in bookings:
        gpus = unused[booking]
        for each in (model, *gpus) if ALL_MODELS in booking.entry.gpus else (model,):
            if used := min(share, gpus.get(each, 0)):
                gpus[each] -= used
                share -= used
