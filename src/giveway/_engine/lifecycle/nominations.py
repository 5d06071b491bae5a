"""This module carries out a plan: it nominates the job, and starts it once its place is free.

Every job is nominated before it starts. One that needs no victim starts in the same cycle.
"""

from collections.abc import Container

from giveway._engine.admission.attempts import fit_on_free_gpus
from giveway._engine.admission.queue_order import lead_of_user
from giveway._engine.admission.replicas import larger_binding, note_shrink
from giveway._engine.base.job_info import JobInfo, Phase
from giveway._engine.base.reservation import NOMINATION, RESTART, Reservation
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.lifecycle import elastic, stopping
from giveway._engine.lifecycle.restarts import reserve_for_restart
from giveway._engine.placement.affinity import InterPodAffinity, placing_order
from giveway._engine.placement.flavors import Flavor
from giveway._engine.preemption.search import Plan
from giveway._engine.rules.calendar import devices_open_to, may_start_there, own_bookings
from giveway._engine.rules.cost import VictimCost
from giveway._engine.rules.equals import count_turn, has_head_start, team_passed_by
from giveway._engine.rules.grace import full_grace_for, grace_cap_of, grace_for
from giveway._engine.rules.order import Attempt
from giveway._engine.rules.reservations import reservations_against
from giveway._engine.state import State
from giveway._model.decisions import Start
from giveway._model.reasons import Preempted, PreemptionReason, Resized
from giveway._model.resources import Binding, Placement

# Nominating.


def nominate(state: State, plan: Plan) -> None:
    attempt = plan.attempt
    job = attempt.job
    if job.is_internal:
        owner = state.jobs[job.id]  # This replica starts by a restart of its owner.
        _resize(state, owner, Resized(), full_grace_for(owner, state.policy.preemption))
        return

    # 1. Give the victims notice, and the job its place in the plan.
    if attempt.rank.is_borrowing and has_head_start(state, job):
        _begin_head_start(state, plan)
    count_turn(state, job, plan.victims)
    shrinking = _give_notice(state, job, plan.victims) if plan.victims else ()
    state.assign(job, plan.placement, protected=attempt.protected, starving=attempt.starving)
    state.reserve(Reservation(NOMINATION, job, plan.placement))

    # 2. It may have taken what a shrinking job needs to start again.
    for owner in shrinking:
        restart = state.reservations[RESTART].get(owner.id)
        if restart and not _still_holds(state, restart):
            state.release(restart)

    # 3. A job that was stopping already gets no more grace than this one allows.
    for leaving in awaited_by(state, job):
        stopping.shorten_grace(state, state.jobs[leaving.id], grace_cap_of(job, state.policy))


def _begin_head_start(state: State, plan: Plan) -> None:
    """Count a head start against the job's team, if any team or user is the worse for it."""
    job = plan.attempt.job
    teams = team_passed_by(state, job)
    if lead_of_user(state, job):
        teams.add(job.team.name)
    for victim, cost in plan.victims.items():
        if cost.reason is PreemptionReason.HEAD_START:
            teams.add(victim.team.name)
    if teams:
        state.head_starts.begin(job, job.head_start_left(state.policy.preemption), teams, state.now)
        if plan.victims:
            state.head_starts.with_victims.add(job)


def _give_notice(state: State, job: JobInfo, victims: dict[JobInfo, VictimCost]) -> list[JobInfo]:
    """Return the elastic jobs that lose replicas, and so restart without them."""
    rules = state.policy.preemption
    grace_cap = grace_cap_of(job, state.policy)
    shrinking: dict[JobInfo, None] = {}
    for victim, cost in victims.items():
        if victim.spec.replica_of and victim.phase is not Phase.NOMINATED:
            note_shrink(state, victim.spec.replica_of)
        if victim.is_replica and victim.is_internal:
            shrinking[state.jobs[victim.id]] = None
        else:
            _preempt(state, job, victim, cost, grace_cap)
    for victim in victims:
        # An elastic job's extra cards stop with it, and have no notice of their own to pass on.
        if victim.stop_reason:
            stopping.give_notice_to_sharers(state, victim, grace_cap)
    for owner in shrinking:
        if owner.phase is Phase.RUNNING:
            _resize(state, owner, Resized(job.id), grace_for(owner, grace_cap, rules))
    if any(victim.phase is Phase.STOPPING for victim in victims):
        job.evicted_others = True
        state.pinned.add(job)
    return list(shrinking)


def _resize(state: State, job: JobInfo, reason: Resized, grace: float) -> None:
    stopping.give_notice(state, job, reason, grace)
    reserve_for_restart(state, job, job.placement)


def _preempt(
    state: State, preemptor: JobInfo, victim: JobInfo, cost: VictimCost, grace_cap: float
) -> None:
    if victim.phase is Phase.NOMINATED:
        state.release(state.reservation_of(victim))
        return
    assert cost.reason is not None
    reason = Preempted(preemptor.id, cost.reason, cost.despite_budget)
    grace = grace_for(victim, grace_cap, state.policy.preemption)
    stopping.give_notice(state, victim, reason, grace)
    if cost.destination:
        reserve_for_restart(state, victim, (cost.destination,))


# Waiting for the place.


def awaited_by(state: State, job: JobInfo) -> list[JobInfo]:
    """Return the stopping jobs that keep a nominated one from starting."""
    if not state.stopping:
        return []
    awaited: dict[JobInfo, None] = {}
    for binding in job.placement:
        node = state.cluster.nodes[binding.node]
        if not node.free_as_allocated.can_hold(binding):
            awaited.update(dict.fromkeys(_in_the_way_on(node, binding)))
    if awaited or can_start(state, job):
        return list(awaited)

    # It has room, so it waits for a limit or for anti-affinity. These are the likeliest causes.
    limits = set(job.limits)
    nodes = job.nodes
    under_same_limit = [other for other in state.stopping if limits & set(other.limits)]
    on_same_node = [other for other in state.stopping if nodes & other.nodes]
    return under_same_limit or on_same_node or list(state.stopping)


