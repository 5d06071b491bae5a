"""A trace, a fleet and a policy, checked against each other and ready to replay."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from giveway.engine.engine import Engine
from giveway.model.events import NodeChanged
from giveway.model.reasons import LargerThanLimit
from giveway.model.resources import ALL_MODELS, WHOLE
from giveway.policy.admission import tier_at_or_below
from giveway.policy.advice import fleet_warnings
from giveway.policy.schema import Policy
from giveway.protocol.errors import UserError
from giveway.protocol.units import count_of, show_duration
from giveway.sources.trace import Fleet, Trace, TraceJob, read_fleet, read_trace


class Scenario(NamedTuple):
    """The policy's save_time and restart_time are the replay's cost model."""

    jobs: list[TraceJob]
    fleet: Fleet
    policy: Policy
    notes: list[str]


def load_scenario(jobs_path: Path, nodes_path: Path, policy: Policy) -> Scenario:
    fleet = read_fleet(nodes_path)
    trace = read_trace(jobs_path, fleet, policy)
    notes = [*trace.notes, *fleet.notes]
    policy = _with_time_to_save(_with_owners(policy, fleet), notes)
    engine = Engine(policy)
    engine.handle(0, map(NodeChanged, fleet.nodes))
    _refuse_impossible(trace, engine)
    notes += fleet_warnings(policy, engine.capacity)
    if any(tier.default_time_limit or tier.max_time_limit for tier in policy.tiers):
        notes.append("time limits are not applied: each job runs for its recorded duration.")
    teams = {traced.job.team for traced in trace.jobs}
    if idle := [n for n in policy.teams if n not in teams and not policy.children(n)]:
        notes.append(f"no job belongs to these teams: {', '.join(idle)}.")
    return Scenario(_in_allowed_tiers(trace, policy, notes), fleet, policy, notes)


def _with_owners(policy: Policy, fleet: Fleet) -> Policy:
    """A team that the policy does not name is guaranteed the GPUs that it owns."""
    owned: Counter[str] = Counter()
    for node in fleet.nodes:
        if node.name in fleet.owners:
            owned[fleet.owners[node.name]] += len(node.cards) * WHOLE
    owners = {
        name: replace(policy.team_defaults, guarantee={ALL_MODELS: gpus})
        for name, gpus in owned.items()
    }
    return replace(policy, teams=owners | policy.teams)


def _with_time_to_save(policy: Policy, notes: list[str]) -> Policy:
    """The cost model has every victim hold its GPUs for save_time, so no grace is shorter."""
    rules = policy.preemption
    save = rules.save_time
    if min(rules.grace, *map(policy.grace_cap, policy.tiers)) >= save:
        return policy
    notes.append(
        f"a grace is shorter than save_time, but every victim gets {show_duration(save)} to save."
    )
    tiers = tuple(replace(t, max_grace=max(save, policy.grace_cap(t))) for t in policy.tiers)
    return replace(policy, tiers=tiers, preemption=replace(rules, grace=max(save, rules.grace)))


def _refuse_impossible(trace: Trace, engine: Engine) -> None:
    """A job that only its team's limit stops is the policy's doing, so it is replayed."""
    for traced in trace.jobs:
        reason = engine.why_never(traced.job)
        if reason and not isinstance(reason, LargerThanLimit):
            raise UserError(
                f"{trace.path}, line {traced.line}: job {traced.job.id} {reason.describe(0)}. "
                "Remove the row, or add nodes that can hold it."
            )


def _in_allowed_tiers(trace: Trace, policy: Policy, notes: list[str]) -> list[TraceJob]:
    """A job whose team may not use its tier takes the next lower one that it may."""
    jobs, lowered = [], 0
    for traced in trace.jobs:
        job = traced.job
        tier = tier_at_or_below(policy, job.team, job.tier)
        if tier is None:
            raise UserError(
                f"{trace.path}, line {traced.line}: team {job.team} may use neither tier "
                f"'{job.tier}' nor a lower one. Add it to tiers.{job.tier}.teams in the policy."
            )
        if tier.name != job.tier:
            lowered += 1
            traced = traced._replace(job=replace(job, tier=tier.name))
        jobs.append(traced)
    if lowered:
        notes.append(f"{count_of(lowered, 'job')} ran in a lower tier, as the policy requires.")
    return jobs
