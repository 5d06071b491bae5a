"""This module finds the reason to give for a job that has neither free GPUs nor victims."""

from itertools import islice

from msgspec.structs import replace

from giveway._engine.admission.attempts import attempts_on, fit_on_free_gpus, limit_in_the_way
from giveway._engine.admission.booked_gpus import why_closed, within_calendar
from giveway._engine.base.job_info import job_ids
from giveway._engine.placement.diagnosis import count_objections
from giveway._engine.placement.flavors import Flavor
from giveway._engine.placement.scenario import Scenario
from giveway._engine.queue import JobClass
from giveway._engine.rules import calendar
from giveway._engine.rules.order import Attempt, may_stop
from giveway._engine.rules.reservations import held_back_for, reservations_against
from giveway._engine.state import State
from giveway._model import reasons
from giveway._model.reasons import Reason
from giveway._model.resources import UNPARTITIONED, Request, SharingMode
from giveway._policy.schema import Victims

_SPARED_JOBS_NAMED = 16
_WITH_A_SHORTAGE = (reasons.PreemptionOff, reasons.VictimsCannotSave)
_TOO_FEW = (reasons.InsufficientGpus, reasons.NoSliceFree)
_OF_COUNTS = reasons.Shortage | reasons.AtLimit | reasons.AtUserLimit | reasons.NotLent


def explain_wait(state: State, attempt: Attempt) -> Reason:
    """Return the first obstacle that applies, going from the broadest to the most particular."""
    limits = state.limits_on(attempt.job, attempt.flavor)
    if reason := limits.obstacle() or _why_a_free_place_is_denied(state, attempt):
        return reason
    shortage = _why_too_few_gpus(state, attempt) or _why_free_gpus_do_not_suit(state, attempt)
    if not state.policy.preemption.enabled:
        return reasons.PreemptionOff(shortage)
    if state.policy.preemption.victims is not Victims.ANY and (spared := _spared(state, attempt)):
        return reasons.VictimsCannotSave(shortage, spared)
    return shortage


def reason_as_of_now(state: State, job_class: JobClass) -> Reason:
    """Bring the counts in a sleeping class's reason up to date, without trying the class again.

    GPUs come and go all through a back-off, and what stopped it at first may since have given way
    to another obstacle. This is only for show, and no decision may rest on it.
    """
    refusal = job_class.refusal
    told = refusal.reason
    cause = told.shortage if isinstance(told, _WITH_A_SHORTAGE) else told
    if refusal.inadmissible or not isinstance(cause, _OF_COUNTS) or job_class in state.queue.active:
        return told
    head = job_class.head
    flavors = state.flavors.of(head)
    attempts = flavors if isinstance(flavors, Reason) else attempts_on(state, head, flavors)
    if not isinstance(attempts, Reason) and state.calendar.bookings:
        attempts = within_calendar(state, attempts)
    if isinstance(attempts, Reason):
        return told
    attempt = attempts[0]
    if obstacle := state.limits_on(head, attempt.flavor).obstacle():
        return obstacle

    # No limit is in its way now. What to say depends on whether one was, and on the free GPUs.
    too_few = _why_too_few_gpus(state, attempt)
    was_at_a_limit = not isinstance(cause, reasons.Shortage)
    if too_few and was_at_a_limit:
        return explain_wait(state, attempt)
    if too_few:
        # It is still short of GPUs, so only the count is new.
        return replace(told, shortage=too_few) if isinstance(told, _WITH_A_SHORTAGE) else too_few
    if was_at_a_limit or isinstance(cause, _TOO_FEW):
        # Enough GPUs are free, so what it was told is no longer true.
        return _explained_again(state, job_class, attempt)
    # It was told that the free GPUs do not suit it, and that is taken to hold still.
    return told


def _explained_again(state: State, job_class: JobClass, attempt: Attempt) -> Reason:
    """To say why enough free GPUs do not do takes a search, so it is made once for each refusal."""
    refusal = job_class.refusal
    if not job_class.explained_again or job_class.explained_again[0] is not refusal:
        job_class.explained_again = refusal, explain_wait(state, attempt)
    return job_class.explained_again[1]


