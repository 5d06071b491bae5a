"""A history, a fleet and a policy, checked against each other and ready to replay."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from giveway._drivers.replay.defaults import Imputer, JobOverrides
from giveway._model.gpu_models import models_like
from giveway._model.job import Job
from giveway._model.resources import ALL_MODELS, WHOLE, Request
from giveway._policy.admission import tier_at_or_below
from giveway._policy.advice import fleet_warnings
from giveway._policy.fitting import with_full_model_names
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of, show_duration
from giveway._sources.records import FleetSpec, HistoryRecord

_TEAMS_NAMED = 10


class TraceJob(NamedTuple):
    """The record has the duration, so that no scheduler can see it. `tier` is the one asked for."""

    job: Job
    record: HistoryRecord
    tier: str


class Scenario(NamedTuple):
    """The policy's save_time and restart_time are the replay's cost model."""

    jobs: list[TraceJob]
    fleet: FleetSpec
    stated_policy: Policy
    assumptions: list[str]
    notes: list[str]

    @property
    def policy(self) -> Policy:
        """A team that the policy does not name is guaranteed the GPUs that it owns."""
        policy, owned = self.stated_policy, Counter[str]()
        for node in self.fleet.nodes:
            if node.name in self.fleet.owners:
                owned[self.fleet.owners[node.name]] += len(node.devices) * WHOLE
        owners = {
            name: replace(policy.team_defaults, guarantee={ALL_MODELS: gpus})
            for name, gpus in owned.items()
        }
        return replace(policy, teams=owners | policy.teams)


def capacity_of(fleet: FleetSpec) -> dict[str, int]:
    cards = Counter(card.model for node in fleet.nodes for card in node.devices)
    return {ALL_MODELS: fleet.gpus * WHOLE} | {model: n * WHOLE for model, n in cards.items()}


def build_scenario(
    jobs: list[tuple[HistoryRecord, Request]],
    fleet: FleetSpec,
    policy: Policy,
    assumed: JobOverrides,
    source: str,
) -> Scenario:
    notes: list[str] = []
    capacity = capacity_of(fleet)
    policy = with_full_model_names(policy, capacity.keys() - {ALL_MODELS}, models_like)
    scenario = Scenario([], fleet, _with_time_to_save(policy, notes), [], notes)
    policy = scenario.policy
    assuming = Imputer(assumed, policy, source)
    for record, demand in jobs:
        team, asked = assuming.team(record.metadata), assuming.tier(record)
        if (tier := tier_at_or_below(policy, team, asked)) is None:
            raise UserError(
                f"{source}: team {team} of job {record.id} may use neither tier '{asked}' nor a "
                f"lower one. Add it to tiers.{asked}.teams in the policy."
            )
        job = Job(
            id=record.id,
            team=team,
            user=record.metadata.user,
            tier=tier.name,
            request=demand,
            submitted_at=record.submit,
            checkpointing=assuming.habit(record),
            preemptible=record.metadata.preemptible,
        )
        scenario.jobs.append(TraceJob(job, record, asked))
    scenario.assumptions.extend(assuming.assumptions())
    notes += [*assuming.notes(), *fleet_warnings(policy, capacity), *_remarks(scenario)]
    return scenario


def _remarks(scenario: Scenario) -> list[str]:
    policy, remarks = scenario.policy, []
    if lowered := sum(traced.job.tier != traced.tier for traced in scenario.jobs):
        remarks.append(f"{count_of(lowered, 'job')} ran in a lower tier, as the policy requires.")
    if any(tier.default_time_limit or tier.max_time_limit for tier in policy.tiers):
        remarks.append("time limits are not applied: each job runs for its recorded duration.")
    if any(team.budget for team in (policy.team_defaults, *policy.teams.values())):
        remarks.append("budgets are not applied.")
    teams = {traced.job.team for traced in scenario.jobs}
    if idle := [n for n in policy.teams if n not in teams and not policy.children(n)]:
        more = f" and {len(idle) - _TEAMS_NAMED} more" * (len(idle) > _TEAMS_NAMED)
        remarks.append(f"no job belongs to these teams: {', '.join(idle[:_TEAMS_NAMED])}{more}.")
    return remarks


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
