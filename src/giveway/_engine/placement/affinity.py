"""This module applies pod affinity, anti-affinity and topology spread to one job's tasks."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

from giveway._engine.base.job_info import JobInfo
from giveway._engine.cluster.affinity_index import AffinityIndex, term_selects
from giveway._engine.cluster.cluster import Cluster
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.cluster.resources import largest_first
from giveway._model.constraints import NODE_NAME, PodAffinityTerm, TopologySpread
from giveway._model.resources import Request, Task

T = TypeVar("T")
Domain = tuple[str, str]
"""A topology key and one of its values, such as a zone."""

_DOMAINS_TRIED = 16
_PENALTY_OF_SKEW = 100
_SKEW_OUTSIDE_ALL_DOMAINS = 1 << 20


class _SpreadCounts:
    """_SpreadCounts holds how many tasks one spread rule selects, in each domain that counts."""

    def __init__(self, cluster: Cluster, rule: TopologySpread) -> None:
        self._rule = rule
        key = rule.term.topology_key
        self._domain_of = {
            node: node.labels[key]
            for node in cluster.nodes.values()
            if key in node.labels and not node.node_filter.filter_by(rule.nodes)
        }
        self._counts = dict.fromkeys(self._domain_of.values(), 0)
        self._minimum: int | None = None
        """The count of the emptiest domain, worked out when it is needed."""

    def add(self, node: NodeInfo, count: int) -> None:
        if node in self._domain_of:
            self._counts[self._domain_of[node]] += count
            self._minimum = None

    def skew(self, node: NodeInfo) -> int | None:
        """Return how far the node's domain is above the emptiest, or None if it is in none."""
        domain = node.labels.get(self._rule.term.topology_key)
        if domain is None:
            return None
        if self._minimum is None:
            enough_domains = len(self._counts) >= self._rule.min_domains
            self._minimum = min(self._counts.values()) if enough_domains else 0
        return self._counts.get(domain, 0) - self._minimum


class InterPodAffinity:
    """InterPodAffinity is one request's view of the other tasks in the cluster.

    It filters and scores nodes as kube-scheduler's plugins of affinity and spread do. It keeps its
    own counts, so a scenario can add and remove tasks without changing anything real.
    """

    def __init__(
        self, cluster: Cluster, request: Request, indexes: Sequence[AffinityIndex]
    ) -> None:
        """Affinity counts the tasks of all `indexes`, and spread only those of the first."""
        self._own = dict.fromkeys(task.constraints for task in request.tasks if task.constraints)
        self._selected: dict[PodAffinityTerm, Counter[str]] = {}
        """For each of the request's own terms, the tasks that it selects, by domain."""
        self._repelling: dict[PodAffinityTerm, Counter[str]] = {}
        """For each anti-affinity term that selects this request, the tasks that have it."""
        self._spread: dict[TopologySpread, _SpreadCounts] = {}
        self.barred_domains: set[Domain] = set()
        """Where a gang with affinity for itself may not put its first task."""
        self.first_domain: Domain | None = None
        """Where such a gang did put its first task."""
        if self._own:
            self._count_existing_tasks(cluster, indexes)
        self.applies = bool(self._selected or self._repelling or self._spread)
        """Whether any rule bears on the request. For most jobs, none does."""

    def _count_existing_tasks(self, cluster: Cluster, indexes: Sequence[AffinityIndex]) -> None:
        for constraints in self._own:
            preferred = (term for _, term in constraints.preferred_pods)
            for term in (*constraints.affinity, *constraints.anti_affinity, *preferred):
                self._selected[term] = Counter()
            for rule in constraints.spread:
                self._spread[rule] = _SpreadCounts(cluster, rule)
        for rule, spread in self._spread.items():
            for node, count in indexes[0].selected_by(rule.term):
                spread.add(node, count)
        for index in indexes:
            for term, counts in self._selected.items():
                for node, count in index.selected_by(term):
                    _count_in_domain(counts, term, node, count)
            for term, nodes in index.by_anti_affinity.items():
                if self._selects_own_task(term):
                    for node, count in nodes.items():
                        self._count_repelling(term, node, count)

    def _selects_own_task(self, term: PodAffinityTerm) -> bool:
        return any(term_selects(term, constraints.labels) for constraints in self._own)

    def _count_repelling(self, term: PodAffinityTerm, node: NodeInfo, change: int) -> None:
        _count_in_domain(self._repelling.setdefault(term, Counter()), term, node, change)

    @property
    def reaches_other_nodes(self) -> bool:
        """Whether placing one task can change which other nodes suit the next."""
        return bool(self._spread) or any(term.topology_key != NODE_NAME for term in self._selected)

    def add_task(self, node: NodeInfo, task: Task, times: int = 1) -> None:
        """Suppose that a task, of this job or another, has arrived on a node."""
        constraints = task.constraints
        if constraints is None or not self.applies:
            return
        for term, counts in self._selected.items():
            if term_selects(term, constraints.labels):
                _count_in_domain(counts, term, node, times)
        for rule, spread in self._spread.items():
            if term_selects(rule.term, constraints.labels):
                spread.add(node, times)
        for term in constraints.anti_affinity:
            if self._selects_own_task(term):
                self._count_repelling(term, node, times)

    def remove_task(self, node: NodeInfo, task: Task) -> None:
        self.add_task(node, task, -1)

    def place_own_task(self, node: NodeInfo, task: Task) -> None:
        for term in _affinity_of(task):
            if not self._selected[term] and self.first_domain is None:
                self.first_domain = (term.topology_key, node.labels[term.topology_key])
        self.add_task(node, task)

    def depends_on(self, job: JobInfo) -> bool:
        """Say whether the request has affinity for this job, and so must not preempt it."""
        return self.applies and any(
            binding.task.constraints and term_selects(term, binding.task.constraints.labels)
            for constraints in self._own
            for term in constraints.affinity
            for binding in job.placement
        )

    def filter(self, node: NodeInfo, task: Task) -> str | None:
        """Return why the task may not run on the node, or None if it may."""
        if task.constraints is None or not self.applies:
            return None
        return (
            self._filter_spread(node, task)
            or self.filter_anti_affinity(node, task)
            or self.filter_affinity(node, task)
        )

    def _filter_spread(self, node: NodeInfo, task: Task) -> str | None:
        assert task.constraints is not None
        for rule in task.constraints.spread:
            if not rule.required:
                continue
            skew = self._spread[rule].skew(node)
            if skew is not None and term_selects(rule.term, task.constraints.labels):
                skew += 1
            if skew is None or skew > rule.max_skew:
                return rule.term.description
        return None

    def filter_anti_affinity(self, node: NodeInfo, task: Task) -> str | None:
        constraints = task.constraints
        if constraints is None:
            return None
        for term in constraints.anti_affinity:
            if node.labels.get(term.topology_key) in self._selected[term]:
                return term.description
        for term, counts in self._repelling.items():
            in_domain = node.labels.get(term.topology_key) in counts
            if in_domain and term_selects(term, constraints.labels):
                return term.description
        return None

    def filter_affinity(self, node: NodeInfo, task: Task) -> str | None:
        constraints = task.constraints
        if constraints is None:
            return None
        # The first task of a group that has affinity for itself has nobody to join.
        is_first = all(
            not self._selected[term] and term_selects(term, constraints.labels)
            for term in constraints.affinity
        )
        for term in constraints.affinity:
            domain = node.labels.get(term.topology_key)
            if domain is None or (term.topology_key, domain) in self.barred_domains:
                return term.description
            if not is_first and domain not in self._selected[term]:
                return term.description
        return None

    def penalty(self, node: NodeInfo, task: Task) -> int:
        """Return a penalty for the task's preferences that the node misses. 0 is the best."""
        constraints = task.constraints
        if constraints is None or not self.applies:
            return 0
        penalty = 0
        for weight, term in constraints.preferred_pods:
            counts = self._selected[term]
            domain = node.labels.get(term.topology_key)
            if weight < 0 and domain is not None:
                penalty -= weight * counts[domain]
            elif weight > 0 and counts and domain not in counts:
                penalty += weight
        for rule in constraints.spread:
            if not rule.required:
                skew = self._spread[rule].skew(node)
                skew = _SKEW_OUTSIDE_ALL_DOMAINS if skew is None else max(0, skew)
                penalty += _PENALTY_OF_SKEW * skew
        return penalty


