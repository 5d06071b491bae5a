"""This module keeps jobs out of the queue until their gates open, and creates sweeps' tasks.

A gated job holds nothing, counts for no team, and is new to the queue when it joins it. So is each
task of a sweep, which is why a sweep's size gains it no place in line.
"""

from itertools import islice

from msgspec.structs import replace

from giveway._engine.base.gated_jobs import End, SweepInfo
from giveway._engine.base.job_info import ALLOCATED, PENDING, JobInfo, Phase
from giveway._engine.state import State
from giveway._model import reasons
from giveway._model.decisions import Enqueue, Finish, Gated
from giveway._model.gates import Gate, Sweep
from giveway._model.job import Outcome
from giveway._model.progress import JobProgress
from giveway._protocol.task_numbers import TaskNumbers, split_task_id, task_id

_TASKS_IN_THE_QUEUE = 2
"""With two, a sweep's next task is already in line at the moment when one gets a place."""


# Changes that the cycle has yet to act on.


def set_gate(state: State, job: JobInfo, gate: Gate) -> None:
    """Put a job behind a gate. One that runs meets the gate when it is next queued."""
    if job.phase in ALLOCATED:
        job.gate = None if gate.is_open(state.now) else gate
        return
    if job.phase is not Phase.GATED:
        state.move(job, Phase.GATED)
    state.gated.set_gate(job, gate)


def set_sweep(state: State, job: JobInfo, sweep: Sweep) -> None:
    gated = state.gated
    info = gated.sweeps.setdefault(job.id, SweepInfo(job, sweep))
    # Tasks that are cancelled while uncreated never get a Finish, but jobs may wait for them.
    for number in info.sweep.uncreated - sweep.uncreated if gated.dependents else ():
        if (cancelled := task_id(job.id, number)) in gated.dependents:
            gated.ended.append(End(cancelled, succeeded=False))
    info.job = job
    info.sweep = sweep
    gated.changed_sweeps[info] = None


def note_update(state: State, job: JobInfo) -> None:
    """A sweep or a task has another tier, which may leave the sweep short of tasks in line."""
    if info := state.gated.sweeps.get(job.spec.sweep_id or job.id):
        state.gated.changed_sweeps[info] = None


def remove(state: State, job: JobInfo, *, succeeded: bool) -> None:
    """End a job for good, without telling the driver. A sweep creates no more tasks."""
    gated = state.gated
    if job.id in gated.sweeps:
        cancel_uncreated_tasks(state, gated.sweeps[job.id])
        del gated.sweeps[job.id]
    state.move(job, Phase.FINISHED)
    gated.ended.append(End(job.id, succeeded, gated.sweep_of(job) if gated.sweeps else None))


def finish(state: State, job: JobInfo, decision: Finish, *, succeeded: bool) -> None:
    remove(state, job, succeeded=succeeded)
    state.decisions.append(decision)


def cancel_uncreated_tasks(state: State, info: SweepInfo) -> None:
    if info.sweep.uncreated:
        set_sweep(state, info.job, info.sweep._replace(uncreated=TaskNumbers(), has_failures=True))


def cancel_waiting(state: State, job: JobInfo, reason: reasons.Reason) -> None:
    """Cancel a job that does not run. A sweep with tasks that do ends when they have."""
    if info := state.gated.sweeps.get(job.id):
        cancel_uncreated_tasks(state, info)
        for task in [*info.active, *info.gated]:
            if task.phase not in ALLOCATED:
                cancel_waiting(state, task, reason)
    if not (info and info.active):
        finish(state, job, Finish(job.id, reason, Outcome.CANCELLED), succeeded=False)


# The cycle's step.


def advance(state: State) -> None:
    """Open the gates that can be, and end the jobs whose gates never will."""
    gated = state.gated
    while gated.ended or gated.changed_jobs or gated.changed_sweeps:
        # A chain of jobs may be long, so each end is passed on here, and not by recursion.
        while gated.ended:
            _pass_on(state, gated.ended.popleft())
        if gated.changed_jobs:
            jobs = list(gated.changed_jobs)
            gated.changed_jobs.clear()
            # Sweeps come first, since whether a task may go depends on its sweep's gate.
            for job in sorted(jobs, key=lambda job: job.id not in gated.sweeps):
                _look_at_gate(state, job)
        if gated.changed_sweeps:
            sweeps = list(gated.changed_sweeps)
            gated.changed_sweeps.clear()
            for info in sweeps:
                if info.job.phase is Phase.GATED:
                    _look_at_sweep(state, info)


