"""This module turns Kueue's ClusterQueues into teams, and its cohorts into their parents."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from giveway._kube.objects.kueue import GROUP, ClusterQueue, Cohort, KueueResourceQuota, QuotaSpec
from giveway._kube.objects.quantity import Quantity
from giveway._kube.translate.devices import is_gpu, model_of, profile_in
from giveway._sources.files.documents import dig
from giveway.whatif._quotas.draft import Draft, Settings, by_model, check_size
from giveway.whatif._quotas.kueue_members import members_of
from giveway.whatif._quotas.kueue_priorities import add_tiers
from giveway.whatif._quotas.manifests import Manifest, Manifests, gpus_in_one, name_at, parse_amount

_CARRIED_KEYS = (
    "cohort",
    "cohortName",
    "parent",
    "parentName",
    "resourceGroups",
    "fairSharing",
    "namespaceSelector",
)
_PREEMPTION_RULES = ("withinClusterQueue", "reclaimWithinCohort")
_MIN_WEIGHT = 0.001
_CPU_AND_MEMORY = ("cpu", "memory")

_Amounts = dict[str, float]
"""GPUs by model. The model is empty if the flavors do not all name one."""


class _QuotaOwner(NamedTuple):
    """This is a ClusterQueue or a Cohort, with its quotas of GPUs by the name of their flavor."""

    manifest: Manifest
    spec: QuotaSpec
    gpu_quotas: list[tuple[str, KueueResourceQuota]]


@dataclass
class _Team:
    """This is the team for a ClusterQueue or a cohort, while its limits are being worked out."""

    parent: str | None = None
    guarantee: _Amounts = field(default_factory=dict)
    borrowing_limit: _Amounts = field(default_factory=dict)
    limit: _Amounts | None = None
    """This is set for a root. Any other team's follows from its borrowing limit."""
    lending_limit: _Amounts | float | None = None
    weight: float = 1
    namespaces: list[str] = field(default_factory=list)
    queues: list[str] = field(default_factory=list)
    nominal: dict[str, float] = field(default_factory=dict)
    """Its own quotas of CPUs, memory and MIG profiles, by the resource's name."""
    ceilings: dict[str, float] = field(default_factory=dict)
    """The most that it may use of each of those."""
    has_time_slices: bool = False
    """Whether it has a quota of replicas, of which nothing says how many make a GPU."""

    def settings(self, name: str, draft: Draft) -> Settings:
        limit = self.limit
        if limit is None:
            limit = self._limit_from_borrowing()
        ceilings = {resource: most for resource, most in self.ceilings.items() if most < math.inf}
        slices = {profile_in(each): int(ceilings[each]) for each in ceilings if profile_in(each)}
        return {
            "parent": self.parent,
            "guarantee": by_model(self.guarantee),
            "lending_limit": self.lending_limit,
            "weight": None if self.weight == 1 else self.weight,
            "namespaces": self.namespaces or None,
            "queues": self.queues or None,
            "limit": None if limit is None or self.has_time_slices else by_model(limit),
            "mig_limit": slices or None,
            **draft.limits_on(name, cpus=ceilings.get("cpu"), memory=ceilings.get("memory")),
        }

    def _limit_from_borrowing(self) -> _Amounts | None:
        limit = {
            model: self.guarantee.get(model, 0) + borrowed
            for model, borrowed in self.borrowing_limit.items()
            if borrowed < math.inf
        }
        return limit or None


def add_kueue(manifests: Manifests, draft: Draft) -> None:
    queue_manifests = manifests.of_kind("ClusterQueue", GROUP)
    cohort_manifests = manifests.of_kind("Cohort", GROUP)
    if not queue_manifests:
        return
    draft.sources.append("Kueue's ClusterQueues")
    check_size(teams=len(queue_manifests) + len(cohort_manifests))
    queues = [_read(manifest, ClusterQueue, draft) for manifest in queue_manifests]
    cohorts = [_read(manifest, Cohort, draft) for manifest in cohort_manifests]
    models = _models_by_flavor([*queues, *cohorts], manifests, draft)

    queue_teams = {queue.manifest.name: _team_of(queue, models, draft) for queue in queues}
    members = members_of({queue.manifest.name: queue.spec for queue in queues}, manifests, draft)
    for queue in queues:
        team = queue_teams[queue.manifest.name]
        team.namespaces, team.queues = members[queue.manifest.name]
        # A queue may use only the flavors that it lists.
        team.borrowing_limit = dict.fromkeys(models.values() or [""], 0.0) | team.borrowing_limit
    cohort_teams = {cohort.manifest.name: _team_of(cohort, models, draft) for cohort in cohorts}

    teams = _join_into_tree(queue_teams, cohort_teams)
    _isolate_roots(teams, list(models.values()))
    draft.teams |= {name: team.settings(name, draft) for name, team in teams.items()}
    draft.comments.append(
        "As in Kueue, nothing is borrowed or lent outside a cohort. To share more, remove limit "
        "and lending_limit from the teams that have no parent."
    )
    if not all(_may_preempt(manifest) for manifest in queue_manifests):
        draft.comments.append(
            "Giveway preempts for higher tiers, guarantees and fair shares, also in the queues "
            "where Kueue never did. To stop no job for another, add 'preemption: {enabled: false}'."
        )
    if any(profile_in(resource) for team in teams.values() for resource in team.nominal):
        draft.comments.append("In a guarantee or a limit, a MIG slice counts as its part of a GPU.")
    add_tiers(manifests, draft)


def _may_preempt(queue: Manifest) -> bool:
    rules = (dig(queue.spec, "preemption", key) for key in _PREEMPTION_RULES)
    return any(rule not in (None, "Never") for rule in rules)