def _in_the_way_on(node: NodeInfo, binding: Binding) -> list[JobInfo]:
    """Return the stopping jobs on a binding's devices, or all on the node if it needs more."""
    leaving = [job for job in node.allocated_jobs if job.phase is Phase.STOPPING]
    wanted = set(binding.devices)
    on_its_devices = []
    free = node.free_as_allocated
    for job in leaving:
        held = node.allocated_jobs[job]
        if any(wanted.intersection(other.devices) for other in held):
            on_its_devices.append(job)
            for other in held:
                free = free.add(other)
    return on_its_devices if free.can_hold(binding) else leaving


def move_to_free_gpus(state: State, job: JobInfo) -> None:
    """Spare a nominated job the wait for its victims, if the same GPUs have come free elsewhere."""
    cluster = state.cluster
    if not cluster.free.might_fit(job.request, job.gpus) or can_start(state, job):
        return
    if any(booking.touches(job.placement) for booking in own_bookings(state, job)):
        return  # Its rank might not keep it anywhere else.
    if job.request.has_pod_affinity:
        return  # Its own nomination would count as the pods that it wants to join.
    flavor = Flavor(job.request, job.models, job.usage, job.gpus)
    attempt = Attempt(job, flavor, job.rank, protected=job.protected)
    # It must not go where it could be preempted at once, and then preempt again.
    devices = devices_open_to(state, job, job.protected, preempts=True)
    fit = fit_on_free_gpus(state, attempt, reservations_against(state, attempt), devices)
    if fit is None or cluster.usage_of(fit.placement) != job.usage:
        return
    if state.limits_for(job, job.usage, as_allocated=True).obstacle():
        return
    state.leave_plan(job)
    job.placement = fit.placement
    state.enter_plan(job)
    state.reserve(Reservation(NOMINATION, job, fit.placement))


def release_broken_reservations(state: State, nodes_taken_by_others: Container[str] = ()) -> None:
    """Give up each place that has been lost to a change from outside, the worst ranked first."""
    for reservation in sorted(
        state.all_reservations(), key=lambda each: each.job.rank, reverse=True
    ):
        if _still_holds(state, reservation):
            continue
        job = reservation.job
        was_taken = any(binding.node in nodes_taken_by_others for binding in reservation.placement)
        if job.evicted_others and was_taken:
            job.progress = job.progress.after_failed_nomination(state.now)
        job.evicted_others = False
        state.release(reservation)


def _still_holds(state: State, reservation: Reservation) -> bool:
    """Say whether the place could be reserved again, as the plan now stands."""
    if not reservation.is_firm:
        return state.cluster.is_open(reservation.placement)
    job = reservation.job
    state.leave_plan(job)
    over_cap = job.protected and state.quotas.cap_in_the_way(job.team, job.gpus)
    holds = not over_cap and may_start_there(state, job) and _fits(state, job, as_allocated=False)
    state.enter_plan(job)
    return holds


# Starting.


def can_start(state: State, job: JobInfo) -> bool:
    return _fits(state, job, as_allocated=True)


def start(state: State, job: JobInfo) -> None:
    job.progress = job.progress.after_start()
    job.started_at = state.now
    job.overtaken_since = None
    job.announced_kind = None
    job.evicted_others = False
    job.idle_span = None
    state.move(job, Phase.RUNNING)
    # The teams that it has passed learn at their next try when they may take the GPUs back.
    for name in sorted(state.head_starts.displaced.get(job, ())):
        for job_class in state.queue.classes_of(state.quotas.team(name), job.tier):
            state.queue.activate(job_class)
    if job.spec.max_devices:
        elastic.divide_into_replicas(state, job, larger_binding(state, job) or job.placement[0])
    stopping.watch_run(state, job)
    placement = job.whole_placement
    state.decisions.append(Start(job.id, state.admitted(job), job.progress.attempts, placement))


def _fits(state: State, job: JobInfo, *, as_allocated: bool) -> bool:
    """Say whether a job's placement is allowed in one of the two accounts, which it is not in."""
    cluster = state.cluster
    if not cluster.has_room_for(job.placement, as_allocated=as_allocated):
        return False
    if not cluster.is_open(job.placement):
        return False
    if as_allocated and not state.stopping:
        return True  # The rest was checked as planned, and nothing more is allocated than that.
    if state.limits_for(job, job.usage, as_allocated=as_allocated).obstacle():
        return False
    if _passes_filters(state, job, job.placement, as_allocated):
        return True
    # A placement that a driver has restored need not be in the order in which it was made.
    position = {task: number for number, task in enumerate(placing_order(job.request))}
    in_order = sorted(job.placement, key=lambda binding: position[binding.task])
    return _passes_filters(state, job, tuple(in_order), as_allocated)


def _passes_filters(state: State, job: JobInfo, placement: Placement, as_allocated: bool) -> bool:
    """As allocated, only anti-affinity counts. The rest is judged by how things will be."""
    cluster = state.cluster
    index = cluster.allocated_tasks if as_allocated else cluster.planned_tasks
    affinity = InterPodAffinity(cluster, job.request, (index,))
    for binding in placement:
        node = cluster.nodes[binding.node]
        task = binding.task
        if affinity.filter_anti_affinity(node, task):
            return False
        if not as_allocated and (
            node.node_filter.filter(task) or affinity.filter_affinity(node, task)
        ):
            return False
        affinity.add_task(node, task)
    return True
