"""This module puts a history's jobs, a fleet and a policy together, ready to be replayed."""

from collections import Counter
from functools import cache, partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from giveway._drivers.replay.defaults import Imputer, JobOverrides, list_some
from giveway._drivers.replay.reservations import (
    HistoryClock,
    check_reservations,
    with_reservations_dated,
)
from giveway._model.gpu_models import models_like
from giveway._model.job import Job, Relabelled
from giveway._model.resources import ALL_MODELS, WHOLE, Request
from giveway._policy.admission import may_use, tier_at_or_below, unstated_request
from giveway._policy.advice import fleet_warnings
from giveway._policy.fitting import with_full_model_names
from giveway._policy.schema import IdleRules, Policy
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of, show_duration
from giveway._sources.records import FleetSpec, HistoryRecord

_MAX_TEAMS_LISTED = 10


class TraceJob(Struct, frozen=True, gc=False):
    """A TraceJob is one job of a scenario.

    There may be millions, so the garbage collector is told to skip them and what they hold.
    """

    job: Job
    """What the scheduler is told. It does not include the duration."""
    record: HistoryRecord
    tier: str
    """The tier that it asked for. `job.tier` is lower if its team may not use this one."""


class Scenario(NamedTuple):
    """A Scenario is everything that a replay needs, but for the scheduler."""

    jobs: list[TraceJob]
    """In order of submission."""
    fleet: FleetSpec
    stated_policy: Policy
    """The policy without the guarantees that come from owning nodes."""
    clock: HistoryClock
    assumptions: list[str]
    """What was filled in for the jobs, in sentences for the report."""
    notes: list[str]
    """What looks wrong in the policy, or is not replayed."""

    @property
    def policy(self) -> Policy:
        """The policy to replay under. Its save_time and restart_time set a preemption's cost."""
        return _with_owners_guarantees(self.stated_policy, self.fleet)


def capacity_of(fleet: FleetSpec) -> dict[str, int]:
    """Return the fleet's thousandths of a GPU, in all and by model."""
    gpus = Counter(device.model for node in fleet.nodes for device in node.devices)
    by_model = {model: count * WHOLE for model, count in gpus.items()}
    return {ALL_MODELS: fleet.gpus * WHOLE} | by_model


def build_scenario(
    requests: list[tuple[HistoryRecord, Request]],
    fleet: FleetSpec,
    stated_policy: Policy,
    overrides: JobOverrides,
    source: str,
    origin: float | None = None,
) -> Scenario:
    """Build a scenario from what `fit_to_fleet` returned. Errors call the history `source`.

    `origin` is the Unix time of the history's second 0, if it has dates.
    """
    notes = []
    last_end = max(record.submit + record.duration for record, _ in requests)
    clock = HistoryClock(origin, requests[0][0].submit, last_end)
    stated_policy = with_reservations_dated(stated_policy, clock, source)
    capacity = capacity_of(fleet)
    models = capacity.keys() - {ALL_MODELS}
    stated_policy = with_full_model_names(stated_policy, models, models_like)
    if _has_grace_below_save_time(stated_policy):
        stated_policy = _with_time_to_save(stated_policy)
        save_time = show_duration(stated_policy.preemption.save_time)
        notes.append(
            f"a grace is shorter than save_time, but every victim gets {save_time} to save."
        )
    policy = _with_owners_guarantees(stated_policy, fleet)

    imputer = Imputer(overrides, policy, source)
    allowed_tier = cache(partial(tier_at_or_below, policy))
    jobs = []
    for record, request in requests:
        team = imputer.team(record.metadata)
        wanted = imputer.tier(record)
        tier = allowed_tier(team, wanted)
        if tier is None:
            raise UserError(
                f"{source}: team {team} of job {record.id} may use neither tier '{wanted}' nor a "
                f"lower one. Add it to tiers.{wanted}.teams in the policy."
            )
        job = Job(
            id=record.id,
            team=team,
            user=record.metadata.user,
            tier=tier.name,
            request=request,
            submitted_at=record.submit,
            checkpointing=imputer.checkpointing(record),
            preemptible=record.metadata.preemptible,
            # This spares an idle service, and bears on no other rule.
            relabelled=Relabelled("", serving=True) if record.metadata.serving else None,
            time_limit=record.time_limit,
            deadline=None if record.deadline is None else record.deadline + clock.ahead,
            escalate_to=imputer.tier_to_escalate_to(record),
        )
        jobs.append(TraceJob(job, record, wanted))

    notes += imputer.notes()
    notes += fleet_warnings(policy, capacity, fleet.nodes)
    notes += _notes_on_policy(policy, jobs)
    notes += check_reservations(policy, clock, fleet.nodes)
    return Scenario(jobs, fleet, stated_policy, clock, imputer.assumptions(), notes)


def _with_owners_guarantees(policy: Policy, fleet: FleetSpec) -> Policy:
    """Guarantee each team the GPUs that it owns, unless the policy names the team."""
    owned = Counter[str]()
    for node in fleet.nodes:
        if node.name in fleet.owners:
            owned[fleet.owners[node.name]] += len(node.devices) * WHOLE
    owners = {
        name: replace(policy.team_defaults, guarantee={ALL_MODELS: gpus})
        for name, gpus in owned.items()
    }
    return replace(policy, teams=owners | policy.teams)