def _affinity_of(task: Task) -> tuple[PodAffinityTerm, ...]:
    return task.constraints.affinity if task.constraints else ()


def _count_in_domain(
    counts: Counter[str], term: PodAffinityTerm, node: NodeInfo, change: int
) -> None:
    domain = node.labels.get(term.topology_key)
    if domain is not None:
        counts[domain] += change
        if not counts[domain]:
            del counts[domain]


@lru_cache(maxsize=1 << 12)
def placing_order(request: Request) -> tuple[Task, ...]:
    """Return the tasks largest first, but with one that must join other tasks after those."""
    return tuple(sorted(largest_first(request), key=_must_join_others))


def _must_join_others(task: Task) -> bool:
    constraints = task.constraints
    if constraints is None:
        return False
    return not all(term_selects(term, constraints.labels) for term in constraints.affinity)


def try_domains(
    cluster: Cluster,
    request: Request,
    indexes: Sequence[AffinityIndex],
    supply: Callable[[NodeInfo], int],
    place: Callable[[InterPodAffinity], T | None],
) -> T | None:
    """Call `place`, and again if it failed only after choosing a domain for a gang.

    A gang with affinity for itself has to stay in the domain of its first task. If the rest do not
    fit there, that domain is barred and the next try starts in another.
    """
    is_gang = len(request.tasks) > 1
    barred = _domains_too_small(cluster, request, supply) if is_gang else set()
    for _ in range(_DOMAINS_TRIED):
        affinity = InterPodAffinity(cluster, request, indexes)
        affinity.barred_domains = barred
        result = place(affinity)
        if result is not None or affinity.first_domain is None or not is_gang:
            return result
        barred.add(affinity.first_domain)
    return None


def _domains_too_small(
    cluster: Cluster, request: Request, supply: Callable[[NodeInfo], int]
) -> set[Domain]:
    needed: Counter[PodAffinityTerm] = Counter()
    for task in request.tasks:
        for term in _affinity_of(task):
            needed[term] += task.gpus
    too_small: set[Domain] = set()
    for term, gpus in needed.items():
        # With such tasks in several domains already, the gang need not keep to one.
        if any(cluster.planned_tasks.selected_by(term)):
            continue
        key = term.topology_key
        available: Counter[str] = Counter()
        for node in cluster.nodes.values():
            available[node.labels.get(key, "")] += supply(node)
        too_small.update((key, domain) for domain, total in available.items() if total < gpus)
    return too_small
