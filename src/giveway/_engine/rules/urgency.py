"""This module says how a job whose deadline is near goes before its teammates of the same tier.

They fall back, and it stays where it is in the queue. So it gains nothing against another team.
"""

from giveway._engine.base.job_info import JobInfo
from giveway._engine.placement.backtracking import Backtracking
from giveway._engine.placement.scenario import Scenario
from giveway._engine.queue import JobClass
from giveway._engine.rules.calendar import devices_open_to
from giveway._engine.rules.deadlines import latest_start
from giveway._engine.rules.grace import gone_by
from giveway._engine.rules.order import Attempt
from giveway._engine.state import State
from giveway._model.reasons import Reason


def urgent_class_ahead_of(job_class: JobClass) -> JobClass | None:
    """Return the team's class with the earliest latest start, unless this one is as early."""
    able = (each for each in job_class.team_queue.urgent if each.refusal.may_starve)
    first = next(able, None)
    return first if first and first.start_by < job_class.start_by else None


def lag_behind_deadlines(job_class: JobClass) -> float:
    """Return 0, unless a teammate's deadline goes first. The more, the farther back it stands."""
    first = urgent_class_ahead_of(job_class)
    return job_class.start_by - first.start_by if first else 0


def urgent_teammate(state: State, attempt: Attempt) -> JobInfo | None:
    """Return a larger job with a deadline, for which the team's GPUs have to be left to gather."""
    job = attempt.job
    job_class = state.queue.class_of.get(job)
    first = urgent_class_ahead_of(job_class) if job_class else None
    if first is None:
        return None
    urgent = next(iter(first))
    if attempt.starving or job.spec.completes_gang or not 0 < job.gpus < urgent.gpus:
        return None
    if first.models and first.models.isdisjoint(attempt.flavor.models):
        return None
    if gone_by(job, state.now, state.policy.preemption) <= latest_start(state, urgent):
        return None

    deadlines = state.deadlines
    if deadlines.would_fit_at != (moment := (state.now, state.cluster.changes)):
        deadlines.would_fit_at = moment
        deadlines.would_fit.clear()
    if urgent not in deadlines.would_fit:
        deadlines.would_fit[urgent] = _fits_without_its_team(state, urgent)
    return urgent if deadlines.would_fit[urgent] else None


def _fits_without_its_team(state: State, job: JobInfo) -> bool:
    """Leaving GPUs idle is of no use, unless the team's own would make up the rest."""
    flavors = state.flavors.of(job)
    own = [other for other in state.planned if other.team is job.team and not other.external]
    if (
        isinstance(flavors, Reason)
        or sum(each.gpus for each in own) + state.cluster.free.gpus < job.gpus
    ):
        return False
    devices = devices_open_to(state, job, state.wants_protection(job))
    for flavor in flavors:
        scenario = Scenario(state.cluster, flavor.request, flavor.models, devices=devices)
        for other in own:
            scenario.evict(other)
        if any(Backtracking(scenario, state.cluster.nodes.values()).arrangements()):
            return True
    return False