def is_newly_kept_from_free_gpus(state: State, told: Reason, attempt: Attempt) -> bool:
    """Say whether a deadline or a booking now denies a sleeping job GPUs, and `told` omits that."""
    if attempt.job.team in state.queue.urgent_teams and held_back_for(state, attempt):
        return not isinstance(told, reasons.BehindDeadline | reasons.HeldBack)
    is_told_of_none = state.calendar.bookings and isinstance(told, reasons.Shortage)
    return bool(is_told_of_none and fit_on_free_gpus(state, attempt))


def _spared(state: State, attempt: Attempt) -> tuple[str, ...]:
    """Name some jobs that the order would let the attempt preempt, but the policy does not."""
    spared = (
        job
        for job in state.planned
        if not may_stop(attempt.job, job, state.policy)
        and job.rank >= attempt.rank
        and attempt.job.spec.may_preempt
        and not job.never_a_victim
        and (job.spec.preemptible or (job.rank.is_borrowing and not attempt.rank.is_borrowing))
        and (job.rank > attempt.rank or attempt.starving or job.team is not attempt.job.team)
        and (not attempt.flavor.models or attempt.flavor.models & job.models)
    )
    return job_ids(islice(spared, _SPARED_JOBS_NAMED))


def _why_a_free_place_is_denied(state: State, attempt: Attempt) -> Reason | None:
    fit = fit_on_free_gpus(state, attempt)
    if fit is None:
        return None
    if closed := calendar.bookings_closed_to(state, attempt.job, attempt.protected):
        wanted = fit.placement
        devices = calendar.filter_for(state, attempt.job, attempt.protected, closed)
        fit = fit_on_free_gpus(state, attempt, devices=devices)
        if fit is None:
            booking = next((each for each in closed if each.touches(wanted)), closed[0])
            return why_closed(state, attempt, booking)
    nodes = {binding.node for binding in fit.placement}
    for reservation in reservations_against(state, attempt):
        if any(binding.node in nodes for binding in reservation.placement):
            return reasons.ReservedForAnother(reservation.job.id)
    return limit_in_the_way(state, attempt.job, fit.placement)


def _free_gpus_for(state: State, flavor: Flavor) -> int:
    slices = {task.slice for task in flavor.request.tasks if task.devices}
    return state.cluster.free.gpus_of(flavor.models, slices)


def _why_too_few_gpus(state: State, attempt: Attempt) -> reasons.Shortage | None:
    request = attempt.flavor.request
    free = _free_gpus_for(state, attempt.flavor)
    if free >= request.gpus or any(task.gpus_in_all for task in request.tasks):
        return None
    sliced = next((task for task in request.tasks if task.slice != UNPARTITIONED), None)
    if sliced and (wanted := sliced.device_request):
        modes = tuple(mode for mode in wanted.modes if mode is not SharingMode.WHOLE)
        return reasons.NoSliceFree(str(replace(wanted, modes=modes)))
    return reasons.InsufficientGpus(request.gpus, free, attempt.rank.quota_class)


def _why_free_gpus_do_not_suit(state: State, attempt: Attempt) -> reasons.Shortage:
    request = attempt.flavor.request
    label = request.topology.required if request.topology else None
    if label and _would_fit_as(state, attempt, replace(request, topology=None)):
        return reasons.NoDomainFree(label)
    if request.tasks[0].constraints or request.tasks[0].claims:
        scenario = Scenario(state.cluster, request, attempt.flavor.models)
        return reasons.NoNodeTakesIt(count_objections(scenario))
    if _would_fit_as(state, attempt, request.devices_only()):
        return reasons.ShortOfCpuOrMemory()
    return reasons.Fragmented()


def _would_fit_as(state: State, attempt: Attempt, easier: Request) -> bool:
    """Say whether the job would fit on free GPUs if it asked for less."""
    if easier == attempt.flavor.request:
        return False
    flavor = replace(attempt.flavor, request=easier)
    return fit_on_free_gpus(state, replace(attempt, flavor=flavor)) is not None