def _pass_on(state: State, end: End) -> None:
    """Tell a job's sweep of its end, and the jobs that wait for it."""
    job_id = end.job_id
    if job_id in state.jobs:
        return  # The same batch has submitted it again.
    if (info := end.sweep) and not end.succeeded:
        info.sweep = info.sweep._replace(has_failures=True)
    for job in state.gated.dependents.pop(job_id, ()):
        if job.phase is not Phase.GATED or job.gate is None:
            continue  # It was a task of a sweep that has just been cancelled.
        if end.succeeded or job_id not in job.gate.after:
            job.gate = job.gate.without(job_id)
            state.gated.changed_jobs[job] = None
        else:
            cancel_waiting(state, job, reasons.DependencyFailed(job_id))


def _look_at_gate(state: State, job: JobInfo) -> None:
    gate = job.gate
    if gate is None:
        return
    own_sweep = state.gated.sweeps.get(job.id)
    if own_sweep:
        state.gated.changed_sweeps[own_sweep] = None

    state.timers.set(job, gate.not_before if gate.is_early(state.now) else None)
    if not gate.is_open(state.now):
        state.decisions.append(Gated(job.id, reason_at_gate(state, job), gate))
    elif own_sweep:
        job.gate = None
        state.decisions.append(Enqueue(job.id, reasons.Eligible()))
    elif info := state.gated.sweep_of(job):
        job.gate = Gate()
        if _has_room(info) and not info.ready and not _is_early(info, job):
            _enqueue(state, job)
        else:
            info.ready[job] = None
            state.decisions.append(Gated(job.id, reason_at_gate(state, job), job.gate))
    else:
        _enqueue(state, job)


def _look_at_sweep(state: State, info: SweepInfo) -> None:
    if not (info.sweep.uncreated or info.active or info.gated):
        succeeded = not info.sweep.has_failures
        ending = Finish(info.job.id, reasons.TasksEnded(succeeded), Outcome.FINISHED)
        finish(state, info.job, ending, succeeded=succeeded)
    elif info.job.gate:
        for task in [task for task in info.active if task.phase in PENDING]:
            set_gate(state, task, Gate())
        info.waiting_since = None
    else:
        fill_queue(state, info)


def fill_queue(state: State, info: SweepInfo) -> None:
    """Queue a sweep's next tasks, if it has room for them."""
    while (info.ready or info.sweep.uncreated) and _has_room(info):
        ready = _next_ready(info)
        _enqueue(state, ready or _create_task(state, info))
    if not info.in_line:
        info.waiting_since = None
    elif info.waiting_since is None:
        info.waiting_since = state.now


def _next_ready(info: SweepInfo) -> JobInfo | None:
    """Return the task that has been ready longest, unless an uncreated one has a lower number."""
    ready = next(iter(info.ready), None)
    return None if ready is None or _is_early(info, ready) else ready


def _is_early(info: SweepInfo, task: JobInfo) -> bool:
    _, number = split_task_id(task.id)
    return bool(info.sweep.uncreated) and info.sweep.uncreated.first < int(number)


def _has_room(info: SweepInfo) -> bool:
    at_once = info.sweep.at_once
    has_a_turn = len(info.active) + info.sweep.between_runs
    if info.job.gate or (at_once is not None and has_a_turn >= at_once):
        return False
    # A task that a user has moved to another tier does not stand for the rest. A promoted one does.
    names = info.job.spec.tier, info.job.spec.escalate_to
    in_line = (
        task for task in info.in_line if task.tier == info.job.tier or task.spec.tier in names
    )
    return len(list(islice(in_line, _TASKS_IN_THE_QUEUE))) < _TASKS_IN_THE_QUEUE


def _create_task(state: State, info: SweepInfo) -> JobInfo:
    uncreated = info.sweep.uncreated
    info.sweep = info.sweep._replace(uncreated=uncreated.without(uncreated.first))
    spec = replace(info.job.spec, id=task_id(info.job.id, uncreated.first), sweep_id=info.job.id)
    return state.register(spec, JobProgress())


def _enqueue(state: State, job: JobInfo) -> None:
    job.gate = None
    state.start_ageing(job)
    state.join_queue(job)
    state.decisions.append(Enqueue(job.id, reasons.Eligible()))


def reason_at_gate(state: State, job: JobInfo) -> reasons.Reason:
    """Say what a GATED job waits for."""
    gate = job.gate
    if gate is None:
        return reasons.Eligible()
    if gate.held_by:
        return reasons.OnHold(gate.held_by)
    if gate.awaited:
        return reasons.AwaitingJobs(gate.after, gate.after_any)
    if gate.not_before is not None and gate.is_back_off:
        return reasons.AwaitingRetry(gate.not_before, job.progress.retries, job.spec.retries)
    if gate.not_before is not None:
        return reasons.NotBefore(gate.not_before)
    info = state.gated.sweep_of(job)
    if info is None:
        return reasons.Eligible()
    if info.job.gate:
        return reason_at_gate(state, info.job)
    return reasons.AwaitingTasks(info.job.id, info.sweep.at_once)
