"""This module applies pod affinity, anti-affinity and topology spread to one job's tasks."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache

from giveway._engine.base.job_info import JobInfo
from giveway._engine.cluster.affinity_index import AffinityIndex, term_selects
from giveway._engine.cluster.cluster import Cluster
from giveway._engine.cluster.node_info import NodeInfo
from giveway._engine.cluster.resources import largest_first
from giveway._engine.placement.constraint import Constraint
from giveway._model.constraints import NODE_NAME, PodAffinityTerm, TopologySpread
from giveway._model.resources import Request, Task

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

    def view_of(self, node: NodeInfo) -> Hashable:
        domain = node.labels.get(self._rule.term.topology_key)
        is_own_domain = self._rule.term.topology_key == NODE_NAME
        return node in self._domain_of, self.skew(node) if is_own_domain else domain

    def skew(self, node: NodeInfo) -> int | None:
        """Return how far the node's domain is above the emptiest, or None if it is in none."""
        domain = node.labels.get(self._rule.term.topology_key)
        if domain is None:
            return None
        if self._minimum is None:
            enough_domains = len(self._counts) >= self._rule.min_domains
            self._minimum = min(self._counts.values()) if enough_domains else 0
        return self._counts.get(domain, 0) - self._minimum


class InterPodAffinity(Constraint):
    """InterPodAffinity is one request's view of the other tasks in the cluster.

    It filters and scores nodes as kube-scheduler's plugins of affinity and spread do.
    """

    watches = "tasks"

    def __init__(
        self, cluster: Cluster, request: Request, indexes: Sequence[AffinityIndex]
    ) -> None:
        """Required affinity counts the tasks of all `indexes`, and the rest those of the first."""
        self._own = dict.fromkeys(task.constraints for task in request.tasks if task.constraints)
        self._selected: dict[PodAffinityTerm, Counter[str]] = {}
        """For each of the request's own terms, the tasks that it selects, by domain."""
        self._repelling: dict[PodAffinityTerm, Counter[str]] = defaultdict(Counter)
        """For each anti-affinity term that selects this request, the tasks that have it."""
        self._spread: dict[TopologySpread, _SpreadCounts] = {}
        if self._own:
            self._count_existing_tasks(cluster, indexes)
        self.applies = bool(self._selected or self._repelling or self._spread)
        """Whether any rule bears on the request. For most jobs, none does."""
        self.reaches_other_nodes = request.has_pod_affinity or any(
            term.topology_key != NODE_NAME for term in (*self._selected, *self._repelling)
        )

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
        required = {term for each in self._own for term in (*each.affinity, *each.anti_affinity)}
        for index in indexes:
            for term, counts in self._selected.items():
                # A preference goes by how many there are, and a running task is in both indexes.
                is_counted = index is indexes[0] or term in required
                for node, count in index.selected_by(term) if is_counted else ():
                    _count_in_domain(counts, term, node, count)
            for term, nodes in index.by_anti_affinity.items():
                if self._selects_own_task(term):
                    for node, count in nodes.items():
                        _count_in_domain(self._repelling[term], term, node, count)

    def _selects_own_task(self, term: PodAffinityTerm) -> bool:
        return any(term_selects(term, constraints.labels) for constraints in self._own)

    def view_of(self, node: NodeInfo) -> Hashable:
        view: list[Hashable] = [spread.view_of(node) for spread in self._spread.values()]
        for term, counts in (*self._selected.items(), *self._repelling.items()):
            domain = node.labels.get(term.topology_key)
            view.append(counts[node.spec.name] if term.topology_key == NODE_NAME else domain)
        return tuple(view)

    def add_task(self, node: NodeInfo, task: Task, times: int = 1) -> None:
        constraints = task.constraints
        if constraints is None:
            return
        for term, counts in self._selected.items():
            if term_selects(term, constraints.labels):
                _count_in_domain(counts, term, node, times)
        for rule, spread in self._spread.items():
            if term_selects(rule.term, constraints.labels):
                spread.add(node, times)
        for term in constraints.anti_affinity:
            if self._selects_own_task(term):
                _count_in_domain(self._repelling[term], term, node, times)

    def spares(self, job: JobInfo, along_with: Sequence[JobInfo] = ()) -> bool:
        """A job for which the request has affinity has to stay."""
        terms = (term for constraints in self._own for term in constraints.affinity)
        return any(_selects(term, binding.task) for term in terms for binding in job.placement)

    def filter(self, node: NodeInfo, task: Task) -> str | None:
        if task.constraints is None:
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
            if domain is None or not (is_first or domain in self._selected[term]):
                return term.description
        return None

    def score(self, node: NodeInfo, task: Task) -> int:
        constraints = task.constraints
        if constraints is None:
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
    return not all(_selects(term, task) for term in _affinity_of(task))


def shared_domain_keys(cluster: Cluster, request: Request) -> list[str]:
    """Return the labels of which a gang must keep to one value, by its affinity for itself."""
    if len(request.tasks) == 1:
        return []
    keys = []
    for term in _affinity_of(placing_order(request)[0]):
        bound = (task for task in request.tasks if task.devices or _selects(term, task))
        # With such tasks in several domains already, the gang need not keep to one.
        is_alone = not any(cluster.planned_tasks.selected_by(term))
        if is_alone and all(term in _affinity_of(task) for task in bound):
            keys.append(term.topology_key)
    return keys


def _selects(term: PodAffinityTerm, task: Task) -> bool:
    return task.constraints is not None and term_selects(term, task.constraints.labels)