def _read(manifest: Manifest, struct: type[ClusterQueue | Cohort], draft: Draft) -> _QuotaOwner:
    decoded: ClusterQueue | Cohort = manifest.decode(struct)
    gpu_quotas = []
    for flavor, quota in decoded.spec.quotas():
        if gpus_in_one(quota.name):
            gpu_quotas.append((flavor, quota))
        elif quota.name in _CPU_AND_MEMORY:
            if decoded.spec.parent_cohort:
                draft.drop(f"the guarantee of {quota.name} within a cohort", manifest.name)
        elif is_gpu(quota.name):
            draft.drop(f"the quota of {quota.name}, and with it the limit on GPUs", manifest.name)
        else:
            draft.drop(f"the quota of {quota.name}", manifest.name)
    return _QuotaOwner(manifest, decoded.spec, gpu_quotas)


def _models_by_flavor(
    owners: list[_QuotaOwner], manifests: Manifests, draft: Draft
) -> dict[str, str]:
    """Return the GPU model of each flavor that has a quota, or nothing if any is unknown."""
    used = {flavor for owner in owners for flavor, _ in owner.gpu_quotas}
    models = {
        flavor.name: _model_of(flavor) for flavor in manifests.of_kind("ResourceFlavor", GROUP)
    }
    if all(models.get(flavor) for flavor in used):
        return {flavor: model for flavor, model in models.items() if flavor in used}
    if len(used) > 1:
        draft.drop(
            "quotas by flavor, which are summed because not every ResourceFlavor names a GPU model",
            ", ".join(sorted(used)),
        )
    return {}


def _model_of(flavor: Manifest) -> str:
    labels = dig(flavor.spec, "nodeLabels")
    if not isinstance(labels, dict):
        return ""
    return model_of({key: name_at(labels, key) or "" for key in labels})


def _team_of(owner: _QuotaOwner, models: dict[str, str], draft: Draft) -> _Team:
    name = owner.manifest.name
    draft.drop_other_keys(owner.manifest.spec, _CARRIED_KEYS, name, prefix="spec.")
    guarantee: _Amounts = defaultdict(float)
    borrowing_limit: _Amounts = defaultdict(float)
    lending_limit: _Amounts = defaultdict(float)
    for flavor, quota in owner.gpu_quotas:
        model = models.get(flavor, "")
        nominal = parse_amount(quota.nominal_quota)
        size = gpus_in_one(quota.name, model) or 1
        guarantee[model] += size * nominal
        borrowing_limit[model] += size * _amount_or(quota.borrowing_limit, math.inf)
        lending_limit[model] += size * _amount_or(quota.lending_limit, nominal)
    limits_lending = any(quota.lending_limit is not None for _, quota in owner.gpu_quotas)

    weight = parse_amount(owner.spec.fair_sharing.weight)
    if not weight:
        draft.drop(f"a fair-sharing weight of 0, which becomes {_MIN_WEIGHT}", name)
        weight = _MIN_WEIGHT
    team = _Team(
        parent=owner.spec.parent_cohort,
        guarantee=dict(guarantee),
        borrowing_limit=dict(borrowing_limit),
        lending_limit=by_model(lending_limit) if limits_lending else None,
        weight=weight,
    )
    for _, quota in owner.spec.quotas():
        resource = quota.name
        if is_gpu(resource) and not gpus_in_one(resource):
            team.has_time_slices = True
        elif resource in _CPU_AND_MEMORY or profile_in(resource):
            nominal = parse_amount(quota.nominal_quota)
            ceiling = nominal + _amount_or(quota.borrowing_limit, math.inf)
            team.nominal[resource] = team.nominal.get(resource, 0) + nominal
            team.ceilings[resource] = team.ceilings.get(resource, 0) + ceiling
    return team


def _amount_or(quantity: Quantity | None, default: float) -> float:
    return default if quantity is None else parse_amount(quantity)


def _join_into_tree(queues: dict[str, _Team], cohorts: dict[str, _Team]) -> dict[str, _Team]:
    """Return the cohorts and then the queues, each under a name of its own."""
    # A cohort exists as soon as something names it, even if it has no object.
    for team in [*queues.values(), *cohorts.values()]:
        if team.parent:
            cohorts.setdefault(team.parent, _Team())
    # A cohort may have the same name as a queue, which two teams may not.
    team_names = {name: f"{name}-cohort" if name in queues else name for name in cohorts}
    for team in [*queues.values(), *cohorts.values()]:
        if team.parent:
            team.parent = team_names[team.parent]
    return {team_names[name]: team for name, team in cohorts.items()} | queues


def _isolate_roots(teams: dict[str, _Team], models: list[str]) -> None:
    """Limit each root to the sum of the quotas below it, and have it lend to no other root."""
    roots = [name for name, team in teams.items() if not team.parent]
    for name in roots:
        _add_guarantees_of_children(name, teams)
        root = teams[name]
        root.limit = dict.fromkeys(models, 0.0) | root.guarantee
        root.ceilings = root.nominal
        root.lending_limit = 0 if len(roots) > 1 else None


def _add_guarantees_of_children(name: str, teams: dict[str, _Team]) -> None:
    """A cohort's own quota is on top of its members', whereas a team's guarantee includes them."""
    team = teams[name]
    children = {child_name: child for child_name, child in teams.items() if child.parent == name}
    for child_name, child in children.items():
        _add_guarantees_of_children(child_name, teams)
        team.has_time_slices |= child.has_time_slices
        for model, gpus in child.guarantee.items():
            team.guarantee[model] = team.guarantee.get(model, 0.0) + gpus
        for resource, amount in child.nominal.items():
            team.nominal[resource] = team.nominal.get(resource, 0.0) + amount
            if resource in team.ceilings:
                team.ceilings[resource] += amount
