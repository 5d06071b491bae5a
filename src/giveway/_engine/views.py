"""This module answers drivers' questions, in values that do not change with the engine."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice

from giveway._engine.admission.queue_order import pending_in_order
from giveway._engine.base.job_info import (
    ALLOCATED,
    FINISHED,
    PENDING,
    PLANNED,
    JobInfo,
    Phase,
    job_ids,
)
from giveway._engine.base.limit import Limit
from giveway._engine.base.team import Team
from giveway._engine.calendar_views import periods_outlasted, view_bookings
from giveway._engine.job_views import JobBrief, JobView, brief_of, reason_of_class, view_job
from giveway._engine.lifecycle.idle import next_step_at
from giveway._engine.queue import JobClass
from giveway._engine.quota.spend_limits import spend_limits_used
from giveway._engine.rules.deadlines import deadline_of, is_flagged_itself, state_of
from giveway._engine.state import State
from giveway._engine.team_views import TeamView, view_team
from giveway._model import reasons
from giveway._model.calendar import BookingView, DeadlineState, Period
from giveway._model.events import Hours
from giveway._model.job import Job, QuotaClass
from giveway._model.mig_changes import OUTCOMES, MigChange, MigStep
from giveway._model.progress import JobProgress
from giveway._model.resources import (
    ALL_MODELS,
    Amounts,
    Node,
    Request,
    Slice,
    add_amounts,
)
from giveway._policy.admission import unstated_request
from giveway._policy.schema import Policy


class Views:
    """Views are the Engine's answers to drivers' questions. Asking one decides nothing."""

    def __init__(self, state: State) -> None:
        self._state = state

    @property
    def policy(self) -> Policy:
        return self._state.policy

    # Questions about jobs.

    def job(self, job_id: str) -> JobView | None:
        job = self._state.jobs.get(job_id)
        return view_job(self._state, job) if job else None

    def jobs(self) -> list[JobView]:
        """Return the jobs that hold GPUs, or are nominated for some."""
        state = self._state
        placed = (*state.planned, *state.stopping)
        return [view_job(state, job) for job in placed if not job.is_internal]

    def brief(self, job_id: str) -> JobBrief:
        return brief_of(self._state, self._state.jobs[job_id])

    def briefs(self) -> Iterator[JobBrief]:
        """Yield every job but the sweeps. The engine may go on while they are read."""
        state = self._state
        for job in list(state.jobs.values()):
            if job.phase is not FINISHED and job.id not in state.gated.sweeps:
                yield brief_of(state, job)

    def borrowed_fraction(self, job_id: str) -> float | None:
        """Return how much of its GPUs a job borrows, or None while it has no quota class."""
        job = self._state.jobs.get(job_id)
        if job is None or job.phase not in PLANNED:
            return None
        if job.rank.quota_class in (QuotaClass.BORROWING, QuotaClass.ELASTIC):
            return 1.0
        return 1 - job.gpus / job.with_replicas.task.gpus if job.with_replicas else 0.0

    def deadline_states(self) -> list[tuple[Job, DeadlineState]]:
        """Return each job that has a deadline, in any phase. A sweep stands for its tasks."""
        state = self._state
        with_one = (job for job in state.jobs.values() if job.spec.deadline is not None)
        return [
            (job.spec, state_of(state, job)) for job in with_one if is_flagged_itself(state, job)
        ]

    def deadlines_ahead(self) -> list[tuple[Job, Phase]]:
        """Return the same jobs, but for those that have missed it. Other jobs cost nothing."""
        state = self._state
        jobs = filter(partial(is_flagged_itself, self._state), state.deadlines.jobs)
        return [(job.spec, job.phase) for job in jobs if state.now <= deadline_of(state, job)]

    def periods_outlasted(self, job_id: str, time_limit: float | None) -> list[tuple[Period, bool]]:
        """Return the periods in whose way this time limit would newly put a running job.

        Each comes with whether the job would stay there, since it cannot be stopped.
        """
        job = self._state.jobs.get(job_id)
        is_running = job is not None and job.phase is Phase.RUNNING
        return periods_outlasted(self._state, job, time_limit) if job and is_running else []

    def is_marked_idle(self, job_id: str) -> bool:
        job = self._state.jobs.get(job_id)
        return bool(job and job.idle_span and job.idle_span.marked)

    def idle_step_at(self, job_id: str) -> float | None:
        """Return when an idle job is next worth measuring, or None if that depends on the queue."""
        return next_step_at(self._state, self._state.jobs[job_id])

    def why_never(self, job: Job) -> reasons.Reason | None:
        """Return why a new job is to be refused. It is judged as if every device were free."""
        state = self._state
        flavors = state.flavors.of(state.new_job(job, JobProgress()))
        if isinstance(flavors, list | reasons.DevicesUnavailable):
            return unstated_request(self.policy, job.team, job.user, job.request.tasks)
        return flavors

    # Questions about the queue.

    def queue_order(self, *, everyone: bool = False, most: int | None = None) -> list[str]:
        """Return the ids of the waiting jobs in order. With `everyone`, the inadmissible follow."""
        jobs = pending_in_order(self._state, most)
        if everyone:
            for job_class in self._state.queue.classes():
                if job_class.refusal.inadmissible:
                    jobs += islice(job_class, most)
        return list(dict.fromkeys(job.id for job in jobs if not job.is_internal))[:most]

    def count_waiting(self) -> int:
        """Count the jobs that `queue_order` has for everyone."""
        nominated = sum(not job.is_internal for job in self._state.nominated)
        return nominated + sum(map(len, _visible_classes(self._state)))

    def next_tasks(self) -> dict[str, str]:
        """Return each sweep's task that has waited longest, for those with one in the queue."""
        found = {}
        for sweep_id, info in self._state.gated.sweeps.items():
            if pending := job_ids(task for task in info.active if task.phase in PENDING):
                found[sweep_id] = pending[0]
        return found

    def waiting(self) -> list[tuple[JobView, int]]:
        """Return the job of each class that has waited longest, and how many the class holds."""
        state = self._state
        groups = [list(job_class) for job_class in _visible_classes(state)]
        groups += [[job] for job in state.nominated]
        return [
            (view_job(state, min(jobs, key=lambda job: job.waiting_since)), len(jobs))
            for jobs in groups
        ]

    def unmet_requests(self) -> dict[Request, int]:
        """Count the waiting jobs by their request, leaving out those that only the policy holds."""
        counts: Counter[Request] = Counter()
        for job_class in _waiting_for_room(self._state):
            counts[job_class.request] += len(job_class)
        return dict(counts)

    def short_of_nodes(self) -> set[str]:
        """Return the ids of the waiting jobs that more nodes would let start, limits allowing."""
        state = self._state
        admitted: Counter[tuple[Limit, str]] = Counter()

        def admit(job: JobInfo, usage: Amounts) -> bool:
            charges = {}
            for limit in job.limits:
                for resource, most in limit.most.items():
                    wanted = job.charge(usage, job.request.tasks).get(resource, 0)
                    used = limit.planned.get(resource, 0) + admitted[limit, resource]
                    if wanted and used + wanted > most:
                        return False
                    charges[limit, resource] = wanted
            admitted.update(charges)
            return True

        found = set()
        waiting = [job for job_class in _waiting_for_room(state) for job in job_class]
        for job in sorted(waiting, key=lambda job: (job.tier, job.age)):
            flavors = state.flavors.of(job)
            if isinstance(flavors, reasons.Reason):
                usages = [{ALL_MODELS: job.gpus}]
            else:
                usages = [flavor.usage for flavor in flavors]
            if any(admit(job, usage) for usage in usages):
                found.add(job.id)
        return found

    # Questions about the fleet.

    @property
    def capacity(self) -> Amounts:
        return self._state.cluster.capacity

    def nodes(self) -> list[Node]:
        return [node.spec for node in self._state.cluster.nodes.values()]

    def node(self, name: str) -> Node:
        """Return a node with its devices in the order by which bindings number them."""
        return self._state.cluster.nodes[name].spec

    def free_gpus(self, model: str, device_slice: Slice) -> int:
        return self._state.cluster.free.gpus_of([model], [device_slice])

    def reserved_nodes(self) -> dict[str, bool]:
        """Return the nodes with room set aside, and whether any of it is firmly reserved."""
        reserved: dict[str, bool] = {}
        for reservation in self._state.all_reservations():
            for binding in reservation.placement:
                reserved[binding.node] = reserved.get(binding.node) or reservation.is_firm
        return reserved

    def bookings(self) -> list[BookingView]:
        """Return the present or next period of each reservation and drain, the earliest first."""
        return view_bookings(self._state)

    def mig_changes(self) -> list[MigChange]:
        """Return each node's present or last change of layout, as of the last review."""
        return list(self._state.mig.changes.values())

    def mig_outcomes(self) -> dict[MigStep, int]:
        """Count the changes of layout that this engine has seen end, or break."""
        return {outcome: self._state.mig.outcomes[outcome] for outcome in OUTCOMES}

    # Questions about teams.

    def teams(self) -> list[TeamView]:
        """Return the teams that the policy names, and any others that have jobs."""
        state = self._state
        # Only a limit keeps an account of these, so that no cycle pays for a status.
        held: defaultdict[Team, Amounts] = defaultdict(dict)
        for job in (*state.planned, *state.stopping):
            for team in job.team.ancestors if job.phase in ALLOCATED else ():
                add_amounts(held[team], job.charge({}))
        return [
            view_team(team, usage, held[team])
            for team, usage in state.quotas.usage.items()
            if usage.subtree_jobs or team.name in self.policy.teams
        ]

    def spend_limits_used(self) -> dict[str, float]:
        return spend_limits_used(self.policy, self._state.spend_limits.hours)

    def spent_since(self, moment: float) -> Hours:
        """Return what teams have spent, as last reported, unless that was before this moment."""
        spend_limits = self._state.spend_limits
        return spend_limits.hours if spend_limits.known_at >= moment else {}

    @property
    def over_budget(self) -> set[str]:
        return self._state.spend_limits.exhausted


def _visible_classes(state: State) -> list[JobClass]:
    """Leave out the jobs that the engine made for itself."""
    return [job_class for job_class in state.queue.classes() if not job_class.head.is_internal]


def _waiting_for_room(state: State) -> list[JobClass]:
    """Return the waiting jobs, but for those that more GPUs would not help."""

    def is_held(job_class: JobClass) -> bool:
        was_held = isinstance(job_class.refusal.reason, reasons.HELD_BY_POLICY)
        return was_held and isinstance(reason_of_class(state, job_class), reasons.HELD_BY_POLICY)

    return [each for each in _visible_classes(state) if not is_held(each)]