def _has_grace_below_save_time(policy: Policy) -> bool:
    shortest = min(policy.preemption.grace, *map(policy.grace_cap, policy.tiers))
    return shortest < policy.preemption.save_time


def _with_time_to_save(policy: Policy) -> Policy:
    """Raise every grace to save_time, since in a replay a victim keeps its GPUs for that long."""
    save_time = policy.preemption.save_time
    tiers = tuple(
        replace(tier, max_grace=max(save_time, policy.grace_cap(tier))) for tier in policy.tiers
    )
    preemption = replace(policy.preemption, grace=max(save_time, policy.preemption.grace))
    return replace(policy, tiers=tiers, preemption=preemption)


def _notes_on_policy(policy: Policy, jobs: list[TraceJob]) -> list[str]:
    notes = []
    if lowered := sum(traced.job.tier != traced.tier for traced in jobs):
        notes.append(f"{count_of(lowered, 'job')} ran in a lower tier, as the policy requires.")
    notes += _notes_on_time_limits(policy, jobs)
    notes += _notes_on_escalation(policy, jobs)
    if any(team.budget for team in (policy.team_defaults, *policy.teams.values())):
        notes.append("budgets are not applied.")
    if _reclaims_any(policy) and not any(traced.record.use for traced in jobs):
        notes.append("reclaim_idle is not applied, since the history has no measured use.")
    if policy.idle.requeues != IdleRules().requeues:
        notes.append(
            "idle.requeues is not applied, since a history does not say which jobs Slurm may "
            "requeue, or what they would do then."
        )
    if policy.idle.longest_snooze != IdleRules().longest_snooze:
        notes.append("idle.longest_snooze is not applied, since a history has no snoozes.")
    if policy.mig.automatic:
        notes.append("mig.automatic is not applied: a slice is replayed as a share of any card.")
    if policy.preemption.skip_unused_grace:
        notes.append("skip_unused_grace is not applied: every victim takes save_time to stop.")
    notes += _notes_on_limits(policy, jobs)
    active = {traced.job.team for traced in jobs}
    unused = [name for name in policy.teams if name not in active and not policy.children(name)]
    if unused:
        notes.append(f"no job belongs to these teams: {list_some(unused, _MAX_TEAMS_LISTED)}.")
    return notes


def _reclaims_any(policy: Policy) -> bool:
    teams = (policy.team_defaults, *policy.teams.values())
    return any(team.reclaim_idle for team in teams) or any(
        tier.reclaim_idle for tier in policy.tiers
    )


def _notes_on_time_limits(policy: Policy, jobs: list[TraceJob]) -> list[str]:
    notes = []
    limited = [traced.record for traced in jobs if traced.record.time_limit]
    if any(tier.default_time_limit or tier.max_time_limit for tier in policy.tiers):
        notes.append(
            "the tiers' time limits are not applied: a job has only the one that the history gives."
            if limited
            else "time limits are not applied: each job runs for its recorded duration."
        )
    if too_long := [record for record in limited if record.work_past_limit]:
        notes.append(
            f"the duration is longer than the time limit for {count_of(len(too_long), 'job')}, "
            f"such as {too_long[0].id}. A run that reaches its limit is stopped, and times out."
        )
    return notes


def _notes_on_escalation(policy: Policy, jobs: list[TraceJob]) -> list[str]:
    """Count the jobs that ask for a promotion that they can never get."""
    positions = {tier.name: position for position, tier in enumerate(policy.tiers)}
    hopeless = [
        job.id
        for job in (traced.job for traced in jobs)
        if job.escalate_to
        and not (
            positions[job.escalate_to] < positions[job.tier]
            and may_use(policy, job.team, policy.tiers[positions[job.escalate_to]])
        )
    ]
    if not hopeless:
        return []
    return [
        f"{count_of(len(hopeless), 'job')}, such as {hopeless[0]}, cannot be promoted: the tier to "
        "escalate to is no higher than the job's own, or its team may not use it."
    ]


def _notes_on_limits(policy: Policy, jobs: list[TraceJob]) -> list[str]:
    """Say which jobs escape a limit, since the history does not have what it counts."""
    notes = []
    users = (policy.user_defaults, *policy.users.values())
    holders = (policy.team_defaults, *policy.teams.values(), *users)
    if any(each.cpu_limit or each.memory_limit for each in holders):
        why_refused = cache(partial(unstated_request, policy))
        specs = (traced.job for traced in jobs)
        if count := sum(bool(why_refused(job.team, job.user, job.request.tasks)) for job in specs):
            notes.append(
                f"limits on CPUs and memory miss {count_of(count, 'job')} that stated none. "
                "A server would refuse such a job."
            )
    limits_users = any(user.all_limits() for user in users)
    if limits_users and (count := sum(not traced.job.user for traced in jobs)):
        notes.append(f"users' limits miss {count_of(count, 'job')} with no user.")
    return notes
